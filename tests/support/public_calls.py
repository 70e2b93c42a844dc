"""One valid call of each public function, class and method, for tests that spoil an argument."""

import asyncio
import contextlib
import dataclasses
import functools
import inspect
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from jax_paged_attn.backends.call import describe_call
from jax_paged_attn.diagnostics import report
from tests.serving import words
from tests.support import speech, tiny
from tests.transform import uncached

X, ROWS = np.ones((2, 2, 8), np.float32), np.ones((2, 8), np.float32)
PAGES = np.ones((2, 2, 4, 8), np.float32)
POOL = {"num_pages": 2, "page_size": 4}
ENGINE = {"num_pages": 4, "page_size": 4, "max_num_seqs": 1, "max_num_batched_tokens": 4}
CONFIG = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_layers": 1}
CONFIG |= {"num_heads": 2, "num_kv_heads": 2, "head_dim": 8}
LATENT = {"features": 8, "num_heads": 2, "latent_dim": 8, "rope_dim": 8, "nope_dim": 8}
CHAT = [{"role": "w3", "content": "w4"}]


def parameters(function):
    """By name, without `self` and `**options`."""
    is_module = inspect.isclass(function) and issubclass(function, nnx.Module)
    found = inspect.signature(function.__init__ if is_module else function).parameters
    return {
        name: p
        for name, p in found.items()
        if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        and name not in ("self", "parent", "name")
    }


def keywords(function, *left_out):
    found = parameters(function).items()
    return {name: p for name, p in found if p.default is not p.empty and name not in left_out}


ATTENTION = keywords(jpa.paged_attention)
SAMPLING = keywords(jpa.SamplingParams)
DROPOUT = {name: keywords(jpa.ragged_attention)[name] for name in ("dropout_rate", "dropout_rng")}


@dataclasses.dataclass
class Call:
    """A function and valid arguments.

    Attributes:
        options: The parameters that it takes as `**options`.
        use: Takes the result as far as its first use, for things that are checked only then.
        eager: Whether the valid call has to run. Otherwise it is only traced, which is quicker.
        context: Makes a context for the call.
    """

    function: Callable
    arguments: dict[str, Any]
    options: dict[str, inspect.Parameter] = dataclasses.field(default_factory=dict)
    use: Callable = lambda result: None
    eager: bool = False
    context: Callable = contextlib.nullcontext

    @property
    def parameters(self):
        return self.options | parameters(self.function)

    def __call__(self, **changes):
        def run():
            with self.context():
                self.use(self.function(**self.arguments | changes))

        return run() if self.eager else jax.eval_shape(run)


def call(function, options=None, /, **arguments):
    return Call(function, arguments, options or {})


def eager(function, options=None, use=lambda result: None, /, **arguments):
    return Call(function, arguments, options or {}, use, eager=True)


def public_names(module=jpa, prefix=""):
    """Everything in an `__all__`, and the public methods that this package gives its classes."""
    for name in module.__all__:
        if isinstance(value := getattr(module, name), types.ModuleType):
            yield from public_names(value, f"{prefix}{name}.")
            continue
        yield prefix + name
        for attribute in dir(value) if inspect.isclass(value) else ():
            method = getattr(value, attribute, None)
            is_ours = str(getattr(method, "__module__", "")).startswith("jax_paged_attn.")
            is_public = attribute == "__call__" or not attribute.startswith("_")
            if callable(method) and is_ours and is_public:
                yield f"{prefix}{name}.{attribute}"


@functools.cache
def batch():
    return jpa.Batch.create([2], [2], [[0]], page_size=4)


def batches():
    padded = jpa.Batch.from_padded([[True, True]])
    pages = {"kv_lens": [2], "page_table": [[0]], "page_size": 4}
    sizes = POOL | {"max_seqs": 2, "max_pages": 1}
    allocator = jpa.PageAllocator.create(**sizes)
    state = jpa.StateCache.create(num_states=2, like=ROWS)
    return {
        "StateCache.create": call(jpa.StateCache.create, num_states=2, like=ROWS),
        "StateCache.read": call(state.read, batch=batch()),
        "StateCache.write": call(state.write, x=X[:1], batch=batch()),
        "StateCache.fork": call(state.fork, parents=[0, 0]),
        "Batch.for_window": eager(batch().for_window, sliding_window=2),
        "Batch.with_state_rows": eager(batch().with_state_rows, rows=[1]),
        "PageAllocator.create": call(jpa.PageAllocator.create, **sizes),
        "PageAllocator.extend": call(allocator.extend, q_lens=[2, 0], max_tokens=2),
        "PageAllocator.release": call(allocator.release, done=[1, 0]),
        "PageAllocator.fork": call(allocator.fork, parents=[0, 0]),
        "Batch.create": eager(jpa.Batch.create, q_lens=[2], **pages),
        "Batch.from_arrays": eager(jpa.Batch.from_arrays, cu_q_lens=[0, 2], max_tokens=2, **pages),
        "Batch.from_padded": eager(jpa.Batch.from_padded, valid=[[1, 1]], **pages),
        "Batch.unpaged": eager(jpa.Batch.unpaged, q_lens=[2]),
        "Batch.advance": eager(batch().advance, active=[1]),
        "Batch.with_page_table": eager(batch().with_page_table, table=[[1]]),
        "Batch.pack": call(padded.pack, x=X[:1]),
        "Batch.unpack": call(padded.unpack, y=X),
        "masks.draft_tree": call(jpa.masks.draft_tree, batch=batch(), parents=[-1, 0]),
        "masks.spans": call(jpa.masks.spans, batch=batch(), span_ids=[[0, 1]]),
        "masks.start_rows": call(jpa.masks.start_rows, batch=batch(), starts=[[2, 1]]),
    }


def operations():
    kv = jpa.KVCache.from_pages(PAGES, PAGES)
    latents = jpa.LatentCache.from_pages(PAGES[0], PAGES[0])
    keys = jpa.LatentCache.from_pages(PAGES[0], PAGES[0, ..., :0])
    paged, latent = {"cache": kv, "batch": batch()}, {"cache": latents, "batch": batch()}
    unpaged = {"q": X, "k": X, "v": X, "batch": jpa.Batch.unpaged([2])}
    no_backend = keywords(jpa.paged_attention, "implementation")
    rows = {
        "KVCache.create": call(jpa.KVCache.create, **POOL, num_kv_heads=2, head_dim=8),
        "KVCache.from_pages": call(jpa.KVCache.from_pages, k_pages=PAGES, v_pages=PAGES),
        "KVCache.to_pages": call(kv.to_pages),
        "KVCache.with_scales": call(kv.with_scales, k_scale=[1, 2]),
        "LatentCache.create": call(jpa.LatentCache.create, **POOL, latent_dim=8, rope_dim=8),
        "LatentCache.from_pages": call(
            jpa.LatentCache.from_pages, latent_pages=PAGES[0], rope_pages=PAGES[0]
        ),
        "LatentCache.to_pages": call(latents.to_pages),
        "LatentCache.with_scales": call(latents.with_scales),
        "write_kv": call(jpa.write_kv, k=X, v=X, **paged),
        "read_kv": call(jpa.read_kv, seq=0, **paged),
        "write_latent": call(jpa.write_latent, latent=ROWS, k_rope=ROWS, **latent),
        "read_latent": call(jpa.read_latent, seq=0, **latent),
        "copy_pages": call(jpa.copy_pages, cache=kv, src=[0], dst=[1]),
        "copy_slots": call(jpa.copy_slots, cache=kv, src=[0], dst=[1]),
        "paged_attention": call(jpa.paged_attention, q=X, **paged),
        "shared_prefix_attention": call(
            jpa.shared_prefix_attention, ATTENTION, q=X, prefix_len=0, **paged
        ),
        "mla_attention": call(
            jpa.mla_attention, ATTENTION, q_latent=X, q_rope=X, scale=1, **latent
        ),
        "ragged_attention": call(jpa.ragged_attention, ATTENTION, **unpaged),
        "dot_product_attention": call(jpa.dot_product_attention, query=X, key=X, value=X),
        "attention_weights": call(jpa.attention_weights, no_backend, q=X, keys=kv, batch=batch()),
        "lightning_index": call(
            jpa.lightning_index, q=X, weights=X[..., 0], cache=keys, batch=batch(), top_k=1
        ),
        "merge_attention": call(
            jpa.merge_attention, out_a=X, lse_a=X[..., 0], out_b=X, lse_b=X[..., 0]
        ),
        "calibrate_scale": call(jpa.calibrate_scale, x=X, dtype=jnp.int8),
        "alibi_slopes": call(jpa.alibi_slopes, num_heads=2),
        "apply_rope": call(jpa.apply_rope, x=X, positions=[0, 1]),
        "backends.explain": call(jpa.backends.explain, ATTENTION, q=X, **paged),
    }
    described = describe_call(X, kv, batch())
    rows["backends.Call.gather"] = call(described.gather, seq=0)
    rows["backends.Call.raw_pages"] = call(described.raw_pages)
    rows["backends.Call.replace"] = call(described.replace)
    rows["backends.Capabilities"] = call(jpa.backends.Capabilities)
    pools = kv.storage.pools
    step = tuple(pool[0, :2] for pool in pools), jnp.arange(2)
    write = jpa.backends.WriteCall(pools, *step, described.target, kv.storage.format)
    out_and_lse = jnp.asarray(X), jnp.asarray(X[..., 0])
    backward = {"call": described, "result": out_and_lse, "cotangents": out_and_lse}

    class Own(jpa.backends.Backend):
        extend = jpa.backends.Reference.extend

    for name in "Backend", "Reference", "XLA", "MosaicTPU", "MosaicGPU":
        kind = Own if name == "Backend" else getattr(jpa.backends, name)
        rows[f"backends.{name}"] = call(kind)
        for method in "unsupported", "extend", "decode", "mixed":
            row = rows[f"backends.{name}.{method}"] = call(getattr(kind(), method), call=described)
            if name in ("XLA", "MosaicTPU", "MosaicGPU"):  # No kernel takes heads this small.
                row.context = functools.partial(mock.patch.object, kind, "_attend")
        row = rows[f"backends.{name}.launch_key"] = call(kind().launch_key, call=described)
        if name in ("MosaicTPU", "MosaicGPU"):
            row.context = functools.partial(mock.patch.object, kind, "_config")
        rows[f"backends.{name}.backward"] = call(kind().backward, **backward)
        rows[f"backends.{name}.why_xla_backward"] = call(kind().why_xla_backward, call=described)
        for method in "write", "why_scatter":
            rows[f"backends.{name}.{method}"] = call(getattr(kind(), method), call=write)
    return rows


def diagnostics():
    pyplot = pytest.importorskip("matplotlib.pyplot", reason="plots need the `plots` extra")
    module, sizes = jpa.diagnostics, {"num_heads": 2, "num_kv_heads": 1, "head_dim": 64}
    step = module.StepRecord((module.RequestRecord(0, 0, "decode", 1, 2),), 1, 0, 4)
    compiled = eager(module.compile_report, target="cpu", **sizes)
    compiled.context = functools.partial(mock.patch.object, report, "_in_a_process")

    def close(_):
        pyplot.close("all")

    options = keywords(jpa.paged_attention, "implementation")
    return {
        "diagnostics.check_backend": eager(module.check_backend),
        "diagnostics.compile_report": compiled,
        "diagnostics.plot_mask": eager(module.plot_mask, options, close, batch=batch()),
        "diagnostics.plot_page_table": eager(module.plot_page_table, {}, close, batch=batch()),
        "diagnostics.plot_timeline": eager(module.plot_timeline, {}, close, steps=[step]),
    }


def layers():
    # Rngs belong to the trace in which they were made, so the constructors run eagerly.
    heads = {"features": 8, "num_heads": 2, "head_dim": 8}
    made = {"implementation": "reference", "rngs": nnx.Rngs(0)}
    layer, mla = jpa.nn.PagedAttention(**heads, **made), jpa.nn.LatentAttention(**LATENT, **made)
    module = jpa.linen.PagedAttention(**heads, implementation="reference")
    step = {"x": ROWS, "cache": layer.init_cache(**POOL), "batch": batch()}
    variables = {"params": nnx.to_pure_dict(nnx.state(layer))}
    options = keywords(jpa.paged_attention, "implementation") | DROPOUT
    rows = {
        "nn.PagedAttention": eager(jpa.nn.PagedAttention, **heads, **made),
        "nn.PagedAttention.init_cache": call(layer.init_cache, **POOL),
        "nn.LatentAttention": eager(jpa.nn.LatentAttention, **LATENT, **made),
        "nn.LatentAttention.init_cache": call(mla.init_cache, keywords(layer.init_cache), **POOL),
        "nn.LatentAttention.__call__": call(
            mla.__call__,
            keywords(jpa.paged_attention, "implementation", "scale"),
            **step | {"cache": mla.init_cache(**POOL)},
        ),
        "nn.gather_state": eager(jpa.nn.gather_state, model=layer),
        "nn.place_state": eager(jpa.nn.place_state, model=layer, state=nnx.state(layer)),
        "linen.PagedAttention": Call(
            jpa.linen.PagedAttention, heads, use=lambda module: module.init_cache(**POOL)
        ),
        "linen.PagedAttention.init_cache": call(
            module.init_cache, parameters(layer.init_cache), **POOL
        ),
    }
    for name in "__call__", "write", "attend":
        method, taken = getattr(layer, name), {} if name == "write" else options
        rows[f"nn.PagedAttention.{name}"] = call(method, taken, **step)

        def applied(name=name, /, **arguments):
            return module.apply(variables, method=name, **arguments)

        applied.__signature__ = inspect.signature(method)
        rows[f"linen.PagedAttention.{name}"] = call(applied, taken, **step)
    return rows


@functools.cache
def _checkpoint():
    """The folder lasts as long as the object that this keeps."""
    pytest.importorskip("tokenizers", reason="checkpoints need the `models` extra")
    folder = tempfile.TemporaryDirectory()
    return folder, tiny.save(words.save_tokenizer(Path(folder.name)), "llama")


def models():
    config = jpa.models.DecoderConfig(**CONFIG)
    made = {"config": config, "implementation": "reference", "rngs": nnx.Rngs(0)}
    model = jpa.models.Decoder(**made)
    step = {"token_ids": np.arange(2), "caches": model.init_caches(**POOL), "batch": batch()}
    return {
        "models.DecoderConfig": eager(jpa.models.DecoderConfig, **CONFIG),
        "models.AttentionLayer": eager(jpa.models.AttentionLayer),
        "models.SharedKVLayer": eager(jpa.models.SharedKVLayer, source=0),
        "models.GatedDeltaLayer": eager(
            jpa.models.GatedDeltaLayer, num_key_heads=1, num_value_heads=2, key_dim=4, value_dim=4
        ),
        "models.Decoder": eager(jpa.models.Decoder, **made),
        "models.Decoder.init_caches": call(model.init_caches, **POOL),
        "models.Decoder.__call__": call(model.__call__, **step),
        "models.Decoder.logits": call(model.logits, hidden=ROWS),
        "models.Decoder.logprobs": call(model.logprobs, hidden=ROWS, targets=np.arange(2)),
        "models.save_pretrained": eager(
            jpa.models.save_pretrained, model=model, folder=_checkpoint()[1] / "saved"
        ),
        "models.load_whisper": eager(
            jpa.models.load_whisper,
            name_or_folder=speech.save_smallest(_checkpoint()[1] / "speech"),
        ),
        "models.from_pretrained": eager(
            jpa.models.from_pretrained, name_or_folder=_checkpoint()[1]
        ),
    }


class Embedding(words.Counter):
    def __init__(self):
        self.weight = nnx.Param(jnp.ones(1))

    def __call__(self, token_ids, caches, batch, *, embeds=None, embed_mask=None):
        return super().__call__(token_ids, caches, batch)


def serving():
    model, params = Embedding(), jpa.SamplingParams(max_tokens=1, temperature=0)
    llm = jpa.LLM(_checkpoint()[1], **ENGINE)
    llm.engine = engine = jpa.Engine(model, **ENGINE, tokenizer=llm.tokenizer)  # It compiles less.
    step = {"state": nnx.state(model), "token_ids": np.arange(2), "batch": batch()}
    options = keywords(jpa.Engine, "tokenizer")
    vllm = {"sampling_params": parameters(llm.generate)["params"]}
    bar = {"use_tqdm": parameters(llm.generate)["progress"]}
    tokens = {"tokens": np.ones((1, 2), np.int32), "lengths": [2], "key": jax.random.key(0)}

    def add(prompt):
        engine.abort(engine.add_request(prompt, params))

    def enter(context):
        with context:
            pass

    served = jpa.AsyncLLM(llm)
    text, chat = {"prompts": ["w3"], "max_tokens": 1}, {"messages": CHAT, "max_tokens": 1}

    pair = {"contexts": [[3]], "continuations": [[4]]}

    def drain(stream):
        async def read():
            return [output async for output in stream]

        return asyncio.run(read())

    return {
        "AsyncLLM": eager(jpa.AsyncLLM, llm=llm),
        "AsyncLLM.generate": eager(served.generate, SAMPLING | vllm, asyncio.run, **text),
        "AsyncLLM.stream": eager(served.stream, SAMPLING | vllm, drain, **text),
        "AsyncLLM.chat": eager(served.chat, SAMPLING | vllm, asyncio.run, **chat),
        "AsyncLLM.stream_chat": eager(served.stream_chat, SAMPLING | vllm, drain, **chat),
        "AsyncLLM.score": eager(served.score, {}, asyncio.run, **pair),
        "LLM.score": eager(llm.score, **pair),
        "LLM.get_default_sampling_params": eager(llm.get_default_sampling_params),
        "Engine.score": eager(engine.score, **pair),
        "SamplingParams": eager(jpa.SamplingParams),
        "Prompt": eager(jpa.Prompt, {}, add, token_ids=[3, 4], embeds=ROWS),
        "EncoderSpec": eager(jpa.EncoderSpec, shape=[2, 4]),
        "paged": eager(jpa.paged, forward=uncached.tiny, params=uncached.tiny_params()),
        "make_step": eager(jpa.make_step, model=model),
        "make_step()": call(jpa.make_step(model), caches=np.zeros(2, np.float32), **step),
        "rollout": call(jpa.rollout, model=model, params=params, **tokens),
        "sample": call(jpa.sample, logits=np.ones((3, 8), np.float32), key=jax.random.key(0)),
        "Engine": eager(jpa.Engine, model=model, **ENGINE),
        "Engine.add_request": eager(engine.add_request, {}, engine.abort, token_ids=[3, 4]),
        "Engine.abort": eager(engine.abort, request_id=0),
        "Engine.step": eager(engine.step),
        "Engine.generate": eager(engine.generate, prompts=[[3, 4]], params=params),
        "Engine.stream": eager(engine.stream, {}, list, prompts=[[3, 4]], params=params),
        "Engine.warmup": eager(engine.warmup, progress=False),
        "Engine.update_weights": eager(engine.update_weights, state=nnx.state(model)),
        "Engine.release_pool": eager(engine.release_pool),
        "Engine.rebuild_pool": eager(engine.rebuild_pool),
        "diagnostics.record_steps": eager(jpa.diagnostics.record_steps, {}, enter, engine=engine),
        "LLM": eager(jpa.LLM, options, name_or_folder=_checkpoint()[1], **ENGINE),
        "LLM.generate": eager(llm.generate, SAMPLING | vllm | bar, prompts=["w3"], max_tokens=1),
        "LLM.stream": eager(llm.stream, SAMPLING | vllm, list, prompts=["w3"], max_tokens=1),
        "LLM.chat": eager(llm.chat, SAMPLING | vllm | bar, messages=CHAT, max_tokens=1),
        "LLM.stream_chat": eager(
            llm.stream_chat, SAMPLING | vllm, list, messages=CHAT, max_tokens=1
        ),
    }


# The package makes these and a user reads them, so their constructors check no field.
RECORDS = {
    *("Batch", "KVCache", "LatentCache", "StateCache", "PageAllocator", "backends.Call"),
    *("At", "backends.RawPages", "backends.WriteCall"),
    *("RequestOutput", "Score", "EngineStats", "Rollout", "Draws"),
    *(f"diagnostics.{name}" for name in ("CompileReport", "KernelReport", "Finding", "Skipped")),
    *("diagnostics.StepRecord", "diagnostics.RequestRecord"),
}
GROUPS = [functools.cache(g) for g in (batches, operations, diagnostics, layers, models, serving)]
each_group = pytest.mark.parametrize(
    "group",
    [
        pytest.param(g, id=g.__name__, marks=[] if i < 2 else pytest.mark.slow)
        for i, g in enumerate(GROUPS)
    ],
)
