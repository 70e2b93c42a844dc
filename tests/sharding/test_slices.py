"""Llama-3-70B's layers, compiled for eight chips that are absent."""

import dataclasses
import math
import re

import jax
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from benchmarks.sizes import MODELS
from jax_paged_attn.diagnostics import chips
from jax_paged_attn.nn.parallel import placements
from tests.sharding.test_operations import collectives
from tests.sharding.worker import AUTO, EXPLICIT, make_mesh, on_eight_devices
from tests.support.absent_chips import kernels_in, require

pytestmark = pytest.mark.slow
LAYERS, TOKENS, SEQS = 2, 256, 32


def compile_step(chip, kind, num_pages):
    """`make_step`'s executable, and the bytes of all its weights."""
    require(chip)
    devices = chips.eight_devices(chip)
    mesh = make_mesh(kind, devices, model=8)
    config = dataclasses.replace(MODELS["Llama-3-70B"], num_layers=LAYERS)
    model = nnx.eval_shape(lambda: jpa.models.Decoder(config, rngs=nnx.Rngs(0), mesh=mesh))
    caches = nnx.eval_shape(lambda m: m.init_caches(num_pages=num_pages, page_size=128), model)
    batch = jpa.Batch.create(
        [], [], [], page_size=128, max_tokens=TOKENS, max_seqs=SEQS, max_pages=64
    )

    def place(x, spec=None):
        sharding = jax.NamedSharding(mesh, spec or jax.P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    state, placed = nnx.state(model), placements(model)
    for path, param in nnx.to_flat_state(state):
        param.set_value(place(param.get_value(), placed[path].spec if path in placed else None))
    caches = jax.tree.map(place, caches, [cache.specs for cache in caches])
    tokens, batch = jax.tree.map(place, (np.zeros(TOKENS, np.int32), batch))
    with jax.default_device(devices[0]):
        compiled = jpa.make_step(model).lower(state, tokens, caches, batch).compile()
    return compiled, sum(2 * x.size for x in jax.tree.leaves(state))


@pytest.mark.parametrize(("chip", "kind"), [("v5e", AUTO), ("v6e", EXPLICIT)])
def test_a_step_has_only_its_all_reduces_and_an_eighth_of_the_pool_on_each_chip(chip, kind):
    pages = 16384
    compiled, weights = compile_step(chip, kind, pages)
    memory, pool = compiled.memory_analysis(), LAYERS * 2 * pages * 128 * (8 * 128) * 2
    assert kernels_in(compiled) == sorted(["decode", "prefill", "write"] * LAYERS)
    # The embedding's, and in each layer those of the output and the down projection.
    assert collectives(compiled) == ["all-reduce"] * (1 + 2 * LAYERS)
    reduced = re.findall(r"= bf16\[([\d,]+)\]\S* all-reduce", compiled.as_text())
    assert [math.prod(map(int, shape.split(","))) for shape in reduced] == [TOKENS * 8192] * (
        1 + 2 * LAYERS
    )
    assert memory.alias_size_in_bytes == pool // 8
    assert memory.argument_size_in_bytes == pytest.approx((pool + weights) / 8, rel=1e-3)
    one_array = pool // 8 // (2 * LAYERS)
    assert memory.temp_size_in_bytes < one_array // 8


@on_eight_devices  # Its process is free to choose a GPU architecture.
def test_a_step_compiles_for_eight_hopper_gpus():
    compiled, _ = compile_step("sm_90a", AUTO, 1024)
    assert kernels_in(compiled) == sorted(["decode", "merge", "prefill", "write"] * LAYERS)
    assert collectives(compiled) == ["all-reduce"] * (1 + 2 * LAYERS)


@pytest.mark.exhaustive
@on_eight_devices
def test_the_backward_kernels_compile_for_eight_hopper_gpus():
    require("sm_90a")
    devices = chips.eight_devices("sm_90a")
    mesh, batch = make_mesh(AUTO, devices, model=8), jpa.Batch.unpaged([100, 156])
    by_head = jax.NamedSharding(mesh, jax.P(None, "model"))
    x = jax.ShapeDtypeStruct((256, 16, 64), "bfloat16", sharding=by_head)

    def gradients(q, k, v, d_out):
        options = {"mesh": mesh, "score_mod": lambda s, at: s * at.head}
        return jax.vjp(lambda *x: jpa.ragged_attention(*x, batch, **options), q, k, v)[1](d_out)

    with jax.default_device(devices[0]):
        compiled = jax.jit(gradients).lower(x, x, x, x).compile()
    assert "ragged_dkv" in compiled.as_text() and collectives(compiled) == []


def test_latent_attention_compiles_for_a_slice_with_no_collective():
    require("v6e")
    devices = chips.eight_devices("v6e")
    mesh = make_mesh(EXPLICIT, devices, model=8)
    sizes = {"num_pages": 1024, "page_size": 128, "latent_dim": 512, "rope_dim": 64}
    cache = jax.eval_shape(lambda: jpa.LatentCache.create(**sizes, mesh=mesh))
    batch = jpa.Batch.create([], [], [], page_size=128, max_tokens=32, max_seqs=8, max_pages=8)
    whole, by_head = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P(None, "model")))
    rest = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), (cache, batch)
    )
    q = (jax.ShapeDtypeStruct((32, 128, dim), "bfloat16", sharding=by_head) for dim in (512, 64))
    with jax.default_device(devices[0]):
        compiled = jax.jit(lambda *x: jpa.mla_attention(*x, scale=1)).lower(*q, *rest).compile()
    assert kernels_in(compiled) == ["decode", "prefill"] and collectives(compiled) == []
