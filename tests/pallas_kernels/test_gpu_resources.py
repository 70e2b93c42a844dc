"""Registers, shared memory and working memory of the GPU kernels, on each architecture."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

import jax_paged_attn as jpa
from jax_paged_attn.backends.call import describe_call
from jax_paged_attn.backends.target import Target
from jax_paged_attn.diagnostics.chips import GPUS
from pallas_kernels import compat
from pallas_kernels.pages import PageFormat, round_up
from tests.support import absent_chips
from tests.support.absent_chips import kernels_in, ptxas_complaints
from tests.support.gpu_compiler import compile_for_gpu
from tests.support.latents import latent_step

pytestmark = pytest.mark.gpu_compiler

CHIPS = [chip for chip, card in GPUS.items() if card.major >= 8]
# Heads, KV heads, head_dim, v_head_dim, page_size and dtype.
TUNED = [
    (32, 8, 128, 128, 16, "bfloat16"),
    (9, 3, 64, 64, 16, "bfloat16"),
    (28, 4, 128, 128, 64, "float16"),
    (32, 8, 64, 64, 64, "bfloat16"),
]
OTHERS = [
    (4, 4, 80, 80, 16, "bfloat16"),
    (6, 3, 96, 64, 48, "float16"),
    (71, 1, 192, 128, 256, "bfloat16"),
    (4, 2, 256, 256, 16, "bfloat16"),
    (4, 2, 256, 192, 64, "bfloat16"),
    (32, 32, 96, 96, 16, "bfloat16"),
]
# The same for latents, with None for the KV heads, and then rope_dim and latent_dim.
LATENTS = [
    (128, None, 64, 512, 64, "bfloat16"),
    (16, None, 64, 512, 16, "float16"),
    (16, None, 64, 512, 64, "float8_e4m3fn"),
    (20, None, 32, 256, 64, "bfloat16"),
    (8, None, 64, 128, 64, "float8_e5m2"),
]
GEMMA_4 = [(16, 2, 512, 512, 64, "bfloat16"), (8, 1, 512, 512, 16, "float16")]
slow = pytest.mark.slow


def attention(shape, tokens=512, seqs=16, context=4096, mode="mixed", **options):
    """A jitted call, and then its arguments."""
    heads, kv_heads, dim, v_dim, page_size, dtype = shape
    padding = {"max_tokens": tokens, "max_seqs": seqs, "max_pages": context // page_size}
    batch = jpa.Batch.create([], [], [], page_size=page_size, mode=mode, **padding)
    if kv_heads is None:
        return latent_step(batch, heads, v_dim, dim, dtype, **options)
    sizes = {"num_kv_heads": kv_heads, "head_dim": dim, "v_head_dim": v_dim, "dtype": dtype}
    if dtype == "int8":
        sizes, dtype = sizes | {"k_scale": "per_token", "v_scale": "per_token"}, "bfloat16"
    cache = jax.eval_shape(
        lambda: jpa.KVCache.create(num_pages=40000, page_size=page_size, **sizes)
    )
    q = jax.ShapeDtypeStruct((tokens, heads, dim), dtype)
    return jax.jit(lambda *x: jpa.paged_attention(*x, **options)), q, cache, batch


def ptxas_log(chip, shape):
    compiled = compile_for_gpu(chip, *attention(shape, return_lse=shape[0] < 32))
    kernels = kernels_in(compiled)  # Decode has its own only where its sizes differ from prefill's.
    assert {"merge", "prefill"} <= set(kernels) <= {"decode", "merge", "prefill", "write"}
    assert compiled.printed.count(f"for '{chip}'") == len(kernels)
    return compiled.printed


def each(chips, shapes, in_ci):
    """`in_ci` has the indices of the shapes that CI takes, for some chips."""
    cases = [
        pytest.param(
            chip,
            shape,
            marks=[] if index in in_ci.get(chip, ()) else pytest.mark.exhaustive,
            id="-".join(map(str, (chip, *shape))),
        )
        for chip in chips
        for index, shape in enumerate(shapes)
    ]
    return pytest.mark.parametrize(("chip", "shape"), cases)


@slow
@each(CHIPS, TUNED, dict.fromkeys(CHIPS, (0,)) | {"sm_89": [0, 1], "sm_90a": [0, 1, 2]})
@pytest.mark.cases(exhaustive="sm_86|sm_89|sm_103a|-28-4-", every_jax="sm_(80|90a|100a)-32-8")
def test_heads_of_64_and_128_fit_without_spills(chip, shape):
    """Before jax 0.12, sm_120a need only compile: its prefill spills at heads of 128."""
    complaints = ptxas_complaints(ptxas_log(chip, shape))
    assert complaints == [] or (chip == "sm_120a" and jax.__version_info__ < (0, 12))


@slow
@each(["sm_90a"], LATENTS + GEMMA_4, {"sm_90a": [0]})
def test_latents_and_heads_of_512_fit_without_spills(chip, shape):
    assert ptxas_complaints(ptxas_log(chip, shape)) == []


@slow
@each(["sm_90a"], [(32, 8, 128, 128, x, "int8") for x in (16, 64)], {})
def test_per_token_scales_fit_without_spills(chip, shape):
    assert ptxas_complaints(ptxas_log(chip, shape)) == []


@slow
@each(["sm_80", "sm_90a", "sm_100a"], OTHERS, {"sm_80": [0], "sm_90a": [3]})
@pytest.mark.cases(exhaustive="sm_90a")
def test_other_shapes_compile(chip, shape):
    complaints = ptxas_complaints(ptxas_log(chip, shape))
    assert complaints == [] or shape[2] > 128  # Wider heads may spill.


@slow
@pytest.mark.parametrize(
    ("tokens", "seqs", "context", "mode", "mebibytes"),
    [
        (16384, 4, 4096, "extend", 17),
        (2112, 64, 8192, "mixed", 34),
        (64, 64, 4096, "decode", 5),
        (1, 1, 131072, "decode", 5),
    ],
)
@pytest.mark.cases(exhaustive="^(2112|64)-")
def test_working_memory_is_only_the_partial_results(tokens, seqs, context, mode, mebibytes):
    """In the first two, a copy of Q or of the output would be 128 and 16 MiB more."""
    call = attention((32, 8, 128, 128, 64, "bfloat16"), tokens, seqs, context, mode)
    temporary = compile_for_gpu("sm_90a", *call).memory_analysis().temp_size_in_bytes
    assert temporary <= mebibytes << 20


def scratch_bytes(scratch):
    """Mosaic starts each buffer on a multiple of 1 KiB, and puts the barriers last."""
    if hasattr(scratch, "num_arrivals"):
        return 8 * np.prod(scratch.num_barriers)
    return round_up(np.prod(scratch.shape) * np.dtype(scratch.dtype).itemsize, 1024)


@pytest.mark.skipif(not compat.HAS_GPU_KERNELS, reason="the GPU kernels need jax 0.11.2")
@pytest.mark.parametrize("chip", CHIPS)
def test_every_accepted_size_fits_in_shared_memory(chip):
    """The backend counts stages by a formula of its own, and this adds up the real buffers."""
    from pallas_kernels.gpu.protocol.memory import scratch_types, shared_stages

    card, dims, accepted = GPUS[chip], (64, 80, 96, 128, 192, 256, 512), 0
    target = Target("gpu", card.name, f"{card.major}.{card.minor}", 132)
    q, cache, batch = attention((1, 1, 64, 64, 64, "bfloat16"), mode="extend")[1:]
    template = dataclasses.replace(describe_call(q, cache, batch), target=target)
    heads = [*itertools.product(dims, dims, [False]), *((64, x, True) for x in (128, 256, 512))]
    for (dim, v_dim, latent), dtype, out_dtype, block_q, block_kv in itertools.product(
        heads, ["bfloat16", "int8"], [None, np.dtype("float32")], [64, 128], [64, 128]
    ):
        form = PageFormat(64, 1, dim, v_dim, np.dtype(dtype), latent)
        sized = jpa.KVCache(dataclasses.replace(cache.storage, format=form))
        call = dataclasses.replace(template, cache=sized, out_dtype=out_dtype)
        backend = jpa.backends.MosaicGPU(block_q=block_q, block_kv=block_kv)
        if backend.unsupported(call) is None:
            config = backend._config(call, decode=False)
            buffers = jax.tree.leaves(scratch_types(config, dtype))
            assert sum(map(scratch_bytes, buffers)) < card.smem_kib << 10, (form, config)
            # With one stage, Hopper's two consumers would wait for each other.
            assert shared_stages(config) > 1 or config.consumers == 1 or config.shares_rows
            accepted += 1
    assert accepted > 100


@pytest.mark.skipif(not compat.HAS_GPU_KERNELS, reason="the GPU kernels need jax 0.11.2")
def test_8_bit_heads_of_512_are_refused():
    q, cache, batch = attention((1, 1, 512, 512, 64, "int8"))[1:]
    call = describe_call(jax.ShapeDtypeStruct(q.shape, "bfloat16"), cache, batch)
    on_hopper = call.replace(target=Target("gpu", "H100", "9.0", 132))
    assert "do not fit" in jpa.backends.MosaicGPU().unsupported(on_hopper)


def test_a_t4_gets_xla_in_large_tiles():
    with pytest.warns(UserWarning, match="Tesla T4 is 7.5"):
        call = attention((32, 8, 128, 128, 64, "float16"), tokens=2048, seqs=64)
        compiled = absent_chips.compile_for("sm_75", *call)
    assert kernels_in(compiled) == []
    hlo = compiled.as_text()
    assert "f32[8,2048,1024]" in hlo  # Prefill scores: 512 rows of 4 heads by 1024 keys.
    assert "f32[32,8,4,256]" in hlo  # Decode scores: 32 sequences at once.
    assert compiled.memory_analysis().temp_size_in_bytes < 256 << 20
