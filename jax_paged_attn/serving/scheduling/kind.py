"""What the KV manager asks of each kind of cache that a model has."""

import abc
from typing import NamedTuple

from jax_paged_attn.serving.scheduling.continuation import Allocation, Continuation
from jax_paged_attn.serving.scheduling.pool import PagePool


class CachedPrefix(NamedTuple):
    """Leading tokens that need not be computed, since every kind of cache has what they leave."""

    length: int
    sibling: Allocation | None = None  # Whose pages they are in, if not in the prefix cache.
    # How far the widest pool alone matched. Others will likely part from this prompt there too.
    matched: int = 0


class CacheKind(abc.ABC):
    """The host's books for the caches that share one pool: what each request slot holds of it.

    A request goes through `has_room` and `start`; then before each step through `trim`, `reach` and
    `grow`; and at last through `free`. A decode does so only at the end of a page.
    """

    pool: PagePool

    @abc.abstractmethod
    def hits(self, keys: list[bytes], counts: list[int]) -> list[int]:
        """Those of `counts`, which rise, for which it has a prefix of that many pages."""

    @abc.abstractmethod
    def can_share(self, continuation: Continuation, prefix: CachedPrefix) -> bool:
        """Whether it has a prefix that the sibling has computed."""

    @abc.abstractmethod
    def has_room(self, continuation: Continuation, prefix: CachedPrefix) -> bool:
        """Whether what is free would take it from `prefix` to the end of its tokens."""

    @abc.abstractmethod
    def start(
        self, continuation: Continuation, allocation: Allocation, prefix: CachedPrefix
    ) -> None:
        """Gives the allocation's request slot the prefix."""

    def trim(self, allocation: Allocation, position: int) -> None:  # noqa: B027
        """Frees what no query from `position` on will read."""

    @abc.abstractmethod
    def reach(self, allocation: Allocation, length: int) -> int:
        """How far the next step can take it, of the way to `length`."""

    @abc.abstractmethod
    def grow(self, continuation: Continuation, allocation: Allocation, length: int) -> None:
        """Makes ready for a step that ends at `length`, which it can `reach`."""

    def publish(self, allocation: Allocation, keys: list[bytes], stop: int) -> None:  # noqa: B027
        """Offers the prefix cache its pages from `allocation.num_cached_pages` up to `stop`."""

    @abc.abstractmethod
    def free(self, continuation: Continuation, allocation: Allocation) -> None:
        """Gives up all that the request slot holds."""
