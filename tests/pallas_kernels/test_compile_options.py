"""Every option through the real compilers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa
from jax_paged_attn.diagnostics.chips import GPUS, TPUS
from pallas_kernels import mods
from tests.support import options
from tests.support.absent_chips import compile_for, kernels_in
from tests.support.gpu_compiler import compile_for_gpu
from tests.support.scenario import Shapes

SHAPES = Shapes(4, 2, 128, 128, page_size=16, max_tokens=96, max_seqs=4, max_kv_len=256)


def every_primitive(scores, at):
    i = (abs(at.q_pos - at.kv_pos) // 3 % 5 * at.head + jnp.minimum(-at.seq, 2)) ** 2
    x = jnp.exp(scores) + jnp.exp2(-scores) + jnp.log(jnp.maximum(scores, 1)) / jnp.sqrt(i + 1)
    x += jnp.tanh(scores) * jax.nn.sigmoid(scores) * jax.lax.rsqrt(jnp.square(scores) + 1)
    odd = ((i < 3) | (i > 9)) ^ ~((i == 4) & (x <= 2) & (x >= 0) & (x != 1))
    return jnp.where(odd, jax.nn.relu(-x), jnp.sign(x) * abs(x)) + jnp.ones_like(x) * jnp.maximum(
        i, 1
    )


def compiled_for(chip, *call):
    return (compile_for_gpu if chip in GPUS else compile_for)(chip, *call)


def compile_layer(
    chip, names, dtype="bfloat16", prefix=None, pages=1 << 14, invariant=False, **more
):
    s, scales = SHAPES, {"k_scale": 0.1, "v_scale": 0.1} if dtype == "int8" else {}
    sizes = {"page_size": s.page_size, "num_kv_heads": s.kv_heads, "head_dim": s.head_dim}
    cache = jax.eval_shape(
        lambda: jpa.KVCache.create(num_pages=pages, dtype=dtype, **sizes, **scales)
    )
    batch = jpa.Batch.create(
        [], [], [], page_size=16, max_tokens=s.max_tokens, max_seqs=4, max_pages=16
    )
    chosen = options.draw_all(names, np.random.default_rng(0), s) | more
    if chip != "cpu":
        kernels = jpa.backends.MosaicTPU if chip in TPUS else jpa.backends.MosaicGPU
        chosen["implementation"] = kernels(batch_invariant=invariant)

    def layer(cache, batch, q, kv):
        cache = jpa.write_kv(cache, kv, kv, batch)
        if prefix:
            return cache, jpa.shared_prefix_attention(q, cache, batch, prefix, **chosen)
        return cache, jpa.paged_attention(q, cache, batch, **chosen)

    q, kv = (jax.ShapeDtypeStruct((s.max_tokens, n, 128), "bfloat16") for n in (4, 2))
    compiled = compiled_for(chip, jax.jit(layer, donate_argnums=0), cache, batch, q, kv)
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes >= cache.nbytes > 16 * memory.temp_size_in_bytes
    return [name for name in kernels_in(compiled) if name != "write"]


def compile_training(chip):
    def loss(q, k, v, sinks, key):
        batch = jpa.Batch.unpaged([100, 156])
        return jpa.ragged_attention(
            q, k, v, batch, sinks=sinks, dropout_rate=0.1, dropout_rng=key
        ).sum()

    x, key = jax.ShapeDtypeStruct((256, 2, 64), "bfloat16"), jax.random.PRNGKey(0)
    return kernels_in(
        compiled_for(chip, jax.jit(jax.grad(loss, range(4))), x, x, x, np.zeros(2, "f4"), key)
    )


def gpus(*names):
    return [pytest.param(name, marks=pytest.mark.gpu_compiler) for name in names]


@pytest.mark.slow
@pytest.mark.parametrize(
    "chip",
    [
        *("v4", "v5e", "v6e", "tpu7x"),
        *gpus("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100a", "sm_103a", "sm_120a"),
    ],
)
@pytest.mark.cases(exhaustive="sm_(?!90a)")
def test_every_option_compiles(chip):
    both, scaled = ["decode", "prefill"], ["sliding", "cap", "alibi", "sinks", "q_scale"]
    assert compile_layer(chip, scaled, "float8_e4m3fn") == both
    modded = {"local_window_size": (9, 9), "score_mod": every_primitive, "return_lse": True}
    assert compile_layer(chip, ["non-causal", "sqrt alibi", "mask_mod"], **modded) == both
    assert compile_layer(chip, ["alibi", "sinks"], "float8_e5m2", prefix=40) == [*both, "prefill"]
    rounded = {"invariant": True, "output_scale": 0.1, "out_dtype": "int8"}
    assert compile_layer(chip, ["mask", "bias"], "int8", **rounded) == ["prefill"]
    assert compile_training(chip) == ["prefill"]


@pytest.mark.slow
@pytest.mark.gpu_compiler
def test_a_value_for_each_head_compiles_where_no_heads_share_keys():
    sizes = {"num_pages": 8, "page_size": 64, "num_kv_heads": 2, "head_dim": 64}
    cache = jax.eval_shape(lambda: jpa.KVCache.create(**sizes))
    batch = jpa.Batch.create([9], [9], [[0]], page_size=64, mode="extend")
    attend = jax.jit(lambda *x: jpa.paged_attention(*x, sinks=np.ones(2, "f4")))
    q = jax.ShapeDtypeStruct((9, 2, 64), "bfloat16")
    assert kernels_in(compiled_for("sm_90a", attend, q, cache, batch)) == ["prefill"]


def test_that_covers_every_primitive_that_a_mod_may_use():
    used = {
        x.primitive.name
        for x in mods._equations(mods.trace(every_primitive, takes_scores=True).jaxpr)
    }
    assert used >= mods.PRIMITIVES


@pytest.mark.parametrize("dtype", options.EIGHT_BIT)
@pytest.mark.optimized
@pytest.mark.slow
@pytest.mark.cases(exhaustive="e5m2")
def test_an_8_bit_pool_is_not_copied_on_a_cpu(dtype):
    assert compile_layer("cpu", [], dtype) == []
