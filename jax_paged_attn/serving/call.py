"""The requests of one call of `generate` or `stream`."""

from jax_paged_attn.serving.scheduling.generation import Generation, Inbox


class Call:
    """Any thread's step may advance them, so their news waits in an inbox until the call looks."""

    def __init__(self, requests: list[list[Generation]]) -> None:
        self.requests = requests
        self.generations = [generation for request in requests for generation in request]
        self.inbox: Inbox = {}
        self.unfinished = set(self.generations)  # As far as the call has seen.

    def take_news(self) -> list[Generation]:
        """Those that have grown or ended since the last time."""
        news = list(self.inbox)
        self.inbox.clear()
        self.unfinished.difference_update(g for g in news if g.finish_reason)
        return news
