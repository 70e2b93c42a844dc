"""The whole-prompt rows of docs/tpu.md, which are derived from its figures for a tile."""

import jax
import jax.numpy as jnp
import pytest

import jax_paged_attn as jpa
from benchmarks import tpu_schedule
from benchmarks.tpu_schedule import our_tiles, peer_tiles, prompt_bundles, prompt_floor
from jax_paged_attn.backends.call import describe_call
from pallas_kernels.tiles import Sequences, Tile
from pallas_kernels.variant import Variant
from tests import ROOT

PAGE = (ROOT / "docs/tpu.md").read_text()
PREFILLS = [case for case in tpu_schedule.CASES if case.what == "prefill"]
each_prefill = pytest.mark.parametrize("case", PREFILLS, ids=lambda case: case.chip)


@pytest.mark.parametrize(
    ("tiles", "tokens", "chunk", "want"),
    [
        (our_tiles, 1, 512, (1, 1, 0, 0.5)),
        (our_tiles, 512, 512, (1, 4, 0, 3)),
        (our_tiles, 1024, 1024, (1, 8, 4, 6)),
        (our_tiles, 600, 512, (2, 5, 1, 3.5)),
        (peer_tiles, 512, 512, (1, 4, 0, 4)),
        (peer_tiles, 1024, 1024, (1, 8, 0, 16)),
        (peer_tiles, 1024, 512, (2, 8, 0, 12)),
    ],
)
def test_a_prompt_pays_for_each_call_query_block_and_tile(tiles, tokens, chunk, want):
    names = "per call, glue included", "per 128 queries", "per unmasked tile", "per masked tile"
    only = ({name: float(name == counted) for name in names} for counted in names)
    assert tuple(prompt_bundles(figures, tiles, tokens, chunk) for figures in only) == want


@each_prefill
def test_our_tiles_are_those_that_the_kernel_plans(case):
    cache, batch = tpu_schedule._paged(case.page_size, "extend")
    q = jax.ShapeDtypeStruct((batch.max_tokens, tpu_schedule.HEADS, tpu_schedule.DIM), "bfloat16")
    backend = jpa.backends.MosaicTPU(interpret=True, interpret_as=case.chip)
    config = backend._config(describe_call(q, cache, batch), decode=False)
    tokens, keys = 1400, config.block_kv
    assert (config.block_q, keys) == (128, 512)

    @jax.jit
    @jax.vmap
    def planned(window):
        prompt = Sequences(*jnp.array([0, tokens, tokens]))
        tile = Tile.of(0, prompt, window, config.block_q, Variant(scale=1.0))
        first, stop = tile.blocks(keys)
        first_part, stop_part = tile.subblocks((stop - 1) * keys, keys, config.block_kv_masked)
        return stop - 1 - first, stop_part - first_part, tile.needs_mask(0, (stop - 1) * keys)

    windows = range(0, tokens, config.block_q)
    unmasked, parts, needs_mask = jax.device_get(planned(jnp.array(windows)))
    assert not needs_mask.any()
    want = list(zip(unmasked, parts * config.block_kv_masked / keys, strict=True))
    assert [our_tiles(min(row + 128, tokens) - 1, tokens) for row in windows] == want


def test_the_floor_is_memory_for_a_short_prompt_and_the_mxu_for_a_long_one():
    peaks = tpu_schedule.PEAKS["v6e"]
    token_bytes, pair_flops = 2 * (32 + 32 + 8 + 8) * 128, 4 * 32 * 128
    assert prompt_floor("v6e", 512, 512) == 512 * token_bytes / peaks.hbm_bytes
    assert prompt_floor("v6e", 8192, 8192) == 8192 * 8193 / 2 * pair_flops / peaks.mxu_flops


@each_prefill
def test_the_docs_derived_rows_follow_from_their_counted_ones(case):
    first, *rest = PAGE[PAGE.index(f"| {case.label} |") :].splitlines()
    lines = [first, *rest[: next(i for i, x in enumerate(rest) if not x.startswith("|  |"))]]
    counted = [line.split("|") for line in lines if "derived" not in line]
    ours, peer = ({row[2].strip(): float(row[column]) for row in counted} for column in (3, 4))
    assert len(lines) == len(counted) + len(tpu_schedule.PROMPTS)
    assert list(tpu_schedule.rows(case, ours, peer)) == lines
    assert all(line.split("|")[4].isspace() for line in tpu_schedule.rows(case, ours, {}))
