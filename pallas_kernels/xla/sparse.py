"""Latent attention over chosen keys. Each row gathers its own, however long the context."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.pages import Pages
from pallas_kernels.softmax import LOWEST, Attended, Softmax
from pallas_kernels.tiles import Sequences, Tile, plan_tiles
from pallas_kernels.variant import At, Variant
from pallas_kernels.xla.block import XLAConfig


def attend_chosen(
    q: Float[Array, "T Hq D"],
    indices: Int[Array, "T top_k"],
    pages: Pages,
    seqs: Sequences,
    variant: Variant,
    config: XLAConfig,
) -> Attended:
    """Loops over `block_q` rows at a time, from any sequences. Padding rows get 0 and -inf."""
    (tokens, heads, _), width = q.shape, min(config.block_q, len(q))
    tiles = plan_tiles(seqs, variant, tokens=tokens, block_q=1)  # One for each real row.
    every = tiles.all()

    def attend(tile: Tile) -> Attended:
        return _attend_row(q[tile.base_row], indices[tile.base_row], tile, pages, variant, config)

    def iteration(i: jax.Array, result: Attended) -> Attended:
        nth = i * width + jnp.arange(width)
        some = jax.tree.map(lambda field: field[nth], every)
        rows = jnp.where(nth < tiles.count, some.base_row, tokens)
        return jax.tree.map(
            lambda x, new: x.at[rows].set(new.astype(x.dtype), mode="drop"),
            result,
            jax.vmap(attend)(some),
        )

    out = jnp.zeros((tokens, heads, pages.format.v_head_dim), config.out_dtype)
    empty = Attended(out, jnp.full((tokens, heads), -jnp.inf, jnp.float32))
    return lax.fori_loop(0, -(-tiles.count // width), iteration, empty)


def _attend_row(
    q: Float[Array, "Hq D"],
    chosen: Int[Array, " top_k"],
    tile: Tile,
    pages: Pages,
    variant: Variant,
    config: XLAConfig,
) -> Attended:
    form, dtype = pages.format, pages.format.matmul_dtype(q.dtype)
    chosen = jnp.sort(chosen)  # Repeats come together, and so do a page's keys.
    live = (chosen >= tile.key_start) & (chosen < tile.key_stop)
    live &= chosen != jnp.append(-1, chosen[:-1])
    positions = jnp.where(live, chosen, tile.key_start)
    page, offset = pages.locate(tile.seq, positions, 1)

    def gather(pool: jax.Array, dim: int) -> jax.Array:
        stored = pool.at[page, offset].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return form.values(stored[:, :dim]).astype(dtype)

    # A zero weight does not stop NaN: 0 * NaN = NaN.
    latents = jnp.where(live[:, None], gather(pages.v, form.v_head_dim), 0)
    q_latent, q_rope = jnp.split(q.astype(dtype), [form.v_head_dim], axis=-1)
    dots = config.einsum("hd,kd->hk", q_latent, latents)
    if form.head_dim:
        dots += config.einsum("hd,kd->hk", q_rope, gather(pages.k, form.head_dim))

    block_variant = variant.map_arrays(per_score=lambda x: x[tile.base_row][:, positions])
    head = jnp.arange(len(q), dtype=jnp.int32)[:, None]
    at = block_variant.locate(At(tile.seq, head, tile.base_position, positions), dots)
    logits = jnp.where(live, tile.mask(block_variant.logits(dots, at), at, block_variant), -jnp.inf)
    zeros = jnp.zeros(len(q), jnp.float32)
    state = Softmax(zeros + LOWEST, zeros, zeros[:, None]).update(
        logits, lambda _, p: config.einsum("hk,kd->hd", p.astype(dtype), latents)
    )
    return block_variant.finish(state.output(), state.lse())
