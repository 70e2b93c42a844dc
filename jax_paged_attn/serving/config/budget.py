"""Sharing memory among the kinds of cache that a model has."""

import bisect
import dataclasses
import math

from jax_paged_attn.common.units import in_units
from jax_paged_attn.serving.caches import Footprint
from jax_paged_attn.serving.config.limits import MAX_PAGES, Limits

SPARE_SEQS = 8  # Ended requests whose last window and state the prefix cache has room for.
_STATES_PER_SEQ = 3  # Its own, and snapshots from its prompt's end and from its latest page.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Budget:
    """Sizes every kind of cache to go with the widest window's pool."""

    limits: Limits  # Whatever its sizes of pools.
    footprint: Footprint
    # The other kinds get room for as many requests of this length as the widest pool holds,
    typical_len: int | None
    fewest_seqs: int  # and for at least this many.
    prefix_caching: bool
    num_states: int | None  # If the caller has chosen.
    most_states: float = math.inf
    num_encoder_pages: int | None = None  # Likewise.
    most_encoder_inputs: float = math.inf

    def sized(self, num_pages: int) -> Limits:
        """With `num_pages` in the widest pool."""
        limits, (widest, *narrower) = self.limits, self.limits.pools
        seqs: float = self.fewest_seqs
        if self.typical_len:
            seqs = max(seqs, num_pages / widest.pages_to_reach(self.typical_len))
        pools = [dataclasses.replace(widest, num_pages=num_pages)]
        for pool in narrower:
            held = math.ceil(seqs * pool.window_pages) + limits.pages_for(limits.max_tokens)
            pools.append(dataclasses.replace(pool, num_pages=min(held, num_pages)))
        inputs = int(max(min(math.ceil(seqs), limits.max_seqs, self.most_encoder_inputs), 1))
        return dataclasses.replace(
            limits,
            pools=tuple(pools),
            num_states=self._states(seqs),
            num_encoder_pages=self.num_encoder_pages or inputs * limits.encoder_width,
        )

    def nbytes(self, limits: Limits) -> dict[str, int]:
        """On each device, by a name for each kind."""
        sizes = {
            pool.name: pool.num_pages * self.footprint.page_bytes[pool.window]
            for pool in limits.pools
        }
        if limits.num_states:
            sizes["recurrent state"] = limits.num_states * (self.footprint.state_bytes or 0)
        if limits.encoder:
            sizes["cross-attention"] = limits.num_encoder_pages * self.footprint.encoder_page_bytes
        return sizes

    def total(self, num_pages: int) -> int:
        return sum(self.nbytes(self.sized(num_pages)).values())

    def pages_in(self, nbytes: float) -> int:
        """The largest widest pool for which all kinds together take no more."""
        return bisect.bisect_right(range(1, MAX_PAGES + 1), nbytes, key=self.total)

    def itemized(self, limits: Limits, copies: int) -> str:
        """For an error message: what each kind takes, if there are several."""
        sizes = self.nbytes(limits)
        each = ", ".join(f"{in_units(size * copies)} for {name}" for name, size in sizes.items())
        return f" ({each})" if len(sizes) > 1 else ""

    def _states(self, seqs: float) -> int:
        if self.footprint.state_bytes is None:
            return 0
        running = min(math.ceil(seqs), self.limits.max_seqs)
        # Without the prefix cache, a snapshot only hands a prompt's state to its siblings.
        wanted = _STATES_PER_SEQ * running + SPARE_SEQS if self.prefix_caching else running + 1
        return self.num_states or int(max(min(wanted, self.most_states), 1))
