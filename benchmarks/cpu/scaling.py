"""How the engine's cost scales: each row of the table runs one job at two sizes.

Times are the process's CPU time, and the best of several turns.
"""

import argparse
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jax_paged_attn as jpa
from jax_paged_attn.models.tokenizer import load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Only its tokenizer is used.
STOPS = ("\n\nUser:", "</answer>", " the end", "###")
Job = Callable[[], float]  # Returns its time.


class Echo(nnx.Module):
    """Repeats the prompt's last token, at next to no cost. Its own tokens are 0 to 63."""

    def init_caches(self, *, num_pages: int, page_size: int) -> jax.Array:
        return jnp.zeros(1)

    def __call__(self, token_ids: jax.Array, caches: Any, batch: jpa.Batch) -> Any:
        return token_ids.astype(jnp.float32), caches

    def logits(self, hidden: jax.Array) -> jax.Array:
        return jax.nn.one_hot(hidden.astype(jnp.int32), 64)


@dataclasses.dataclass
class Renumbered:
    """A real tokenizer, renumbered so that ids 0 to 2 are a word, a special token and a byte.

    Those are ids that `Echo` can give. The byte is only part of a character.
    """

    tokenizer: Any
    WORD, SPECIAL, BROKEN = range(3)

    def __post_init__(self) -> None:
        self._ids = self.tokenizer.convert_tokens_to_ids(["Ġthe", "<|im_start|>", "¡"])

    def decode(self, tokens: list[int], **options: Any) -> str:
        return self.tokenizer.decode([self._ids[token] for token in tokens], **options)


def greedy(max_tokens: int, **options: Any) -> jpa.SamplingParams:
    return jpa.SamplingParams(temperature=0, max_tokens=max_tokens, **options)


def timed(work: Callable[[], Any], repeats: int = 1) -> float:
    started = time.process_time()
    for _ in range(repeats):
        work()
    return (time.process_time() - started) / repeats


def short_sequences(max_model_len: int) -> Job:
    """A decode step of a one-layer decoder on the `xla` backend."""
    sizes: Any = {"hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "num_kv_heads": 1}
    config = jpa.models.DecoderConfig(
        vocab_size=256, num_layers=1, head_dim=32, max_position_embeddings=2**20, **sizes
    )
    model = jpa.models.Decoder(config, dtype=jnp.float32, implementation="xla", rngs=nnx.Rngs(0))
    engine = jpa.Engine(
        model, num_pages=2**16, page_size=16, max_num_seqs=256, max_model_len=max_model_len
    )

    def job() -> float:
        ids = [engine.add_request([i], greedy(100)) for i in range(256)]
        timed(engine.step, 3)
        seconds = timed(engine.step, 20)
        for request_id in ids:
            engine.abort(request_id)
        return seconds

    return job


def samples(n: int) -> Job:
    engine = jpa.Engine(Echo(), num_pages=2048, max_num_seqs=256, max_model_len=64)
    return lambda: timed(lambda: engine.generate([[1] * 20], greedy(16, n=n)))


def streamed_token(tokenizer: Renumbered, token: int, at: int) -> Job:
    """Times a streamed token after the first `at`. Each turn averages the next 25."""
    engine = jpa.Engine(Echo(), num_pages=2048, max_model_len=2**15, tokenizer=tokenizer)
    stream = engine.stream([[tokenizer.WORD, token]], greedy(2**15, stop=STOPS))
    timed(functools.partial(next, stream), at)
    return lambda: timed(functools.partial(next, stream), 25)


def first_token(tokenizer: Renumbered, prompt_len: int) -> Job:
    """The last step of a prefill, and reading its text."""
    engine = jpa.Engine(
        Echo(),
        num_pages=8192,
        tokenizer=tokenizer,
        enable_prefix_caching=False,
        max_model_len=2**17,
    )
    prompt = [tokenizer.WORD] * prompt_len

    def job() -> float:
        engine.add_request(prompt, greedy(1))
        while engine.stats.computed_tokens % prompt_len + 512 < prompt_len:
            engine.step()
        return timed(lambda: engine.step()[0].text)

    return job


def lines(tokenizer: Renumbered) -> Iterator[tuple[str, Callable[[int], Job], int, int]]:
    streaming = functools.partial(streamed_token, tokenizer)
    yield "A step of 256 short sequences, by `max_model_len`", short_sequences, 2**13, 2**20
    yield "A request, by `n`", samples, 400, 4000
    for what, token, sizes in [
        ("words", tokenizer.WORD, (2000, 20_000)),
        ("special tokens", tokenizer.SPECIAL, (400, 4000)),
        ("U+FFFD", tokenizer.BROKEN, (400, 4000)),
    ]:
        label = f"A streamed token with four stop strings, by the {what} before it"
        yield label, functools.partial(streaming, token), *sizes
    label = "The step that gives the first text, by the prompt's length"
    yield label, functools.partial(first_token, tokenizer), 10_000, 100_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=7)
    turns = parser.parse_args().turns
    print("| Job | Sizes | Smaller | Larger | Ratio |\n|---|---|--:|--:|--:|")
    for label, make, small, large in lines(Renumbered(load_tokenizer(MODEL))):
        jobs = make(small), make(large)
        times = [[1e3 * job() for job in jobs] for _ in range(1 + turns)][1:]  # One to compile.
        low, high = map(min, zip(*times, strict=True))
        print(
            f"| {label} | {small:,} and {large:,} | {low:.3g} ms | {high:.3g} ms "
            f"| {high / low:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
