"""However a rollout is cut into chunks and slots, each row gets the tokens that it would alone."""

import heapq

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.tree_util import Partial

import jax_paged_attn as jpa
from benchmarks.cpu import rollout as benchmark

VOCAB, STOP, KEY = 101, 0, jax.random.key(0)


class Checksum(nnx.Module):
    """Its likeliest token is a checksum of all before, as read back from the pages."""

    def init_caches(self, *, num_pages, page_size):
        sizes = {"num_pages": num_pages, "page_size": page_size}
        return jpa.KVCache.create(**sizes, num_kv_heads=1, head_dim=1, dtype=jnp.float32)

    def write(self, token_ids, cache, batch):
        x = token_ids.astype(jnp.float32)[:, None, None]
        cache = jpa.write_kv(cache, x, x, batch, implementation="reference")
        return cache, cache.to_pages()[0][:, 0, :, 0].astype(jnp.int32)

    def __call__(self, token_ids, caches, batch):
        caches, pool = self.write(token_ids, caches, batch)
        seen = pool[batch.page_table[batch.seq_ids]].reshape(len(token_ids), -1)
        place = jnp.arange(seen.shape[1])
        terms = jnp.where(place <= batch.positions[:, None], (seen + 1) * (place + 1), 0)
        return terms.sum(axis=1) % VOCAB, caches

    def logits(self, hidden):
        return -0.5 * ((jnp.arange(VOCAB) - hidden[:, None]) % VOCAB)


class OwnPages(Checksum):
    """The package cannot copy its pages."""

    def init_caches(self, *, num_pages, page_size):
        return jnp.zeros((num_pages, page_size), jnp.int32)

    def write(self, token_ids, pool, batch):
        slots = jnp.where(batch.slots < 0, pool.size, batch.slots)
        pool = pool.ravel().at[slots].set(token_ids, mode="drop").reshape(pool.shape)
        return pool, pool


def steer(ends, logits, tokens, length, row):
    """Makes a prompt's rows differ, and stops each at `ends[row]` tokens at the latest."""
    turned = jnp.roll(logits, row + tokens.sum())
    return turned.at[STOP].add(jnp.where(length + 1 == ends[row], 1000, 0))


def alone(prompt, row, end, max_tokens):
    """What `Checksum` draws greedily under `steer`, with the model's own log-probabilities."""
    new, logprobs = [], []
    while prompt and len(new) < max_tokens and STOP not in new:
        checksum = sum((token + 1) * (i + 1) for i, token in enumerate(prompt + new))
        new.append(STOP if len(new) + 1 == end else (checksum + row + sum(new)) % VOCAB)
        total = np.exp(-0.5 * np.arange(VOCAB)).sum()
        logprobs.append(-0.5 * ((new[-1] - checksum) % VOCAB) - np.log(total))
    return new, logprobs


def steered(model, params, **options):
    @jax.jit
    def run(tokens, lengths, ends):
        def processor(*row):
            return steer(ends, *row)  # It closes over a traced array.

        extra = {"eos_token_ids": [STOP], "logits_processor": processor}
        return jpa.rollout(model, tokens, lengths, KEY, params, **extra, **options)

    return run


@pytest.mark.parametrize(
    ("kind", "n", "page_size", "seqs", "step_tokens"),
    [
        pytest.param(Checksum, 3, 4, 4, 9, id="refills"),
        pytest.param(Checksum, 2, 4, None, 20, id="every row"),
        pytest.param(OwnPages, 2, 4, 3, None, id="own pages"),
        pytest.param(Checksum, 1, 1, 2, 30, id="more: pages of 1"),
        pytest.param(Checksum, 5, 3, 2, 2, id="more: n above the slots"),
        pytest.param(Checksum, 1, 16, 5, 1, id="more: a token a step"),
        pytest.param(Checksum, 2, 2, 3, 40, id="more: far ahead"),
    ],
)
@pytest.mark.cases(every_jax="refills", slow="every row|own pages", exhaustive="more")
def test_each_row_is_as_it_would_be_alone(kind, n, page_size, seqs, step_tokens):
    """Most lengths are extreme, since those need the most pages."""
    params, rng = jpa.SamplingParams(temperature=0, max_tokens=6, n=n), np.random.default_rng(0)
    sizes = {"page_size": page_size, "max_num_seqs": seqs, "max_num_batched_tokens": step_tokens}
    run = steered(kind(), params, **sizes)
    for _ in range(150):
        tokens = rng.integers(0, VOCAB, (9, 11))
        lengths = np.where(rng.random(9) < rng.random(), 11, rng.integers(0, 12, 9))
        ends = np.where(rng.random(9 * n) < rng.random(), 7, rng.integers(1, 7, 9 * n))
        got = jax.device_get(run(tokens, lengths, ends))
        for row, end in enumerate(ends):
            new, logprobs = alone(tokens[row // n, : lengths[row // n]].tolist(), row, end, 6)
            padding = [0] * (6 - len(new))
            assert (got.lengths[row], got.tokens[row].tolist()) == (len(new), new + padding)
            assert abs(got.logprobs[row] - (logprobs + padding)).max() < 1e-5


@pytest.mark.slow
def test_no_slot_idles_while_a_row_waits_and_prefill_steps_are_full():
    steps = {"mixed": [], "decode": []}

    class Watched(OwnPages):
        def __call__(self, token_ids, caches, batch):
            assert batch.max_tokens <= {"mixed": 8, "decode": 4}[batch.mode]
            jax.debug.callback(lambda x: steps[batch.mode].append(int(x)), batch.q_lens.sum())
            return super().__call__(token_ids, caches, batch)

    rng, params = np.random.default_rng(0), jpa.SamplingParams(temperature=0, max_tokens=20)
    lengths, ends = rng.integers(3, 12, 15), rng.integers(1, 20, 15)
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 8}
    run = steered(Watched(), params, **sizes)
    got = jax.device_get(run(rng.integers(0, VOCAB, (15, 11)), lengths, ends))
    jax.effects_barrier()

    free_at = [0] * 4
    for length in got.lengths.tolist():
        heapq.heapreplace(free_at, free_at[0] + length)
    assert len(steps["decode"]) == max(free_at)
    assert sum(steps["decode"]) == (got.lengths - 1).sum()
    assert (sum(steps["mixed"]), len(steps["mixed"])) == (lengths.sum(), -(-lengths.sum() // 8))


@pytest.mark.slow
@pytest.mark.optimized
def test_the_pool_follows_the_slots_and_is_not_copied():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "num_kv_heads": 1}
    config = jpa.models.DecoderConfig(vocab_size=8, num_layers=1, head_dim=128, **sizes)
    model = benchmark.Measured(config, dtype=jnp.float32, rngs=nnx.Rngs(0))
    pool, beyond = benchmark.memory(model, 64, 8192, 2, max_num_seqs=8, max_num_batched_tokens=128)
    assert 1 < pool / (8 * 8192 * 2 * 128 * 4) < 1.02
    assert 0 < beyond < pool / 8


PROMPTS, LENGTHS = np.arange(1, 22).reshape(3, 7), [7, 2, 4]
SAMPLED = jpa.SamplingParams(max_tokens=5, n=2, top_p=0.9, stop_token_ids=range(0, VOCAB, 7))
RELEASED = [
    [70, 0, 0, 0, 0],
    [71, 38, 88, 67, 9],
    [30, 21, 0, 0, 0],
    [31, 25, 31, 87, 9],
    [82, 90, 30, 45, 9],
    [81, 88, 13, 11, 5],
]


@pytest.mark.parametrize(
    "sizes", [{}, {"max_num_seqs": 2, "max_num_batched_tokens": 3}], ids=["default", "refills"]
)
@pytest.mark.cases(slow="default", exhaustive="refills")
def test_a_key_gives_the_tokens_that_it_gave_in_the_release(sizes):
    got = jpa.rollout(Checksum(), PROMPTS, LENGTHS, KEY, SAMPLED, page_size=4, **sizes)
    assert got.tokens.tolist() == RELEASED


def only(allowed, logits, tokens, length, row):
    return jnp.where(allowed[row], logits, -jnp.inf)


@pytest.mark.slow
def test_a_processor_sets_the_distribution_and_its_arrays_compile_nothing(compilations):
    def run(allowed):
        params = jpa.SamplingParams(max_tokens=1, temperature=2)
        processor = Partial(only, allowed)
        return jpa.rollout(OwnPages(), [[4], [9]], [1, 1], KEY, params, logits_processor=processor)

    allowed = np.tile(np.isin(np.arange(VOCAB), [20, 24]), (2, 1))
    got = jax.device_get(run(allowed))
    tokens = got.tokens[:, 0]
    assert set(tokens) <= {20, 24}
    want = -(tokens - 20) / 4 - np.log(1 + np.exp(-1))
    np.testing.assert_allclose(got.sampling_logprobs[:, 0], want, atol=1e-6)

    compilations.clear()
    with pytest.warns(RuntimeWarning, match="logits_processor leaves a token"):
        got = run(allowed & [[True], [False]])
    assert compilations == []
    assert np.isnan(got.logprobs).tolist() == [[False], [True]]


def test_a_model_may_return_its_list_of_caches_as_a_tuple():
    class Listed(OwnPages):
        def init_caches(self, **pool):
            return [super().init_caches(**pool)]

        def __call__(self, token_ids, caches, batch):
            hidden, pool = super().__call__(token_ids, caches[0], batch)
            return hidden, (pool,)

    assert jax.eval_shape(lambda: jpa.rollout(Listed(), [[4]], [1], KEY)).tokens.shape == (1, 16)


def test_no_gradient_flows_through_what_a_processor_closes_over():
    def total(bias):
        options = {"logits_processor": lambda logits, *_: logits + bias}
        return jpa.rollout(OwnPages(), [[4]], [1], KEY, **options).sampling_logprobs.sum()

    assert jax.eval_shape(jax.grad(total), jnp.zeros(VOCAB)).shape == (VOCAB,)


@pytest.mark.parametrize(
    ("options", "error", "named"),
    [
        ({"max_num_seqs": 0}, ValueError, "max_num_seqs must be at least 1"),
        ({"max_num_batched_tokens": 2**30}, ValueError, "max_num_batched_tokens must be at most"),
        ({"max_num_batched_tokens": 8.0}, TypeError, "max_num_batched_tokens must be a Python int"),
        ({"logits_processor": [only]}, TypeError, "logits_processor must be a function"),
        ({"logits_processor": lambda x: x}, TypeError, r"f\(logits, tokens, length, row\)"),
        (
            {"logits_processor": lambda x, *_: x[1:]},
            ValueError,
            r"shape \[vocab=101\], got \[100\]",
        ),
        ({"logits_processor": lambda x, *_: x > 0}, TypeError, "logits_processor must be bfloat16"),
        ({"logits_processor": lambda x, *_: None}, TypeError, "logits_processor must be an array"),
    ],
)
def test_bad_options_are_refused(options, error, named):
    with pytest.raises(error, match=named):
        jpa.rollout(OwnPages(), [[1]], [1], KEY, **options)
