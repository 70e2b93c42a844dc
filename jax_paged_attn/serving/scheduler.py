"""Which tokens run in each step, and in which pages. Plain Python, with no device code."""

import collections
from typing import NamedTuple

from jax_paged_attn.serving.request import Request


class Chunk(NamedTuple):
    """The next `size` uncached tokens of a request."""

    request: Request
    size: int


class Scheduler:
    """Continuous batching with chunked prefill, first come, first served.

    A request is admitted with every page that it can come to need, so none is ever preempted.
    """

    def __init__(self, *, num_pages: int, page_size: int, max_seqs: int, max_tokens: int) -> None:
        self.page_size, self.max_seqs, self.max_tokens = page_size, max_seqs, max_tokens
        self.free_pages = list(reversed(range(num_pages)))
        self.waiting: collections.OrderedDict[int, Request] = collections.OrderedDict()
        self.running: dict[int, Request] = {}

    def add(self, request: Request) -> None:
        self.waiting[request.id] = request

    def remove(self, request_id: int) -> Request | None:
        """Forgets a request and frees its pages."""
        request = self.running.pop(request_id, None) or self.waiting.pop(request_id, None)
        if request is not None:
            self.free_pages += request.pages
            request.pages = []
        return request

    def schedule(self) -> list[Chunk]:
        """Spends the token budget in order of admission.

        A request is admitted only when all before it have had their whole prompt scheduled, so
        decodes come first and a long prompt never stalls them.
        """
        chunks, budget = [], self.max_tokens
        queue = collections.deque(self.running.values())
        while budget and (request := queue.popleft() if queue else self._admit()):
            chunks.append(Chunk(request, min(request.uncached, budget)))
            budget -= chunks[-1].size
        return chunks

    def _admit(self) -> Request | None:
        if not self.waiting or len(self.running) == self.max_seqs:
            return None
        request = next(iter(self.waiting.values()))
        needed = -(-(request.max_len - 1) // self.page_size)  # The last token is never cached.
        if needed > len(self.free_pages):
            return None
        request.pages = [self.free_pages.pop() for _ in range(needed)]
        self.running[request.id] = self.waiting.pop(request.id)
        return request
