"""The loop of one replica: prefill in chunks, start rows in free slots, and decode.

The allocator's first sequences are the slots, where rows decode, and the others are a queue of
prompts. A row starts as a fork of its prompt. Prefilling ahead in the queue fills every prefill
step, though slots come free one at a time.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from jax_paged_attn.allocator import PageAllocator
from jax_paged_attn.batch import Batch, Mode
from jax_paged_attn.common.windows import layer_windows
from jax_paged_attn.serving.caches import (
    copy_everywhere,
    init_caches,
    init_pools,
    state_caches,
    whole_logits,
)
from jax_paged_attn.serving.model import abstract_forward
from jax_paged_attn.serving.rollout.encoder import Encoded, EncoderInputs
from jax_paged_attn.serving.rollout.plan import Plan
from jax_paged_attn.serving.rollout.processor import sample_processed
from jax_paged_attn.serving.sampling import SamplingTensors
from jax_paged_attn.sharding.varying import as_on_one_device, varying_axes, while_loop


class Rollout(NamedTuple):
    """New tokens only, with each prompt's `n` rows side by side. Past `lengths`, all is 0."""

    tokens: Int[Array, "rows max_tokens"]  # A final stop token included.
    lengths: Int[Array, " rows"]
    logprobs: Float[Array, "rows max_tokens"]  # From the model's own distribution.
    sampling_logprobs: Float[Array, "rows max_tokens"]  # In the one that was drawn from.


class Rows(NamedTuple):
    """What is fixed for each row of the result."""

    ids: Int[Array, " rows"]  # Its index among those of all replicas.
    seed: Int[Array, "rows 2"]
    room: Int[Array, " rows"]  # The most tokens that it may draw.


class _Carry(NamedTuple):
    pages: PageAllocator
    caches: Any
    started: Int[Array, ""]  # How many rows have been given a slot. They start in order.
    queue_hidden: Float[Array, "queue ..."]  # The hidden state of each prompt's last token.
    hidden: Float[Array, "slots ..."]  # What each slot's next token is drawn from.
    row: Int[Array, " slots"]
    running: Bool[Array, " slots"]
    result: Rollout
    encoded: Encoded | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop:
    """What stays the same while a rollout runs. Use it under `jit`."""

    plan: Plan
    graph: Any
    state: Any
    prompts: Int[Array, "prompts longest"]
    prompt_lens: Int[Array, " prompts"]
    encoder_inputs: EncoderInputs | None
    rows: Rows
    sampling: SamplingTensors  # Of one row, since all differ only in their seeds.
    stop_ids: tuple[int, ...]
    processor: Partial | None

    def run(self) -> Rollout:
        return self._while(self._rows_wait, self._refill_and_decode, self._empty()).result

    def _refill_and_decode(self, carry: _Carry) -> _Carry:
        """In loops rather than branches, since XLA may copy a pool that passes through a `cond`."""
        finished = jnp.pad(~carry.running, (0, self.plan.queue))
        carry = carry._replace(pages=carry.pages.release(finished))
        if self.encoder_inputs is not None:
            carry = self._while(self._queue_is_not_encoded, self._encode_next, carry)
        carry = self._while(self._next_prompt_is_incomplete, self._prefill, carry)
        return self._while(self._should_decode, self._draw_and_decode, self._start_rows(carry))

    def _rows_wait(self, carry: _Carry) -> jax.Array:
        return carry.started < self.plan.rows

    def _next_prompt_is_incomplete(self, carry: _Carry) -> jax.Array:
        _, _, left = self._queue(carry)
        return left[0] > 0

    def _should_decode(self, carry: _Carry) -> jax.Array:
        return carry.running.any() & ~(self._rows_wait(carry) & self._free_slots(carry).any())

    def _queue_is_not_encoded(self, carry: _Carry) -> jax.Array:
        assert carry.encoded is not None
        plan = self.plan
        return carry.encoded.done < jnp.minimum(carry.started // plan.n + plan.queue, plan.prompts)

    def _encode_next(self, carry: _Carry) -> _Carry:
        assert carry.encoded is not None and self.encoder_inputs is not None
        plan = self.plan
        in_slots = jnp.where(carry.running, carry.row // plan.n, plan.prompts)
        waits = jnp.arange(plan.prompts) >= carry.started // plan.n
        is_needed = waits.at[in_slots].set(True, mode="drop")
        encoded = carry.encoded.with_next(self._model(), self.encoder_inputs, plan, is_needed)
        return carry._replace(encoded=encoded)

    def _prefill(self, carry: _Carry) -> _Carry:
        """Runs the queue's next tokens, which may begin and end within prompts."""
        plan = self.plan
        prompts, places, left = self._queue(carry)
        budget = plan.prefill_tokens - (jnp.cumsum(left) - left)
        in_order = jnp.stack([prompts, jnp.clip(budget, 0, left).astype(jnp.int32)])
        prompts, q_lens = jnp.zeros_like(in_order).at[:, places].set(in_order)
        pages, batch = _extend_some(carry.pages, plan.slots, q_lens, plan.prefill_tokens, "mixed")
        token_ids = self.prompts[prompts[batch.seq_ids], batch.positions]
        hidden, caches = self._last_hidden(token_ids, carry, batch, prompts)
        queue_hidden = _where_rows(q_lens > 0, hidden, carry.queue_hidden)
        return carry._replace(pages=pages, caches=caches, queue_hidden=queue_hidden)

    def _start_rows(self, carry: _Carry) -> _Carry:
        """Gives the free slots to the next rows, as far as their prompts are complete."""
        plan, free = self.plan, self._free_slots(carry)
        prompts, places, left = self._queue(carry)
        incomplete = jnp.where(left > 0, prompts, prompts[-1] + 1).min()
        row = carry.started + jnp.cumsum(free, dtype=jnp.int32) - 1
        starts = free & (row < jnp.minimum(incomplete, plan.prompts) * plan.n)
        started = carry.started + starts.sum(dtype=jnp.int32)

        # A prompt whose last row starts is emptied in the same fork, by taking a free slot as its
        # parent. One of its rows then inherits its last page, so with n=1 there is nothing to copy.
        place = row // plan.n % plan.queue
        of_slots = jnp.where(starts, plan.slots + place, jnp.arange(plan.slots))
        of_queue = jnp.where(prompts < started // plan.n, free.argmax(), plan.slots + places)
        of_queue = jnp.zeros_like(of_queue).at[places].set(of_queue)
        pages, src, dst = carry.pages.fork(jnp.concatenate([of_slots, of_queue]))
        src, dst = jax.tree.map(lambda x: x[: plan.slots], (src, dst))
        caches = carry.caches
        if plan.n > 1 or state_caches(caches):
            caches = copy_everywhere(caches, src if plan.n > 1 else None, dst, of_slots)

        row = jnp.where(starts, row, carry.row)
        return carry._replace(
            pages=pages,
            caches=caches,
            started=started,
            hidden=_where_rows(starts, carry.queue_hidden[place], carry.hidden),
            row=row,
            running=carry.running | (starts & (self._in_slots(self.rows.room, row) > 0)),
        )

    def _draw_and_decode(self, carry: _Carry) -> _Carry:
        plan = self.plan
        rows, so_far = self._in_slots((self.rows, carry.result), carry.row)
        alike = jax.tree.map(lambda x: jnp.broadcast_to(x, (plan.slots, *x.shape)), self.sampling)
        sampling = alike._replace(seed=rows.seed)
        logits = whole_logits(self._model().logits(carry.hidden), carry.caches)
        context = so_far.tokens, so_far.lengths, rows.ids
        draws = as_on_one_device(sample_processed, self.processor, logits, sampling, *context)

        row = jnp.where(carry.running, carry.row, plan.rows)
        columns = {
            name: getattr(carry.result, name).at[row, so_far.lengths].set(drawn, mode="drop")
            for name, drawn in draws._asdict().items()
        }
        result = Rollout(lengths=carry.result.lengths.at[row].add(1, mode="drop"), **columns)
        # -1 is no token. On jax 0.11.2, an empty constant in a `shard_map` crashes the compiler.
        stops = jnp.isin(draws.tokens, np.array(self.stop_ids or [-1], np.int32))
        running = carry.running & (so_far.lengths + 1 < rows.room) & ~stops

        pages, batch = _extend_some(carry.pages, 0, running.astype(jnp.int32), plan.slots, "decode")
        token_ids = draws.tokens[batch.seq_ids]
        hidden, caches = self._last_hidden(token_ids, carry, batch, carry.row // plan.n)
        return carry._replace(
            pages=pages, caches=caches, hidden=hidden, running=running, result=result
        )

    def _last_hidden(
        self, token_ids: jax.Array, carry: _Carry, batch: Batch, prompts: jax.Array
    ) -> tuple[Any, Any]:
        """The hidden state of each sequence's last token, and the new caches."""
        model, caches, keywords = self._model(), carry.caches, {}
        if carry.encoded is not None and self.encoder_inputs is not None:
            keywords = carry.encoded.keywords(model, self.encoder_inputs, self.plan, batch, prompts)
        hidden, new = model(jnp.where(batch.token_mask, token_ids, 0), caches, batch, **keywords)
        # A model may return a tuple for a list, but a loop's carry must keep its structure.
        new = jax.tree.unflatten(jax.tree.structure(caches), jax.tree.leaves(new))
        return hidden[batch.last_tokens], new

    def _queue(self, carry: _Carry) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The next prompts in order, their places in the queue, and their tokens yet to prefill."""
        plan = self.plan
        prompts = carry.started // plan.n + jnp.arange(plan.queue, dtype=jnp.int32)
        places = prompts % plan.queue
        lengths = self.prompt_lens.at[prompts].get(mode="fill", fill_value=0)
        return prompts, places, lengths - carry.pages.kv_lens[plan.slots + places]

    def _free_slots(self, carry: _Carry) -> jax.Array:
        """None is used twice before all have been used, so without refills slot i has row i."""
        is_unused = jnp.arange(self.plan.slots) >= carry.started
        return jnp.where(carry.started < self.plan.slots, is_unused, ~carry.running)

    def _in_slots(self, per_row: Any, row: jax.Array) -> Any:
        """Without refills there is no gather, and rows stay sharded as the caller's prompts are."""
        return jax.tree.map(lambda x: x[row], per_row) if self.plan.refills else per_row

    def _model(self) -> Any:
        return nnx.merge(self.graph, self.state, copy=True)  # Its variables belong to one trace.

    def _while(self, condition: Any, body: Any, carry: _Carry) -> _Carry:
        inputs = self.state, self.prompts, self.prompt_lens, self.rows, self.processor
        return while_loop(
            condition, body, carry, may_vary=bool(varying_axes((inputs, self.encoder_inputs)))
        )

    def _empty(self) -> _Carry:
        plan = self.plan
        seqs, pools = plan.slots + plan.queue, plan.pages_by_window
        sizes = {"page_size": plan.page_size, "num_states": seqs}
        one, _ = abstract_forward(self.graph, self.state, plan.page_size)
        zeros = jnp.zeros((plan.rows, plan.max_new_tokens), jnp.float32)
        with layer_windows(plan.has_layer_windows):
            caches = init_pools(functools.partial(init_caches, self._model(), **sizes), pools)
        return _Carry(
            pages=PageAllocator.create(
                num_pages=pools if plan.windows != (None,) else plan.num_pages,
                page_size=plan.page_size,
                max_seqs=seqs,
                max_pages=plan.max_pages,
            ),
            caches=caches,
            started=jnp.int32(0),
            queue_hidden=jnp.zeros_like(one, shape=(plan.queue, *one.shape[1:])),
            hidden=jnp.zeros_like(one, shape=(plan.slots, *one.shape[1:])),
            row=jnp.zeros(plan.slots, jnp.int32),
            running=jnp.zeros(plan.slots, bool),
            result=Rollout(zeros.astype(jnp.int32), jnp.zeros(plan.rows, jnp.int32), zeros, zeros),
            encoded=self.encoder_inputs and Encoded.empty(self._model(), self.encoder_inputs, plan),
        )


def _extend_some(
    pages: PageAllocator, first: int, q_lens: jax.Array, max_tokens: int, mode: Mode
) -> tuple[PageAllocator, Batch]:
    """Extends the sequences from `first` on. The batch has only those, so the rest cost nothing."""
    stop = first + len(q_lens)
    padded = jnp.pad(q_lens, (first, pages.max_seqs - stop))
    pages, whole = pages.extend(padded, max_tokens=max_tokens, mode=mode)
    tables = {key: table[first:stop] for key, (table, _) in whole._tables.items()}
    batch = Batch.from_arrays(
        whole.cu_q_lens[first : stop + 1],
        pages.kv_lens[first:stop],
        tables or pages.page_table[first:stop],
        page_size=pages.page_size,
        max_tokens=max_tokens,
        mode=mode,
    )
    return pages, batch.with_state_rows(np.arange(first, stop, dtype=np.int32))


def _where_rows(chosen: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return jnp.where(chosen.reshape(-1, *[1] * (new.ndim - 1)), new, old)
