"""A small model with three kinds of layer: full attention, a window, and a recurrence."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_paged_attn as jpa
from tests.serving.toy import VOCAB, WIDTH, Toy

WINDOW = 6


class Recurrence(nnx.Module):
    """A state that turns and decays so slowly that every earlier token shows in it."""

    def init_cache(self, num_states):
        like = {"hidden": jnp.zeros(WIDTH), "count": jnp.zeros((), jnp.int32)}
        return jpa.StateCache.create(num_states=num_states, like=like)

    def __call__(self, x, cache, batch):
        start = self.init_cache(batch.max_seqs).read(batch) if cache is None else cache.read(batch)

        def advance(states, row):
            x, seq, is_real = row
            hidden = 0.99 * jnp.roll(states["hidden"][seq], 1) + 0.2 * jnp.tanh(x)
            new = {"hidden": hidden, "count": states["count"][seq] + 1}
            target = jnp.where(is_real, seq, batch.max_seqs)
            states = jax.tree.map(
                lambda all, one: all.at[target].set(one, mode="drop"), states, new
            )
            return states, hidden + 0.1 * jnp.cos(new["count"])

        end, y = jax.lax.scan(advance, start, (x, batch.seq_ids, batch.token_mask))
        return y, cache and cache.write(end, batch)


class Hybrid(Toy):
    """The attention layers differ in their heads too."""

    def __init__(self, vocab=VOCAB, implementation="reference", *, recurrent=True):
        super().__init__(vocab=vocab, implementation=implementation)
        heads = {"num_heads": 4, "num_kv_heads": 1, "head_dim": 16, "sliding_window": WINDOW}
        self.layers[0] = jpa.nn.PagedAttention(
            WIDTH, **heads, implementation=implementation, rngs=nnx.Rngs(1)
        )
        self.recurrence = Recurrence() if recurrent else None

    def init_caches(self, *, num_pages, page_size, num_states=1):
        pages = super().init_caches(num_pages=num_pages, page_size=page_size)
        return pages, self.recurrence and self.recurrence.init_cache(num_states)

    def __call__(self, token_ids, caches, batch):
        pages, state = caches or (None, None)
        x, pages = super().__call__(token_ids, pages, batch)
        if self.recurrence:
            y, state = self.recurrence(x, state, batch)
            x += y
        return x, (pages, state)


@jax.jit
def _filled(caches, free_pages, free_states):
    def fill(cache):
        is_state = isinstance(cache, jpa.StateCache)
        free = free_states if is_state else free_pages[str(cache.sliding_window)]

        def spoil(x):
            junk = jnp.nan if jnp.issubdtype(x.dtype, jnp.floating) else 12345
            return jnp.where(free.reshape(-1, *[1] * (x.ndim - 1)), junk, x).astype(x.dtype)

        return jax.tree.map(spoil, cache)

    kinds = jpa.KVCache | jpa.StateCache
    return jax.tree.map(fill, caches, is_leaf=lambda node: isinstance(node, kinds))


def poison(engine):
    """Fills with NaN each page and state that is neither held nor in the prefix cache."""
    runner, manager = engine._loop.runner, engine._loop.scheduler.kv_manager

    def unused(pool):
        mask = np.zeros(len(pool.ref_counts), bool)
        mask[pool._unused] = True
        return mask

    pages = {str(table.sizes.window): unused(table.pool) for table in manager.tables}
    caches = _filled(runner.caches, pages, manager.states and unused(manager.states.pool))
    runner._pool[:-1] = jax.tree.leaves(caches)
