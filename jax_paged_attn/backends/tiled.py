"""What the tiled backends share: the split of a batch between a decode and a prefill kernel."""

import abc
import dataclasses

import jax
import jax.numpy as jnp

from jax_paged_attn import _checks
from jax_paged_attn.backends.base import Backend, Call, Result
from pallas_kernels.pages import Pages
from pallas_kernels.softmax import Attended
from pallas_kernels.tiles import Sequences, Tiles, plan_decode
from pallas_kernels.variant import Variant


@dataclasses.dataclass(frozen=True, kw_only=True)
class TiledBackend(Backend):
    """`block_q` is the query rows in a prefill tile, and `block_kv` the keys in a block."""

    block_q: int | None = None
    block_kv: int | None = None

    def __post_init__(self) -> None:
        for name in "block_q", "block_kv":
            if getattr(self, name) is not None:
                _checks.integer(name, getattr(self, name))

    @abc.abstractmethod
    def _decode_kernel(
        self, call: Call, q: jax.Array, pages: Pages, tiles: Tiles, variant: Variant
    ) -> Attended: ...

    @abc.abstractmethod
    def _prefill_kernel(
        self, call: Call, pages: Pages, seqs: Sequences, variant: Variant
    ) -> Attended: ...

    def _variant(self, call: Call) -> Variant:
        return Variant(call.scale, call.is_causal)

    def extend(self, call: Call) -> Result:
        return self._prefill(call, _sequences(call))

    def decode(self, call: Call) -> Result:
        shape = call.q.shape[:2]
        out = jnp.zeros((*shape, call.cache.v_head_dim), call.q.dtype)
        empty = Attended(out, jnp.full(shape, -jnp.inf, jnp.float32))
        return self._decode_into(empty, call, _sequences(call))

    def mixed(self, call: Call) -> Result:
        if len(call.q) == 1:
            return self.decode(call)
        seqs = _sequences(call)
        long = seqs.q_len > 1
        return self._decode_into(self._prefill(call, seqs.where(long)), call, seqs.where(~long))

    def _prefill(self, call: Call, seqs: Sequences) -> Attended:
        seqs = seqs.with_padding(call.batch.cu_q_lens[-1], len(call.q))
        return self._prefill_kernel(call, _pages(call), seqs, self._variant(call))

    def _decode_into(self, result: Attended, call: Call, seqs: Sequences) -> Result:
        variant = self._variant(call)
        tiles = plan_decode(seqs, variant, tokens=len(call.q))
        rows = tiles.all().row_start
        decoded = self._decode_kernel(call, call.q[rows], _pages(call), tiles, variant)
        rows = jnp.where(tiles.real(), rows, len(call.q))
        out = result.out.at[rows].set(decoded.out.astype(call.q.dtype), mode="drop")
        if result.lse is None or decoded.lse is None:
            return out, None
        return out, result.lse.at[rows].set(decoded.lse, mode="drop")


def max_kv_len(call: Call) -> int:
    return call.page_table.shape[1] * call.cache.page_size


def _pages(call: Call) -> Pages:
    cache, table = call.cache, call.page_table
    ids = cache._read_ids(table, call.layer).ravel()
    return Pages(cache._k, cache._v, ids, table.shape[1], cache._format)


def _sequences(call: Call) -> Sequences:
    batch = call.batch
    # Under jit a length can outrun its row of the table, and must not reach into the next.
    return Sequences(
        batch.cu_q_lens[:-1], batch.q_lens, jnp.minimum(batch.kv_lens, max_kv_len(call))
    )
