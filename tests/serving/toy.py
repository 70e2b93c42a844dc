"""A small model that is not from `jpa.models`, and helpers for driving an engine."""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_paged_attn as jpa
from tests.support import oracle

VOCAB, WIDTH = 40, 16
PROMPTS = [np.random.default_rng(n).integers(0, VOCAB, n).tolist() for n in (1, 30, 7, 16, 3, 21)]
SIZES = {"num_pages": 16, "page_size": 4, "max_num_seqs": 3, "max_num_batched_tokens": 8}


class Toy(nnx.Module):
    """Two layers, so that the second's K and V depend on all that came before.

    The reference backend is the default because it compiles quickest.
    """

    def __init__(self, seed=0, vocab=VOCAB, implementation="reference", **options):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(vocab, WIDTH, embedding_init=nnx.initializers.normal(1), rngs=rngs)
        self.layers = nnx.List(
            jpa.nn.PagedAttention(
                WIDTH, num_heads=2, implementation=implementation, rngs=rngs, **options
            )
            for _ in range(2)
        )
        self.head = nnx.Linear(WIDTH, vocab, precision="highest", rngs=rngs)

    def init_caches(self, *, num_pages, page_size):
        return [a.init_cache(num_pages=num_pages, page_size=page_size) for a in self.layers]

    def __call__(self, token_ids, caches, batch, *, embeds=None, embed_mask=None):
        x, written = self.embed(token_ids), []
        if embeds is not None:
            x = jnp.where(embed_mask[:, None], embeds, x)
        for layer, cache in zip(self.layers, caches or [None, None], strict=True):
            attended, cache = layer(x, cache, batch)
            x = 0.3 * x + 2 * attended
            written.append(cache)
        return x, written

    def logits(self, hidden):
        return self.head(jnp.sin(2 * hidden))  # Without the sine it soon repeats one token.


def make_engine(model=None, **options):
    return jpa.Engine(model or Toy(), **SIZES | options)


def greedy(max_tokens=6, **options):
    return jpa.SamplingParams(temperature=0, max_tokens=max_tokens, **options)


def finish(engine, **options):
    """Each request's last output."""
    outputs = {}
    while engine.num_unfinished:
        outputs |= {out.request_id: out for out in engine.step(**options)}
    return outputs


def interrupted(call, line):
    """Raises KeyboardInterrupt at that line of the serving code. Says whether it got so far."""
    folder, seen = str(Path(jpa.serving.__file__).parent), 0

    def trace(frame, event, _):
        nonlocal seen
        if not frame.f_code.co_filename.startswith(folder):
            return None
        seen += event == "line"
        if seen == line:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@functools.partial(jax.jit, static_argnums=0)
def _logprobs(graph, state, tokens, batch):
    model = nnx.merge(graph, state)
    hidden, _ = model(tokens, None, batch)
    return jax.nn.log_softmax(model.logits(hidden))


def logprobs_after(model, tokens):
    """The next token's distribution at each position, from the uncached training pass."""
    n = len(tokens)
    batch = jpa.Batch.unpaged([n], max_tokens=128)
    return np.asarray(_logprobs(*nnx.split(model), np.pad(tokens, (0, 128 - n)), batch))[:n]


def assert_greedy(model, prompt, output, length=6):
    want = logprobs_after(model, [*prompt, *output.token_ids])[len(prompt) - 1 : -1]
    assert len(output.token_ids) == length
    assert output.token_ids == want.argmax(axis=1).tolist()
    np.testing.assert_allclose(output.logprobs, want.max(axis=1), atol=5e-5 + oracle.SLACK.lse)
