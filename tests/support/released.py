"""What is recorded of the release, by `tests/data/make_released.py`, and compared with it today.

This runs on the release's code too, so it uses only released names.
"""

import argparse
import dataclasses
import inspect
import math
from unittest import mock

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_paged_attn as jpa
from jax_paged_attn import cli

# Names and signatures.

_FLAX_FIELDS = {"parent", "name"}  # Linen's own, whose defaults are Flax's to change.


def public_objects(module=jpa, prefix=""):
    """Every exported name, with the public members of those that are classes."""
    for name in module.__all__:
        value = getattr(module, name)
        yield prefix + name, value
        if inspect.ismodule(value):
            yield from public_objects(value, f"{prefix}{name}.")
        elif inspect.isclass(value):
            for member in _members(value):
                yield f"{prefix}{name}.{member}", getattr(value, member, None)


def _members(cls):
    ours = [c for c in cls.__mro__ if c.__module__.startswith("jax_paged_attn")]
    names = {name for c in ours for name in (*vars(c), *inspect.get_annotations(c))}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    if issubclass(cls, flax.linen.Module):
        names -= {*dir(flax.linen.Module), "scope", *_FLAX_FIELDS}
    return sorted(name for name in names if not name.startswith("_") or name == "__call__")


def parameters(function):
    """`[name, kind, default]` for each, with None as the default of a required one."""
    if inspect.isclass(function) and issubclass(function, nnx.Module):
        function = function.__init__  # The class shows its metaclass's `*args, **kwargs`.
    is_linen = inspect.isclass(function) and issubclass(function, flax.linen.Module)
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    made = {f.name: f.default_factory() for f in fields if callable(f.default_factory)}
    return [
        [
            p.name,
            p.kind.name,
            None if p.default is p.empty else _describe(made.get(p.name, p.default)),
        ]
        for p in inspect.signature(function).parameters.values()
        if not (is_linen and p.name in _FLAX_FIELDS)
    ]


def _describe(default):
    if inspect.isfunction(default) or inspect.isclass(default):
        return default.__name__
    return type(default).__name__ if dataclasses.is_dataclass(default) else repr(default)


def command_flags():
    """For each subcommand, what each of its flags and positional arguments takes."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.return_value.run.return_value = 0
        with mock.patch.dict("os.environ"):
            cli.main([])
    (commands,) = parse.call_args.args[0]._subparsers._group_actions
    return {
        command: {
            flag: {
                "nargs": action.nargs,
                "type": getattr(action.type, "__name__", None),
                "default": action.default,
                "required": action.required,
                "choices": action.choices and list(action.choices),
            }
            for action in parser._actions
            for flag in action.option_strings or [action.dest]
        }
        for command, parser in commands.choices.items()
    }


# Models, and their parameters.

TOKENS, FEATURES, PAGE_SIZE = 5, 8, 2
_HEADS = {"num_heads": 2, "num_kv_heads": 1, "head_dim": 4}
_ATTENTION = _HEADS | {"use_bias": True, "use_out_bias": True, "qk_norm": True, "use_sinks": True}
_LATENT = {"latent_dim": 4, "rope_dim": 2, "nope_dim": 2, "v_head_dim": 2, "q_latent_dim": 4}
_INDEXER = {"top_k": 2, "index_heads": 2, "index_dim": 4}
_DECODER = _HEADS | {"vocab_size": 6, "hidden_size": 8, "intermediate_size": 4, "num_layers": 1}
_BIASES = {"qkv_bias": True, "out_bias": True, "mlp_bias": True}
_GEMMA = {"qk_norm": True, "post_norms": True, "tie_embeddings": True, "activation": "gelu"}


def _decoder(**options):
    config = jpa.models.DecoderConfig(**_DECODER, **options)
    return jpa.models.Decoder(config, dtype=jnp.float32, rngs=nnx.Rngs(0))


MODELS = {
    "nn.PagedAttention": lambda: jpa.nn.PagedAttention(FEATURES, **_ATTENTION, rngs=nnx.Rngs(0)),
    "nn.LatentAttention": lambda: jpa.nn.LatentAttention(
        FEATURES, num_heads=2, **_LATENT, **_INDEXER, rngs=nnx.Rngs(0)
    ),
    "linen.PagedAttention": lambda: jpa.linen.PagedAttention(FEATURES, **_ATTENTION),
    "Decoder": lambda: _decoder(**_BIASES),
    "Decoder-gemma": lambda: _decoder(**_GEMMA),
}


def values(*shape, phase=0.0):
    """Irregular multiples of 1/16, which are the same on every machine and exact in bfloat16."""
    waves = np.sin(np.arange(math.prod(shape)) ** 2 + phase)
    return np.float32(np.round(16 * waves) / 16).reshape(shape)


def batch():
    return jpa.Batch.create([3, 2], [3, 2], [[2, 0], [1]], page_size=PAGE_SIZE)


def abstract_parameters(name):
    """The shape and dtype of each, by its path."""
    if name.startswith("linen"):
        inputs = values(TOKENS, FEATURES), None, batch()
        return _by_path(jax.eval_shape(MODELS[name]().init, jax.random.key(0), *inputs))
    return _by_path(nnx.to_pure_dict(nnx.state(nnx.eval_shape(MODELS[name]))))


def _by_path(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def model_output(name, by_path):
    """Loads the parameters as a user loads a checkpoint, and runs one step."""
    paths = {tuple(int(x) if x.isdigit() else x for x in p.split("/")): p for p in by_path}
    tree = nnx.traversals.unflatten_mapping({path: by_path[p] for path, p in paths.items()})
    x, pool = values(TOKENS, FEATURES), {"num_pages": 3, "page_size": PAGE_SIZE}

    @jax.jit
    def run(tree, batch):
        if name.startswith("linen"):
            layer = MODELS[name]()
            return layer.apply(tree, x, layer.init_cache(**pool), batch)[0]
        graph, state = nnx.split(nnx.eval_shape(MODELS[name]))
        nnx.replace_by_pure_dict(state, tree)
        model = nnx.merge(graph, state)
        if name.startswith("Decoder"):
            return model.logits(model(np.arange(TOKENS), model.init_caches(**pool), batch)[0])
        return model(x, model.init_cache(**pool), batch)[0]

    return run(tree, batch())


# Caches, and their pages.

_PER_LAYER = {"k_scale": [[0.25, 0.5], [0.125, 1]], "v_scale": 0.0625, "num_layers": 2}
CACHES = {
    "kv-bfloat16": {},
    "kv-float8": {"dtype": "float8_e4m3fn", "k_scale": [0.5, 2], "v_scale": 0.25},
    "kv-int8-stacked": {"dtype": "int8", **_PER_LAYER},
    "latent-bfloat16-stacked": {"num_layers": 2},
    "latent-float8": {"dtype": "float8_e5m2", "k_scale": 0.5, "v_scale": 2},
}


def _layer(name):
    return 1 if "stacked" in name else None


def written_pages(name):
    """`to_pages` of a new cache after one write; for a `KVCache`, in both layouts."""
    options = {"num_pages": 3, "page_size": PAGE_SIZE, **CACHES[name]}
    k, v = values(TOKENS, 2, 4), values(TOKENS, 2, 2, phase=1)

    @jax.jit
    def write(batch):
        if name.startswith("latent"):
            cache = jpa.LatentCache.create(latent_dim=4, rope_dim=2, **options)
            return jpa.write_latent(cache, k[:, 0], v[:, 0], batch, _layer(name)).to_pages()
        cache = jpa.KVCache.create(num_kv_heads=2, head_dim=4, v_head_dim=2, **options)
        cache = jpa.write_kv(cache, k, v, batch, _layer(name))
        return *cache.to_pages(), *cache.to_pages("NHD")

    return write(batch())


def attention_over(name, pages):
    """Loads saved pages, and attends to them."""
    scales = {key: x for key, x in CACHES[name].items() if key.endswith("scale")}
    q, q_rope = values(TOKENS, 2, 4, phase=2), values(TOKENS, 2, 2, phase=3)
    options = {"layer": _layer(name), "implementation": "reference"}

    @jax.jit
    def attend(pages, batch):
        if name.startswith("latent"):
            cache = jpa.LatentCache.from_pages(*pages, **scales)
            return jpa.mla_attention(q, q_rope, cache, batch, scale=0.5, **options)
        return jpa.paged_attention(q, jpa.KVCache.from_pages(*pages, **scales), batch, **options)

    return attend(pages[:2], batch())


# Options, by what they do to the output and the LSE.

OPTIONS = {
    "none": {},
    "scores": {
        "scale": 0.75,
        "q_scale": [0.5, 2],
        "logits_soft_cap": 1.5,
        "alibi_slopes": [0.5, 0.25],
        "sqrt_alibi": True,
        "bias": values(TOKENS, 2, 4),
        "score_mod": lambda scores, at: scores * (1 + at.head) + at.seq * at.kv_pos,
        "sinks": [0.5, -1],
        "sliding_window": 3,
        "precision": "highest",
    },
    "visibility": {
        "is_causal": False,
        "local_window_size": (1, None),
        "mask": values(TOKENS, 4) > -0.8,
        "mask_mod": lambda at: at.q_pos + at.kv_pos != 3,
        "output_scale": 0.5,
        "out_dtype": "float32",
    },
}


def operands():
    pages = values(3, 1, PAGE_SIZE, 4), values(3, 1, PAGE_SIZE, 4, phase=1)
    return values(TOKENS, 2, 4, phase=2), jpa.KVCache.from_pages(*pages), batch()


def attention_with(name):
    options = {"return_lse": True, "implementation": "reference", **OPTIONS[name]}
    out, lse = jpa.paged_attention(*operands(), **options)
    return np.concatenate([out, np.asarray(lse)[..., None]], axis=-1)
