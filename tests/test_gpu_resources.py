"""Registers, shared memory and working memory of the GPU kernels, on each architecture.

Mosaic binds a process to one architecture, so each test runs this file as a program.
"""

import json
import os
import subprocess
import sys

import jax
import pytest

import jax_paged_attn as jpa
from jax_paged_attn import _compat
from jax_paged_attn.diagnostics.chips import GPUS
from tests.absent_chips import compile_for, kernels_in, ptxas_complaints, require
from tests.latents import compile_latent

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
]
# The same for latents, with None for the KV heads, and then rope_dim and latent_dim.
LATENTS = [
    (128, None, 64, 512, 64, "bfloat16"),
    (16, None, 64, 512, 16, "float16"),
    (16, None, 64, 512, 64, "float8_e4m3fn"),
    (20, None, 32, 256, 64, "bfloat16"),
    (8, None, 64, 128, 64, "float8_e5m2"),
]
slow = pytest.mark.slow


def compile_attention(chip, shape, tokens=512, seqs=16, context=4096, mode="mixed", **options):
    heads, kv_heads, dim, v_dim, page_size, dtype = shape
    padding = {"max_tokens": tokens, "max_seqs": seqs, "max_pages": context // page_size}
    batch = jpa.Batch.create([], [], [], page_size=page_size, mode=mode, **padding)
    if kv_heads is None:
        return compile_latent(chip, batch, heads, v_dim, dim, dtype, **options)
    sizes = {"num_kv_heads": kv_heads, "head_dim": dim, "v_head_dim": v_dim, "dtype": dtype}
    cache = jax.eval_shape(
        lambda: jpa.KVCache.create(num_pages=40000, page_size=page_size, **sizes)
    )
    q = jax.ShapeDtypeStruct((tokens, heads, dim), dtype)
    return compile_for(
        chip, jax.jit(lambda *x: jpa.paged_attention(*x, **options)), q, cache, batch
    )


def report(chip, shapes):
    """ptxas prints its report, and this the dynamic shared memory, which ptxas never sees."""
    with _compat.gpu_launches() as launches:
        for shape in shapes:
            compiled = compile_attention(chip, shape, return_lse=shape[0] < 32)
            assert kernels_in(compiled) == ["decode", "prefill"]
    print(*(f"\nsmem {size}" for _, size in launches), flush=True)


def compile_in_a_process(chip, shapes):
    require(chip)
    command = [sys.executable, "-m", "tests.test_gpu_resources", chip, json.dumps(shapes)]
    env = os.environ | {"MOSAIC_GPU_DUMP_PTXAS": "1"}
    run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=500)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count(f"for '{chip}'") == 2 * len(shapes)
    smem = [int(line.split()[1]) for line in run.stdout.splitlines() if line.startswith("smem")]
    # Static shared memory, which Mosaic pads to 1 KiB, comes on top.
    assert len(smem) == 2 * len(shapes) and max(smem) <= (GPUS[chip].smem_kib - 1) << 10
    return run.stdout


@slow
@pytest.mark.parametrize("chip", ["sm_80", "sm_89", "sm_90a", "sm_100a"])
def test_heads_of_64_and_128_fit_without_spills(chip):
    assert ptxas_complaints(compile_in_a_process(chip, TUNED)) == []


@slow
def test_latents_fit_without_spills():
    assert ptxas_complaints(compile_in_a_process("sm_90a", LATENTS)) == []


@slow
@pytest.mark.parametrize("chip", ["sm_86", "sm_103a", "sm_120a"])
def test_related_architectures_compile(chip):
    compile_in_a_process(chip, TUNED[:1])


@slow
@pytest.mark.parametrize("chip", ["sm_80", "sm_90a"])
def test_other_shapes_compile(chip):
    compile_in_a_process(chip, OTHERS)


@slow
@pytest.mark.parametrize(
    ("tokens", "seqs", "context", "mode", "pieces"),
    [
        (16384, 4, 4096, "extend", 0),
        (2112, 64, 8192, "mixed", 64 + 66),
        (64, 64, 4096, "decode", 64 + 66),
        (1, 1, 131072, "decode", 66),
    ],
)
def test_working_memory(tokens, seqs, context, mode, pieces):
    compiled = compile_attention(
        "sm_90a", (32, 8, 128, 128, 64, "bfloat16"), tokens, seqs, context, mode
    )
    q_bytes = tokens * 32 * 128 * 2
    partials = pieces * 8 * (8 * 128 + 64) * 4  # For each KV head, a row tile and its LSE.
    temporary = compiled.memory_analysis().temp_size_in_bytes
    assert temporary <= (q_bytes // 100 if mode == "extend" else 3 * q_bytes + partials)


def test_a_t4_gets_xla_in_large_tiles():
    with pytest.warns(UserWarning, match="Tesla T4 is 7.5"):
        compiled = compile_attention(
            "sm_75", (32, 8, 128, 128, 64, "float16"), tokens=2048, seqs=64
        )
    assert kernels_in(compiled) == []
    hlo = compiled.as_text()
    assert "f32[8,2048,1024]" in hlo  # Prefill scores: 512 rows of 4 heads by 1024 keys.
    assert "f32[32,8,4,256]" in hlo  # Decode scores: 32 sequences at once.
    assert compiled.memory_analysis().temp_size_in_bytes < 256 << 20


if __name__ == "__main__":
    report(sys.argv[1], json.loads(sys.argv[2]))
