"""`PagedRollout`: Tunix's `BaseRollout` on an `Engine`."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.generate import utils
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.rl import common
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from jax_paged_attn.common import checks
from jax_paged_attn.integrations.tunix.model import Policy
from jax_paged_attn.integrations.tunix.weights import conformed, served_copy
from jax_paged_attn.serving.engine import Engine
from jax_paged_attn.serving.request import RequestOutput, SamplingParams

# The settings of a `RolloutConfig` that are refused, and the value of each that asks for nothing.
_UNSUPPORTED = {
    "beam_size": None,
    "num_logprobs": 1,
    "return_logits": False,
    "return_routed_experts": False,
}


class PagedRollout(BaseRollout):
    """Serves the trainer's own model and adapters: `ClusterConfig(rollout_engine=PagedRollout)`.

    Its log-probabilities are the trainer's: after the temperature, and before `top_k` and `top_p`.
    Calls from several threads share batches.

    Args:
        rollout_actor: One of Tunix's models. Arrays that need no move or cast are shared.
        tokenizer: One that Tunix takes.
        rollout_config: Its `kv_cache_size` is the default `max_model_len`, and its `data_type` is
            that of the served weights.
        mesh: To serve on. The caches' heads are sharded over its axis "tp".
        **engine_options: For `Engine`. Give them with `functools.partial`.
    """

    def __init__(
        self,
        *,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        rollout_config: RolloutConfig,
        mesh: jax.sharding.Mesh | None = None,
        **engine_options: Any,
    ) -> None:
        checks.instance("rollout_actor", rollout_actor, nnx.Module)
        _check_supported(rollout_config)
        is_adapted = isinstance(tokenizer, TokenizerAdapter)
        self._tokenizer = tokenizer if is_adapted else TokenizerAdapter(tokenizer)
        self._config = rollout_config
        self._policy = Policy(served_copy(rollout_actor, mesh, rollout_config.data_type))
        options = {"max_model_len": rollout_config.kv_cache_size} | engine_options
        self.engine = Engine(self._policy.paged(options["max_model_len"]), **options)
        self._requests = itertools.count()
        # The policy changes only while no call is generating.
        self._gate, self._generating, self._temperature = threading.Condition(), 0, 1.0

    def generate(
        self,
        prompts: Sequence[str] | None,
        rollout_config: RolloutConfig,
        *,
        prompt_token_ids: Sequence[Any] | None = None,
    ) -> RolloutOutput:
        """A completion for each prompt, without its stop token. Equal prompts share their pages."""
        _check_supported(rollout_config)
        rows = utils.resolve_prompt_tokens(prompts, prompt_token_ids, self._tokenize)
        new, most = rollout_config.max_tokens_to_generate, self.engine.max_model_len
        if (longest := max(map(len, rows))) + new > most:
            raise ValueError(
                f"a prompt of {longest} tokens and max_tokens_to_generate={new} do not fit in "
                f"{most}; raise the training RolloutConfig's kv_cache_size"
            )
        padded, lengths, _ = utils.left_pad_prompt_tokens(
            rows, rollout_config.max_prompt_length, self.pad_id(), max_allowed_length=most - new
        )
        if prompt_token_ids is None:  # The trainer takes a text's pad tokens for padding.
            rows = [row[row != self.pad_id()] for row in rows]
        outputs = self._complete([tuple(row.tolist()) for row in rows], rollout_config)
        kept = [(out, slice(-1 if out.finish_reason == "stop" else None)) for out in outputs]
        tokens = [np.array(out.token_ids[part], np.int32) for out, part in kept]
        logprobs = [np.array(out.logprobs[part], np.float32) for out, part in kept]
        return RolloutOutput(
            text=[self._tokenizer.decode(row.tolist()) for row in tokens],
            logits=None,
            tokens=tokens,
            left_padded_prompt_tokens=padded,
            logprobs=logprobs if rollout_config.return_logprobs else None,
            prompt_lengths=lengths,
        )

    def get_per_token_logps(self, prompt_tokens: jax.Array, completion_tokens: jax.Array) -> Any:
        """From the served weights, by the trainer's own forward pass."""
        return common.compute_per_token_logps(
            *nnx.split(self.model()),
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            pad_id=self.pad_id(),
            eos_id=self.eos_id(),
            temperature=self._config.temperature,
        )

    def update_params(self, params: nnx.State, filter_types: Any = None) -> None:
        """Takes all or part of the actor's state, such as its adapters, without recompiling.

        It waits for the calls that are generating, so each completion comes from one policy.
        """
        updates = conformed(params, self.model())
        with self._gate:
            self._gate.wait_for(lambda: not self._generating)
            nnx.update(self.model(), updates)

    def release_for_training(self, free_weights: bool = True, src_state: Any = None) -> None:
        """Frees the pool, until the next `generate`. The weights stay."""
        self.engine.release_pool()

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> Any:
        return self._policy.model

    def _tokenize(self, text: str) -> list[int]:
        bos = self._tokenizer.bos_id()
        return self._tokenizer.dedup_bos_ids([bos] * bool(bos) + self._tokenizer.encode(text))

    def _complete(
        self, prompts: list[tuple[int, ...]], config: RolloutConfig
    ) -> list[RequestOutput]:
        counts = collections.Counter(prompts)
        params = [self._sampling_params(config, n) for n in counts.values()]
        with self._generating_at(config.temperature or 1.0):
            outputs = iter(self.engine.generate([*map(list, counts)], params))
        groups = {prompt: [next(outputs) for _ in range(n)] for prompt, n in counts.items()}
        return [groups[prompt].pop() for prompt in prompts]

    def _sampling_params(self, config: RolloutConfig, n: int) -> SamplingParams:
        is_greedy = config.top_p is None or config.temperature == 0
        entropy = np.random.SeedSequence(_seed_words(config.seed), spawn_key=[next(self._requests)])
        return SamplingParams(
            temperature=0 if is_greedy else 1,  # The policy has applied the config's.
            top_k=config.top_k if config.top_k and config.top_k > 0 else None,
            top_p=1 if config.top_p is None else config.top_p,
            max_tokens=config.max_tokens_to_generate,
            n=n,
            seed=int(entropy.generate_state(1, np.uint64)[0]),
            stop_token_ids=config.eos_tokens or [self.eos_id()],
        )

    @contextlib.contextmanager
    def _generating_at(self, temperature: float) -> Iterator[None]:
        temperature = checks.positive_number("temperature", temperature)
        with self._gate:
            self._gate.wait_for(lambda: temperature == self._temperature or not self._generating)
            if temperature != self._temperature:
                self._policy.temperature.set_value(jnp.float32(temperature))
            self._temperature, self._generating = temperature, self._generating + 1
        try:
            yield
        finally:
            with self._gate:
                self._generating -= 1
                self._gate.notify_all()


def _check_supported(config: RolloutConfig) -> None:
    checks.instance("rollout_config", config, RolloutConfig)
    for name, unset in _UNSUPPORTED.items():
        if (value := getattr(config, name)) != unset:
            raise NotImplementedError(f"PagedRollout does not support {name}={value!r}")


def _seed_words(seed: Any) -> Any:
    """Tunix's seed is None, an integer or a JAX key."""
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    return 0 if seed is None else np.asarray(seed).tolist()
