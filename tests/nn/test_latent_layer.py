"""`nn.LatentAttention`: against transformers, in training, and in the engine."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from tests import DATA
from tests.support import deepseek, oracle

STORED = json.loads((DATA / "deepseek_attention.json").read_text())["outputs"]
MODULES = {
    "q_a_proj": "q_down",
    "q_a_layernorm": "q_norm",
    "q_b_proj": "q",
    "q_proj": "q",
    "kv_a_proj_with_mqa": "kv_down",
    "kv_a_layernorm": "kv_norm",
    "o_proj": "out",
    "wq_b": "q",
    "wk": "k",
    "k_norm": "k_norm",
    "weights_proj": "weights",
}


def loaded(name):
    config = deepseek.CONFIGS[name]
    layer = jpa.nn.LatentAttention(
        config["hidden_size"],
        num_heads=config["num_attention_heads"],
        latent_dim=config["kv_lora_rank"],
        rope_dim=config["qk_rope_head_dim"],
        nope_dim=config["qk_nope_head_dim"],
        v_head_dim=config["v_head_dim"],
        q_latent_dim=config["q_lora_rank"],
        use_bias=config.get("attention_bias", False),
        rope_base=config["rope_parameters"]["rope_theta"],
        rope_scaling=config["rope_parameters"],
        rope_interleaved=config.get("rope_interleave", True),
        top_k=config.get("index_topk"),
        index_heads=config.get("index_n_heads", 1),
        index_dim=config.get("index_head_dim", 8),
        rngs=nnx.Rngs(0),
    )
    tensors = deepseek.tensors(config)
    up = tensors.pop("kv_b_proj.weight").reshape(layer.num_heads, -1, layer.latent_dim)
    layer.k_up[...], layer.v_up[...] = jnp.split(up.swapaxes(1, 2), [layer.nope_dim], axis=-1)
    for key, tensor in tensors.items():
        *parent, module, kind = key.split(".")
        kind = kind if kind == "bias" else "kernel" if tensor.ndim == 2 else "scale"
        owner = getattr(layer.indexer if parent else layer, MODULES[module])
        getattr(owner, kind)[...] = jnp.asarray(tensor.T)
    return layer


@nnx.jit
def call(layer, x, cache, batch):
    return layer(x, cache, batch)


def padded(*parts, rows=32):
    x = np.concatenate(parts)
    return np.pad(x, ((0, rows - len(x)), (0, 0)), constant_values=np.nan)


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[] if x == "v3" else pytest.mark.slow) for x in deepseek.CONFIGS],
)
def test_the_layer_matches_transformers(name):
    """Uncached; then in two chunks and a decode step, each time after another sequence."""
    layer, x, other = loaded(name), deepseek.inputs(), deepseek.inputs()[::-1]
    whole, _ = call(layer, padded(other[:5], x), None, jpa.Batch.unpaged([5, 24], max_tokens=32))
    cache, steps = layer.init_cache(num_pages=8, page_size=4), []
    table = [[0], [7, 2, 5, 1, 6, 3]]
    for nth, (start, stop) in enumerate([(0, 17), (17, 23), (23, 24)]):
        batch = jpa.Batch.create(
            [1, stop - start], [nth + 1, stop], table, page_size=4, max_tokens=32, max_pages=8
        )
        y, cache = call(layer, padded(other[nth : nth + 1], x[start:stop]), cache, batch)
        steps.append(y[1 : 1 + stop - start])
    for got in whole[5:29], np.concatenate(steps):
        np.testing.assert_allclose(
            np.asarray(got)[deepseek.ROWS], STORED[name], atol=2e-5 + oracle.SLACK.out
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v3", "v3.2"])
@pytest.mark.cases(exhaustive="v3$")
def test_the_uncached_form_has_the_cached_forms_gradients(name):
    layer, x = loaded(name), deepseek.inputs()
    batch = jpa.Batch.create([20, 4], [20, 4], [[0, 1], [2]], page_size=16, max_tokens=32)

    @nnx.jit(static_argnums=3)
    @nnx.grad
    def gradients(layer, x, cache, implementation):
        y, _ = layer(x, cache, batch, implementation=implementation)
        return (y[:24] ** 2).sum()

    got = gradients(layer, padded(x), None, "xla")
    cache = layer.init_cache(num_pages=3, page_size=16)
    want = gradients(layer, np.nan_to_num(padded(x)), cache, "reference")
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=2e-3, rtol=1e-4 + oracle.SLACK.out),
        got,
        want,
    )
    for path, gradient in nnx.to_flat_state(got):
        assert gradient[...].any() == (path[0] != "indexer")


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed, self.head = nnx.Embed(50, 16, rngs=rngs), nnx.Linear(16, 50, rngs=rngs)
        self.layers = nnx.List([loaded("v3"), loaded("v3.2")])

    def init_caches(self, **sizes):
        return [layer.init_cache(**sizes) for layer in self.layers]

    def __call__(self, token_ids, caches, batch):
        x, new = self.embed(token_ids) * 4, []
        for layer, cache in zip(self.layers, caches or [None] * 2, strict=True):
            y, cache = layer(x, cache, batch)
            x, new = x + y, [*new, cache]
        return x, caches and new

    def logits(self, hidden):
        return self.head(hidden)


@pytest.mark.slow
def test_the_engine_serves_it():
    """With chunks, a fork that copies a page, a prefix hit, and the check of every latent read."""
    model, prompt = Model(), list(range(1, 16))
    sizes = {"num_pages": 16, "page_size": 4, "max_num_seqs": 2, "max_num_batched_tokens": 8}
    engine = jpa.Engine(model, **sizes, check_kv=True)
    params = jpa.SamplingParams(temperature=0, max_tokens=9)
    outputs = engine.generate([prompt], jpa.SamplingParams(temperature=0, max_tokens=9, n=2))
    hits = engine.stats.prefix_hit_tokens
    outputs += engine.generate([prompt], params)
    assert len(outputs) == 3 and engine.stats.prefix_hit_tokens == hits + 12
    for output in outputs:
        tokens = jnp.array(prompt + output.token_ids)
        hidden, _ = nnx.jit(Model.__call__)(model, tokens, None, jpa.Batch.unpaged([24]))
        logprobs = jax.nn.log_softmax(model.logits(hidden))[14:23]
        assert output.token_ids == logprobs.argmax(axis=1).tolist()
        np.testing.assert_allclose(
            output.logprobs, logprobs.max(axis=1), atol=1e-4 + oracle.SLACK.lse
        )
    rolled = jpa.rollout(model, jnp.array([prompt]), jnp.array([15]), jax.random.key(0), params)
    assert rolled.tokens[0].tolist() == outputs[0].token_ids


def test_bad_input_names_the_argument():
    yarn = {"factor": 4, "original_max_position_embeddings": 64}
    for message, bad in {
        "rope_dim must be even": {"rope_dim": 3},
        "top_k must be at least 1": {"top_k": 0},
        "index_dim must be at least 64": {"top_k": 1, "index_dim": 8},
        "type of rope_scaling must be one of 'yarn'": {"rope_scaling": {"type": "linear"}},
        "rope_scaling lacks original_max": {"rope_scaling": {"factor": 4}},
        "each key of rope_scaling .* got 'truncate'": {"rope_scaling": yarn | {"truncate": False}},
        "rope_theta 5, but rope_base is 10000": {"rope_scaling": yarn | {"rope_theta": 5}},
    }.items():
        with pytest.raises(ValueError, match=message):
            nnx.eval_shape(
                lambda bad=bad: jpa.nn.LatentAttention(8, num_heads=1, rngs=nnx.Rngs(0), **bad)
            )
    layer, batch = loaded("v3.2"), jpa.Batch.create([1], [1], [[0]], page_size=4)
    x, cache = jnp.zeros((1, 16)), layer.init_cache(num_pages=1, page_size=4)
    for message, (wrong, options) in {
        "the pair from init_cache; got LatentCache": (cache[0], {}),
        "with top_k, cache must be the pair": (cache[::-1], {}),
        "indices is not for a layer": (cache, {"indices": [[0]]}),
        "mask must have shape": (None, {"mask": np.ones(1, bool)}),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            jax.eval_shape(functools.partial(layer, x, wrong, batch, **options))
    nothing = jax.eval_shape(lambda: layer(x[:0], None, jpa.Batch.unpaged([0])))
    assert nothing[0].shape == (0, 16)
