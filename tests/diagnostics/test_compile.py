"""What the real compilers make of the step, for chips that need not be present."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from jax_paged_attn.diagnostics.chips import TPUS
from tests.support.absent_chips import (
    compile_for,
    kernels_in,
    ptxas_complaints,
    require,
    time_limit,
)


def config(hidden, inner, heads, kv_heads, vocab, layers=2):
    return jpa.models.DecoderConfig(
        vocab_size=vocab,
        hidden_size=hidden,
        intermediate_size=inner,
        num_layers=layers,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=hidden // heads,
    )


MODELS = {
    "smollm2": config(576, 1536, 9, 3, 49152),
    "llama3_8b": config(4096, 14336, 32, 8, 128256),
}


def padded_batch(tokens, page_size, context, mode="mixed"):
    return jpa.Batch.create(
        [],
        [],
        [],
        page_size=page_size,
        max_tokens=tokens,
        max_seqs=16,
        max_pages=context // page_size,
        mode=mode,
    )


def abstract_model(config, dtype=jnp.bfloat16):
    return nnx.eval_shape(lambda: jpa.models.Decoder(config, dtype=dtype, rngs=nnx.Rngs(0)))


def model_step(config, batch, num_pages=512, dtype=jnp.bfloat16):
    """The jitted step, and then its arguments."""
    model = abstract_model(config, dtype)
    caches = jax.eval_shape(
        lambda: model.init_caches(num_pages=num_pages, page_size=batch.page_size)
    )
    ids = np.zeros(batch.max_tokens, np.int32)
    return jpa.make_step(model), nnx.state(model), ids, caches, batch


def compile_step(chip, *args, **options):
    return compile_for(chip, *model_step(*args, **options))


@pytest.fixture
def ptxas(monkeypatch, capfd):
    """Checks what ptxas printed. Mosaic compiles a kernel once a process, so use fresh shapes."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")

    def check(kernels):
        log = capfd.readouterr().out
        assert log.count("bytes spill stores") >= kernels, log
        assert ptxas_complaints(log) == []

    return check


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "chip", [pytest.param(c, marks=[] if c == "v5e" else pytest.mark.slow) for c in TPUS]
)
def test_the_step_compiles_for_tpu(chip, model):
    compiled = compile_step(chip, MODELS[model], padded_batch(512, 128, 8192))
    assert kernels_in(compiled) == ["decode", "decode", "prefill", "prefill", "write", "write"]


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.cases(exhaustive="llama", every_jax="smollm2")
def test_the_step_compiles_for_hopper_without_spills(model, ptxas):
    compiled = compile_step("sm_90a", MODELS[model], padded_batch(512, 64, 8192))
    assert kernels_in(compiled) == sorted(["decode", "merge", "prefill", "write"] * 2)
    ptxas(kernels=4)


# Heads, KV heads, head_dim, v_head_dim, page_size and dtype.
SHAPES = [
    (7, 1, 128, 128, 16, "bfloat16"),
    (4, 4, 80, 80, 32, "bfloat16"),
    (6, 3, 96, 64, 48, "float32"),
    (4, 2, 192, 256, 256, "bfloat16"),
    (4, 2, 256, 192, 64, "float32"),
    (71, 1, 64, 64, 128, "bfloat16"),
]


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("chip", TPUS)
def test_supported_shapes_compile_for_tpu(chip, shape):
    heads, kv_heads, dim, v_dim, page_size, dtype = shape
    sizes = {"num_kv_heads": kv_heads, "head_dim": dim, "v_head_dim": v_dim, "dtype": dtype}
    cache = jax.eval_shape(lambda: jpa.KVCache.create(num_pages=64, page_size=page_size, **sizes))
    q, k, v = (
        jax.ShapeDtypeStruct((300, *x), dtype)
        for x in ((heads, dim), (kv_heads, dim), (kv_heads, v_dim))
    )

    def layer(cache, batch, q, k, v):
        return jpa.paged_attention(q, jpa.write_kv(cache, k, v, batch), batch, return_lse=True)

    compiled = compile_for(chip, jax.jit(layer), cache, padded_batch(300, page_size, 4096), q, k, v)
    assert kernels_in(compiled) == ["decode", "prefill", "write"]


@pytest.mark.slow
def test_256_sequences_of_131072_tokens_fit_in_scalar_memory():
    require("v4")
    report = jpa.diagnostics.compile_report(
        "v4", num_heads=4, num_kv_heads=1, head_dim=128, page_size=256, max_tokens=8192,
        max_seqs=256, max_kv_len=131072,
    )  # fmt: skip
    assert (report.backend, report.error, report.copies_cache) == ("mosaic_tpu", None, False)


def assert_pool_is_not_copied(build):
    """`build(num_pages)` compiles a program that is donated the pool."""
    small, large = (build(pages).memory_analysis() for pages in (64, 4096))
    assert large.alias_size_in_bytes == 64 * small.alias_size_in_bytes
    assert large.temp_size_in_bytes <= small.temp_size_in_bytes


@pytest.mark.parametrize(
    ("chip", "dtype"),
    [
        *(("cpu", d) for d in ("bfloat16", "float16", "float32")),
        *(pytest.param(c, "bfloat16", marks=pytest.mark.slow) for c in ("v6e", "sm_90a")),
    ],
)
@pytest.mark.optimized
@pytest.mark.slow
@pytest.mark.cases(exhaustive="cpu-float|sm_90a")
def test_the_steps_temporary_memory_does_not_grow_with_the_pool(chip, dtype):
    batch, model = padded_batch(256, 16, 1024), config(192, 256, 3, 3, 256)
    assert_pool_is_not_copied(lambda pages: compile_step(chip, model, batch, pages, dtype))


def decode_loop(layer, x, cache, batch):
    def body(carry):
        x, cache, batch = carry
        return *layer(x, cache, batch), batch.advance()

    return jax.lax.while_loop(lambda c: c[2].kv_lens[0] < 50, body, (x, cache, batch))[:2]


def layer_scan(layer, x, cache, batch):
    return jax.lax.scan(lambda c, i: (layer(*c, batch, layer=i), None), (x, cache), jnp.arange(3))[
        0
    ]


def copy_then_attend(layer, x, cache, batch):
    return layer(x, jpa.copy_pages(cache, batch.kv_lens, batch.q_lens), batch)


@pytest.mark.parametrize("program", [decode_loop, layer_scan, copy_then_attend])
@pytest.mark.parametrize(
    "chip", ["cpu", *(pytest.param(c, marks=pytest.mark.slow) for c in ("v5e", "sm_90a"))]
)
@pytest.mark.optimized
@pytest.mark.cases(slow="scan|copy", exhaustive="sm_90a-(layer_scan|copy)")
def test_loops_and_copies_update_the_pool_in_place(chip, program):
    layer = jpa.nn.PagedAttention(128, num_heads=2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    graph, state = nnx.split(layer)
    run = jax.jit(lambda state, *rest: program(nnx.merge(graph, state), *rest), donate_argnums=2)
    x, batch = jnp.zeros((16, 128), jnp.bfloat16), padded_batch(16, 16, 256, "decode")
    layers = 3 if program is layer_scan else None

    def build(pages):
        cache = jax.eval_shape(
            lambda: layer.init_cache(num_pages=pages, page_size=16, num_layers=layers)
        )
        return compile_for(chip, run, state, x, cache, batch)

    assert_pool_is_not_copied(build)


@pytest.mark.optimized
@pytest.mark.slow
def test_nnx_jit_updates_the_pool_in_place():
    layer = jpa.nn.PagedAttention(128, num_heads=2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    run = nnx.jit(lambda layer, *rest: layer(*rest), donate_argnums=2)
    x, batch = jnp.zeros((32, 128), jnp.bfloat16), padded_batch(32, 16, 256)
    assert_pool_is_not_copied(
        lambda pages: run.lower(
            layer, x, layer.init_cache(num_pages=pages, page_size=16), batch
        ).compile()
    )


@pytest.mark.exhaustive
def test_a_gpu_step_plans_its_tiles_once_not_once_a_layer():
    hlo = compile_step(
        "sm_90a", config(128, 128, 2, 1, 128, 3), padded_batch(64, 16, 256)
    ).as_text()
    calls = re.findall(r'custom-call\((.*?)\), custom_call_target="mosaic_gpu(?!.*_write)', hlo)
    tables_and_tiles = {tuple(re.findall(r"%[\w.-]+", call)[3:5]) for call in calls}
    assert (len(calls), len(tables_and_tiles)) == (6, 2)


@pytest.mark.parametrize("chip", ["cpu", "v5e"])
@pytest.mark.cases(slow="cpu")
def test_tiles_are_planned_once_a_step_not_once_a_layer(chip):
    one, three = (
        compile_step(chip, config(128, 128, 2, 1, 128, layers), padded_batch(64, 16, 256))
        .as_text()
        .count("plan_tiles")
        for layers in (1, 3)
    )
    assert 0 < three < 1.5 * one


def test_a_compilation_that_runs_on_is_stopped():
    with pytest.raises(pytest.fail.Exception, match="took more than"), time_limit(0.05):
        while True:
            pass
    with pytest.raises(pytest.fail.Exception, match="took more than"), time_limit() as count:
        count(61)  # As a child process reports its seconds.
