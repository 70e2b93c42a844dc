"""A checkpoint's `generation_config.json`, as `SamplingParams`."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from jax_paged_attn.serving.request import SamplingParams

_RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
_ALWAYS = "repetition_penalty", "presence_penalty", "frequency_penalty", *_RENAMED
_IF_SAMPLING = "temperature", "top_k", "top_p", "min_p"
# What else would change transformers' tokens, and the value at which each does nothing.
_OTHERS = {"num_beams": 1, "typical_p": 1, "no_repeat_ngram_size": 0, "min_length": 0}
_OTHERS |= {"epsilon_cutoff": 0, "eta_cutoff": 0, "penalty_alpha": 0}
_LISTS = "bad_words_ids", "begin_suppress_tokens", "sequence_bias", "forced_eos_token_id"


def sampling_params_of(config: Mapping[str, Any]) -> SamplingParams:
    """As in transformers, it is greedy without `do_sample`. By default it has no `max_tokens`."""
    given = {name: value for name, value in config.items() if value is not None}
    if left_out := [name for name, off in _OTHERS.items() if given.get(name, off) != off] + [
        name for name in _LISTS if given.get(name)
    ]:
        warnings.warn(
            f"the checkpoint sets {', '.join(left_out)}, which SamplingParams has no field for",
            stacklevel=3,
        )
    is_random = given.get("do_sample") and given.get("temperature") != 0
    fields: dict[str, Any] = {"max_tokens": None} | ({} if is_random else {"temperature": 0})
    for name in given.keys() & {*_ALWAYS, *(_IF_SAMPLING if is_random else ())}:
        fields[_RENAMED.get(name, name)] = given[name]
    if fields.get("top_k") in (0, -1):  # How transformers and vLLM switch it off.
        del fields["top_k"]
    if suppressed := given.get("suppress_tokens"):
        fields["logit_bias"] = dict.fromkeys(suppressed, -math.inf)
    try:
        return SamplingParams(**fields)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the checkpoint's generation_config.json is wrong: {error}") from error
