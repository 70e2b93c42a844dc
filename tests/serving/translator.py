"""A small encoder-decoder model over tokens, and its uncached pass."""

import functools

import jax
import numpy as np
from flax import nnx

import jax_paged_attn as jpa
from tests.serving.toy import VOCAB, WIDTH, Toy
from tests.support import oracle

LONGEST = 20


class Translator(Toy):
    """Its second layer's own K and V depend on the source, through cross-attention."""

    encoder_spec = jpa.EncoderSpec(shape=(LONGEST,), vocab_size=VOCAB)

    def __init__(self, implementation="reference", **options):
        super().__init__(implementation=implementation, **options)
        options |= {"num_heads": 2, "is_causal": False, "implementation": implementation}
        self.encoder = jpa.nn.PagedAttention(WIDTH, **options, rngs=nnx.Rngs(1))
        self.cross = jpa.nn.PagedAttention(WIDTH, **options, rngs=nnx.Rngs(2))

    def init_encoder_caches(self, **options):
        return self.cross.init_cache(**options)

    def encode(self, inputs, caches, batch):
        x = batch.pack(self.embed(inputs))
        return self.cross.write(x + self.encoder(x, None, batch)[0], caches, batch)

    def __call__(self, token_ids, caches, batch, *, encoder_caches, encoder_batch):
        x, written = self.embed(token_ids), []
        x += 2 * self.cross.attend(x, encoder_caches, encoder_batch)
        for layer, cache in zip(self.layers, caches or [None, None], strict=True):
            attended, cache = layer(x, cache, batch)
            x = 0.3 * x + 2 * attended
            written.append(cache)
        return x, written


@functools.partial(jax.jit, static_argnums=0)
def _logprobs(graph, state, source, source_len, tokens, length):
    model = nnx.merge(graph, state)
    valid = np.arange(LONGEST)[None] < source_len
    kv = model.encode(source[None], None, jpa.Batch.from_padded(valid))
    batch = jpa.Batch.unpaged(length[None], max_tokens=64)
    # RoPE gives a query over the source its own position in the target.
    table = np.zeros((1, 1), np.int32)
    cross = jpa.Batch.from_arrays(
        batch.cu_q_lens, source_len[None], table, page_size=64, max_tokens=64, positions=np.r_[:64]
    )
    hidden, _ = model(tokens, None, batch, encoder_caches=kv, encoder_batch=cross)
    return jax.nn.log_softmax(model.logits(hidden))


def assert_follows(model, source, prompt, new_tokens, logprobs, *, greedy=True):
    """The log-probabilities are those of the uncached pass, over this source alone."""
    tokens, new = [*prompt, *new_tokens], np.arange(len(new_tokens))
    padded = np.pad(source, (0, LONGEST - len(source))), np.pad(tokens, (0, 64 - len(tokens)))
    every = _logprobs(*nnx.split(model), padded[0], len(source), padded[1], len(tokens))
    want = np.asarray(every)[len(prompt) - 1 + new]
    chosen = want[new, np.array(new_tokens, int)]
    np.testing.assert_allclose(logprobs, chosen, atol=1e-4 + oracle.SLACK.lse)
    assert not greedy or (want.max(axis=1, initial=-np.inf) - chosen < 1e-4).all()
