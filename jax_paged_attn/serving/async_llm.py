"""`AsyncLLM`: an `LLM` for asyncio."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any

from jax_paged_attn.serving.core import Submission
from jax_paged_attn.serving.engine import Engine, Params
from jax_paged_attn.serving.llm import LLM, Conversation, Prompts, Texts, merged_params
from jax_paged_attn.serving.request import RequestOutput, Score
from jax_paged_attn.serving.worker import Job, Worker


class AsyncLLM:
    """`LLM`'s methods as coroutines, for any task, event loop or thread.

    Concurrent calls share batches. A call that is cancelled, or a stream that is closed, has its
    requests aborted before the next step. A thread runs the steps while there are calls, so there
    is nothing to start or to shut down.

    Args:
        llm: An `LLM`, or an `Engine` for prompts of token ids. It can still be called directly.
    """

    def __init__(self, llm: LLM | Engine) -> None:
        if not isinstance(llm, LLM | Engine):
            raise TypeError(f"llm must be an LLM or an Engine, got {llm!r:.80}")
        self.llm, self.engine = llm, llm.engine if isinstance(llm, LLM) else llm
        self._worker = Worker(self.engine)

    async def generate(
        self, prompts: Prompts, params: Params = None, **options: Any
    ) -> list[RequestOutput]:
        """As `LLM.generate`."""
        return await self._result(
            lambda: self._submission("generate", prompts, params, options), Submission.outputs
        )

    def stream(
        self, prompts: Prompts, params: Params = None, **options: Any
    ) -> AsyncGenerator[RequestOutput, None]:
        """As `LLM.stream`, for `async for`. It starts, or raises, when it is first read."""
        return self._stream(lambda: self._submission("stream", prompts, params, options))

    async def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[RequestOutput]:
        """As `LLM.chat`."""
        return await self._result(
            lambda: self._chat(messages, params, chat_template_kwargs, options), Submission.outputs
        )

    def stream_chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """`chat`, streamed."""
        return self._stream(lambda: self._chat(messages, params, chat_template_kwargs, options))

    async def score(self, contexts: Texts, continuations: Texts) -> list[Score]:
        """As `LLM.score`."""

        def prepare() -> Submission:
            given = contexts, continuations
            ids = self.llm._encode_pairs(*given) if isinstance(self.llm, LLM) else given
            return self.engine._new_scoring(*ids)

        return await self._result(prepare, Submission.scores)

    async def _result(
        self, prepare: Callable[[], Submission], finish: Callable[[Submission], Any]
    ) -> Any:
        with self._worker.running(Job(prepare, finish)) as job:
            return await job.receive()

    async def _stream(
        self, prepare: Callable[[], Submission]
    ) -> AsyncGenerator[RequestOutput, None]:
        with self._worker.running(Job(prepare, None)) as job:
            while (output := await job.receive()) is not None:
                yield output

    def _submission(
        self, method: str, prompts: Any, params: Params, options: dict[str, Any]
    ) -> Submission:
        params = merged_params(method, params, options)
        tokens = self.llm._encode(prompts) if isinstance(self.llm, LLM) else prompts
        return self.engine._new_submission(tokens, params)

    def _chat(
        self, messages: Any, params: Params, template_kwargs: Any, options: dict[str, Any]
    ) -> Submission:
        if not isinstance(self.llm, LLM):
            raise TypeError("chat needs an LLM, for its template, but this AsyncLLM has an Engine")
        prompts, ours = self.llm._render(messages, template_kwargs, options)
        return self._submission("chat", prompts, params, ours)
