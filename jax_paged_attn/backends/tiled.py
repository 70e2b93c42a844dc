"""What the tiled backends share: routing each sequence to a decode or a prefill kernel."""

import abc
import dataclasses
import functools
import operator
from collections.abc import Hashable, Iterable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jax_paged_attn.backends.call import OPTIONS, Call, max_kv_len
from jax_paged_attn.backends.gradients import (
    Gradients,
    Result,
    as_pool,
    check_backward_arguments,
    float_leaves,
    with_backward,
    with_float_leaves,
)
from jax_paged_attn.backends.interface import Backend, Capabilities
from jax_paged_attn.backends.shards import head_ids_out_of_mods
from jax_paged_attn.cache import KVCache
from jax_paged_attn.common import checks
from jax_paged_attn.common.limits import MAX_BLOCK
from jax_paged_attn.options import FIELDS
from jax_paged_attn.sharding.varying import as_on_one_device
from pallas_kernels import packed
from pallas_kernels.pages import ClampedPages, Pages, Pair, round_up
from pallas_kernels.softmax import Attended, merge
from pallas_kernels.tiles import Sequences
from pallas_kernels.variant import PerHead, PerRow, PerScore, Variant
from pallas_kernels.xla.backward import backward
from pallas_kernels.xla.block import XLAConfig

_INVARIANT_ROWS = 32  # In a tile of XLA's, under `batch_invariant`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TiledBackend(Backend):
    """A backend with a prefill and a decode kernel, as all of ours but `Reference` are.

    Attributes:
        block_q: The query rows in a prefill tile.
        block_kv: The keys in a block.
        batch_invariant: Whether a token's bits must not depend on its batch or its chunking. All
            rows then take the prefill kernel, in fixed blocks, which is slower.
    """

    supported_options: ClassVar[frozenset[str]] = OPTIONS
    capabilities: ClassVar[Capabilities] = Capabilities(
        zeroes_padding=True, no_collectives=True, refuses_up_front=True
    )
    differentiable: ClassVar[bool] = False  # Its loops run for as long as the data says.
    _rope_width: ClassVar[int] = 1  # Its kernels take a latent's rotated key in multiples of this.
    block_q: int | None = None
    block_kv: int | None = None
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        checks.flag("batch_invariant", self.batch_invariant)
        for name in "block_q", "block_kv":
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name), maximum=MAX_BLOCK)

    def extend(self, call: Call) -> Result:
        return self._serve(call, "extend")

    def decode(self, call: Call) -> Result:
        return self._serve(call, "decode")

    def mixed(self, call: Call) -> Result:
        return self._serve(call, "mixed")

    def backward(self, call: Call, result: Pair, cotangents: Pair) -> Gradients:
        """In tiles, and so in memory linear in length. It suits any forward pass that is right."""
        check_backward_arguments(call, result, cotangents)
        return as_on_one_device(self._tiled_backward, call, result, cotangents)

    why_xla_backward = Backend.why_xla_backward  # That `backward` is tiled XLA.

    def launch_key(self, call: Call) -> Hashable:
        checks.instance("call", call, Call)
        return tuple((decode, self._config(x, decode=decode)) for x, decode in self._launches(call))

    @abc.abstractmethod
    def _config(self, call: Call, *, decode: bool) -> Hashable:
        """The static settings of one of the two kernels."""

    @abc.abstractmethod
    def _route(self, call: Call, mode: str, seqs: Sequences, variant: Variant) -> Attended:
        """Every row of the batch, by the kernels that `_kernels` lists."""

    @abc.abstractmethod
    def _prefill(self, call: Call, pages: Pages, seqs: Sequences, variant: Variant) -> Attended:
        """Every row, by the prefill kernel."""

    def _backward_config(self, call: Call) -> XLAConfig:
        return xla_config(call, decode=False)

    def _pages(self, call: Call, only_seq: jax.Array | None = None) -> Pages:
        return pages_of(call, only_seq)

    def _can_decode(self, call: Call) -> bool:
        return not self.batch_invariant

    def _kernels(self, call: Call, mode: str) -> list[str]:
        """Which of the two kernels a batch in this mode needs."""
        if mode == "extend" or not self._can_decode(call):
            return ["prefill"]
        return ["decode"] if mode == "decode" or len(call.q) == 1 else ["prefill", "decode"]

    def _launches(self, call: Call) -> list[tuple[Call, bool]]:
        """Each kernel that the call needs, as the call that it sees and whether it is decode."""
        kernels = self._kernels(call, call.batch.mode)
        if self._shares_prefix(call):
            return [(_partial(call), kernel == "decode") for kernel in ["prefill", *kernels]]
        return [(call, kernel == "decode") for kernel in kernels]

    def _shares_prefix(self, call: Call) -> bool:
        return call.prefix_len is not None and not self.batch_invariant

    def _serve(self, call: Call, mode: str) -> Result:
        """Brings its own backward pass, so that a backend that calls this one has gradients."""
        checks.instance("call", call, Call)

        def forward(call: Call) -> Result:
            return self._attend(head_ids_out_of_mods(call), mode)

        if call.needs_backward:
            attend = functools.partial(with_backward, forward, self._tiled_backward)
            return as_on_one_device(attend, call)
        return as_on_one_device(forward, call)

    def _tiled_backward(self, call: Call, result: Pair, cotangents: Pair) -> Gradients:
        call = head_ids_out_of_mods(call)
        if (mod := call.score_mod) is not None:
            call = call.replace(score_mod=Partial(_apply_with_floats, float_leaves(mod), mod))
        operands = pages_of(call), sequences_of(call), variant_of(call)
        found = backward(call.q, result, cotangents, *operands, self._backward_config(call))
        return {
            "q": found.q,
            "k": as_pool(found.k, call.cache.storage.k),
            "v": as_pool(found.v, call.cache.storage.v),
            "bias": found.bias,
            "alibi_slopes": found.slopes,
            "sinks": found.sinks,
            "score_mod": jax.tree.leaves(found.tables),
        }

    def _attend(self, call: Call, mode: str) -> Result:
        call = _with_rope_padded(_under_one_scale(call), self._rope_width) if call.latent else call
        seqs = sequences_of(call)
        variant = dataclasses.replace(variant_of(call), always_masks=self.batch_invariant)
        if call.first_keys is not None:
            seqs, variant = packed.as_read(seqs, variant, call.first_keys, call.cache.page_size)
        if self._shares_prefix(call):
            out, lse = self._around_prefix(call, mode, seqs, variant)
        else:
            out, lse = self._route(call, mode, seqs, variant)
        if lse is not None and call.sinks is not None:  # Padding has no sink.
            lse = jnp.where(call.batch.token_mask[:, None], lse, -jnp.inf)
        return out, lse

    def _around_prefix(self, call: Call, mode: str, seqs: Sequences, variant: Variant) -> Attended:
        """All rows read the prefix as one sequence; then each sequence reads its other keys."""
        assert call.prefix_len is not None
        partial, batch = _partial(call), call.batch
        active = seqs.q_len > 0
        shortest = jnp.where(active, seqs.kv_len, max_kv_len(call)).min()
        length = jnp.clip(call.prefix_len, 0, shortest)

        # The others may have freed pages behind their window that this one still needs.
        earliest = jnp.where(active, seqs.kv_len - seqs.q_len, max_kv_len(call)).argmin()
        pages = self._pages(call, earliest)
        stop_row = seqs.first_row + seqs.q_len
        q_pos = jnp.arange(len(call.q), dtype=jnp.int32) + (seqs.kv_len - stop_row)[batch.seq_ids]
        lowest = jnp.where(batch.token_mask, q_pos, max_kv_len(call)).min()
        highest = jnp.where(batch.token_mask, q_pos, 0).max()
        whole = Sequences(jnp.int32(0), batch.cu_q_lens[-1], length, positions=(lowest, highest))
        any_row = dataclasses.replace(
            variant,
            per_head=variant.per_head._replace(sink=None),
            per_row=PerRow(batch.seq_ids, q_pos),
        )
        shared = self._prefill(partial, pages, jax.tree.map(jnp.ravel, whole), any_row)

        rest = seqs._replace(kv_start=jnp.full_like(seqs.kv_len, length))
        own = self._route(partial, mode, rest, dataclasses.replace(variant, skips_prefix=True))
        out, lse = merge(*jax.tree.map(lambda *x: jnp.stack(x), shared, own))
        return Attended(out.astype(call.result_dtype), lse)


class PrefillThenDecode(TiledBackend):
    """One whose prefill kernel takes the longer queries, and whose decode kernel adds the rest."""

    @abc.abstractmethod
    def _decode_kernel(
        self, call: Call, old: Attended, pages: Pages, seqs: Sequences, variant: Variant
    ) -> Attended:
        """Writes the one row of each of `seqs` into `old`, and keeps the other rows."""

    @abc.abstractmethod
    def _prefill_kernel(
        self, call: Call, pages: Pages, seqs: Sequences, variant: Variant
    ) -> Attended:
        """All the rows of each of `seqs`."""

    def _route(self, call: Call, mode: str, seqs: Sequences, variant: Variant) -> Attended:
        kernels, pages, shape = self._kernels(call, mode), self._pages(call), call.q.shape[:2]
        long = seqs.q_len > 1
        if "prefill" in kernels:
            chosen = seqs.where(long) if "decode" in kernels else seqs
            result = self._prefill(call, pages, chosen, variant)
        else:
            out = jnp.zeros((*shape, call.cache.v_head_dim), call.result_dtype)
            result = Attended(out, jnp.full(shape, -jnp.inf, jnp.float32))
        if "decode" in kernels:
            chosen = seqs.where(~long) if "prefill" in kernels else seqs
            result = self._decode_kernel(call, result, pages, chosen, variant)
        return result

    def _prefill(self, call: Call, pages: Pages, seqs: Sequences, variant: Variant) -> Attended:
        seqs = seqs.with_padding(call.batch.cu_q_lens[-1], len(call.q))
        return self._prefill_kernel(call, pages, seqs, variant)


def _apply_with_floats(floats: list[jax.Array], mod: Any, *args: Any) -> jax.Array:
    """The backward kernel differentiates a mod's first argument, so that must hold its floats."""
    return with_float_leaves(mod, floats)(*args)


def _under_one_scale(call: Call) -> Call:
    """A kernel has one scale for a key, but a latent and its rotated part each have their own.

    So the key takes the larger, and each part of the queries is scaled down by its own ratio.
    """
    cache = call.cache
    if cache.k_scale is None and cache.v_scale is None:
        return call
    ones = jnp.ones_like(cache.v_scale if cache.k_scale is None else cache.k_scale)  # type: ignore[arg-type]
    larger = jnp.maximum(*(ones if x is None else x for x in (cache.k_scale, cache.v_scale)))
    rope, latent = (1.0 if x is None else x for x in cache.storage.scales(call.layer))
    own = jnp.where(jnp.arange(call.q.shape[-1]) < cache.v_head_dim, latent, rope)
    q = (call.q * (own / jnp.maximum(latent, rope))).astype(call.q.dtype)
    cache = KVCache(dataclasses.replace(cache.storage, k_scale=larger))
    return call.replace(q=q, cache=cache)


def _with_rope_padded(call: Call, width: int) -> Call:
    """The pool already has zeros after each rotated key, so only the queries grow."""
    form = call.cache.storage.format
    padded = dataclasses.replace(form, head_dim=round_up(form.head_dim, width))
    q = jnp.pad(call.q, ((0, 0), (0, 0), (0, padded.q_dim - form.q_dim)))
    cache = KVCache(dataclasses.replace(call.cache.storage, format=padded))
    return call.replace(q=q, cache=cache)


def _partial(call: Call) -> Call:
    """The call for a result that is still to be merged: in float32, and with its LSE."""
    return call.replace(out_dtype=jnp.dtype(jnp.float32), return_lse=True)


def xla_config(
    call: Call,
    *,
    decode: bool,
    block_q: int | None = None,
    block_kv: int | None = None,
    batch_invariant: bool = False,
) -> XLAConfig:
    """The blocks of tiled XLA, whose defaults are described in `XLA`."""
    on_cpu, page_size = call.target.platform == "cpu", call.cache.page_size
    rows, keys, decode_keys, width = (128, 256, 128, 4) if on_cpu else (512, 1024, 256, 32)
    pages = max((block_kv or (decode_keys if decode else keys)) // page_size, 1)
    if batch_invariant:
        rows = block_q or _INVARIANT_ROWS
    else:
        rows, pages = min(block_q or rows, len(call.q)), min(pages, call.page_table.shape[1])
    return XLAConfig(rows, pages * page_size, call.precision, call.result_dtype, width, on_cpu)


def pages_of(call: Call, only_seq: jax.Array | None = None) -> Pages:
    """For tiled XLA, at a cost that does not follow the table's width."""
    if call.consecutive_pages:
        return flat_pages_of(call, only_seq)
    cache, table = call.cache, call.page_table
    return ClampedPages(
        cache.storage.k,
        cache.storage.v,
        table,
        table.shape[1],
        cache.storage.format,
        token_scales=cache.storage.token_scales,
        first_page=cache.storage.pool_pages(jnp.int32(0), call.layer),
        num_pages=cache.num_pages,
        only_seq=only_seq,
    )


def flat_pages_of(call: Call, only_seq: jax.Array | None = None) -> Pages:
    """For a Pallas kernel, which checks no id, so that the whole table is clamped first."""
    if call.first_keys is not None:
        rows = packed.rows_read_from(call.first_keys, call.batch.kv_lens, call.cache.page_size)
        return packed.PackedPages(*call.cache.storage.pools, rows, 1, call.cache.storage.format)
    cache, table = (
        call.cache,
        call.page_table if only_seq is None else call.page_table[only_seq][None],
    )
    ids = cache.storage.pool_pages(
        table[:, 0] if call.consecutive_pages else table, call.layer
    ).ravel()
    return Pages(
        cache.storage.k,
        cache.storage.v,
        ids,
        table.shape[1],
        cache.storage.format,
        call.consecutive_pages,
        cache.storage.token_scales,
    )


def sequences_of(call: Call) -> Sequences:
    batch = call.batch
    # Under jit a length can outrun its row of the table, and must not reach into the next.
    return Sequences(
        batch.cu_q_lens[:-1], batch.q_lens, jnp.minimum(batch.kv_lens, max_kv_len(call))
    )


def variant_of(call: Call) -> Variant:
    """An option goes to the field of `Variant` or `PerHead` that has its name, if there is one."""
    group = call.q.shape[1] // call.cache.num_kv_heads
    k_scale, v_scale = jax.tree.map(
        lambda x: jnp.repeat(x, group), call.cache.storage.scales(call.layer)
    )
    if (gain := call.cache.storage.format.weight_gain(call.q.dtype)) != 1:
        v_scale = jnp.full(call.q.shape[1], 1 / gain, jnp.float32)
    per_score = PerScore(call.bias, None if call.mask is None else call.mask[:, None])
    return Variant(
        scale=call.scale,
        window=call.local_window_size or (None, None),
        max_keys=min((x.shape[2] for x in jax.tree.leaves(per_score)), default=None),
        per_head=PerHead(
            score_factor=_product(call.q_scale, k_scale),
            slope=call.alibi_slopes,
            sink=call.sinks,
            out_factor=_product(v_scale, jax.tree.map(jnp.reciprocal, call.output_scale)),
            seed=call.dropout_seeds,
            head=call.head_ids,
            **_options_named(PerHead._fields, call),
        ),
        per_score=per_score,
        **_options_named((field.name for field in dataclasses.fields(Variant)), call),
    )


def _options_named(names: Iterable[str], call: Call) -> dict[str, Any]:
    """One that is None is left to the field's own default."""
    values = {name: getattr(call, name) for name in names if name in FIELDS}
    return {name: value for name, value in values.items() if value is not None}


def _product(*factors: Any) -> Any:
    given = jax.tree.leaves(factors)
    return functools.reduce(operator.mul, given) if given else None
