"""A model for lm-evaluation-harness. It needs the `lm-eval` extra, and no torch.

Importing this registers it as "jax-paged-attn". Running it is the harness's own command.
"""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from jax_paged_attn.common import checks
from jax_paged_attn.models import hub
from jax_paged_attn.serving.engine import Engine
from jax_paged_attn.serving.llm import LLM
from jax_paged_attn.serving.request import SamplingParams

_MAX_GEN_TOKS = 256  # The harness's default.
_SAMPLING_FIELDS = frozenset(field.name for field in dataclasses.fields(SamplingParams)) - {"n"}

Scored = tuple[tuple[str, str] | None, list[int], list[int]]


@register_model("jax-paged-attn")
class PagedLM(TemplateLM):
    """It encodes and truncates texts as the harness's transformers backend does.

    Args:
        pretrained: A name or a folder for `LLM`; or an `LLM`; or an `Engine` with a tokenizer.
        max_length: The most tokens that the model reads at once. By default `max_model_len`.
        add_bos_token: Whether to add the tokenizer's special tokens, which it does by default.
        batch_size, max_batch_size, device: The harness passes these to any model. They have no
            effect: the engine makes its own batches, and JAX chooses the device.
        **llm_options: For `LLM`, such as `dtype` and `max_num_seqs`.
    """

    def __init__(
        self,
        pretrained: hub.ModelName | LLM | Engine,
        *,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        **llm_options: Any,
    ) -> None:
        super().__init__()
        if (batch_size, max_batch_size, device) != (None, None, None):
            logging.getLogger("lm_eval").info(
                "batch_size and device have no effect: set max_num_seqs and JAX_PLATFORMS"
            )
        if max_length is not None:
            checks.integer("max_length", max_length, 2)
        self._add_bos = add_bos_token is None or checks.flag("add_bos_token", add_bos_token)
        if not isinstance(pretrained, LLM | Engine):
            llm_options.setdefault("max_model_len", max_length)
            pretrained = LLM(pretrained, **llm_options)
        elif llm_options:
            raise TypeError(f"{min(llm_options)} is for loading a model, but pretrained is loaded")
        self.engine = pretrained.engine if isinstance(pretrained, LLM) else pretrained
        self.tokenizer: Any = self.engine._core.tokenizer
        if self.tokenizer is None:
            raise ValueError("the harness gives text, so pretrained needs Engine(tokenizer=...)")
        most = self.engine.max_model_len
        self.max_length = checks.integer("max_length", max_length or most, maximum=most)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """What a text with no context follows."""
        bos = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else bos

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            has_bos = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = self._add_bos and not has_bos
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def _loglikelihood_tokens(
        self, requests: Sequence[Scored], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        contexts = [self._cut(context, len(rest) - 1) for _, context, rest in requests]
        scores = self.engine.score(contexts, [x[2] for x in requests], progress=not disable_tqdm)
        answers = [(sum(score.logprobs), score.is_greedy) for score in scores]
        for (texts, *_), answer in zip(requests, answers, strict=True):
            if texts is not None:
                self.cache_hook.add_partial("loglikelihood", texts, answer)
        return answers

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        windows = [self._windows(request.args[0]) for request in requests]
        every = [window for own in windows for window in own]
        answers = iter(self._loglikelihood_tokens(every, disable_tqdm))
        totals = [sum((next(answers)[0] for _ in own), 0.0) for own in windows]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        asked = [normalize_gen_kwargs(request.args[1], _MAX_GEN_TOKS) for request in requests]
        params = list(map(_sampling_params, asked))
        prompts = [
            self._cut(
                self.tok_encode(request.args[0]) or [self.prefix_token_id], own.max_tokens or 0
            )
            for request, own in zip(requests, params, strict=True)
        ]
        outputs, texts = self.engine.generate(prompts, params, progress=not disable_tqdm), []
        for request, own, output in zip(requests, asked, outputs, strict=True):
            text = self.tokenizer.decode(output.token_ids, skip_special_tokens=True)
            texts.append(postprocess_generated_text(text, own["until"], None))
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts

    def _windows(self, text: str) -> list[Scored]:
        windows = utils.get_rolling_token_windows(
            self.tok_encode(text), self.prefix_token_id, self.max_length, context_len=1
        )
        return [(None, context, rest) for context, rest in map(utils.make_disjoint_window, windows)]

    def _cut(self, context: list[int], following: int) -> list[int]:
        """Its end, so that `following` more tokens fit."""
        if (room := self.max_length - following) < 1:
            raise ValueError(
                f"{following} tokens are to follow a context, which leaves it no room within "
                f"max_length {self.max_length}"
            )
        if len(context) > room:
            logging.getLogger("lm_eval").warning(
                "a context of %d tokens is cut to its last %d, by max_length", len(context), room
            )
        return context[-room:]


def _sampling_params(gen_kwargs: dict[str, Any]) -> SamplingParams:
    fields = dict(gen_kwargs)
    is_random = fields.pop("do_sample")
    fields["max_tokens"] = fields.pop("max_gen_toks")
    # The harness decodes the new tokens alone, which may drop a first space that the engine sees.
    fields["stop"] = [stop for stop in fields.pop("until") if stop[:1] not in ("", " ")]
    fields["temperature"] = float(fields.get("temperature", 0)) if is_random else 0
    if fields.get("top_k") in (0, -1):
        del fields["top_k"]
    if unknown := fields.keys() - _SAMPLING_FIELDS:
        raise ValueError(f"the task's generation_kwargs has {min(unknown)}, which is not supported")
    return SamplingParams(**fields)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
