"""A whole generation inside one `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from tests.serving.toy import PROMPTS, Toy, greedy, logprobs_after
from tests.serving.words import Counter
from tests.support import oracle

LENGTHS = np.array([len(prompt) for prompt in PROMPTS])
TOKENS = np.array([prompt + [10**6] * (32 - len(prompt)) for prompt in PROMPTS])


def test_greedy_rows_equal_the_engines_and_stop_on_their_own(engine, model):
    stop = engine.generate([PROMPTS[2]], greedy(9))[0].token_ids[2]
    want = engine.generate(PROMPTS, greedy(9, stop_token_ids=[stop]))
    got = jpa.rollout(model, TOKENS, LENGTHS, jax.random.key(0), greedy(9), eos_token_ids=[stop])
    assert got.lengths.tolist() == [len(out.token_ids) for out in want]
    assert len(set(got.lengths.tolist())) > 1
    for tokens, logprobs, out in zip(got.tokens, got.logprobs, want, strict=True):
        padding = [0] * (9 - len(out.token_ids))
        assert tokens.tolist() == out.token_ids + padding
        np.testing.assert_allclose(logprobs, out.logprobs + padding, atol=5e-5 + oracle.SLACK.lse)


@pytest.mark.slow
def test_under_jit_it_stays_on_the_device_and_matches_the_training_pass(compilations):
    model = Toy(implementation="xla")
    params = jpa.SamplingParams(temperature=1.5, top_k=7, max_tokens=10, n=2)
    graph, state = nnx.split(model)

    @jax.jit
    def generate(state, tokens, lengths, key):
        return jpa.rollout(nnx.merge(graph, state), tokens, lengths, key, params, page_size=4)

    lengths = np.where(np.arange(6) == 4, 0, LENGTHS)
    arguments = jax.device_put((state, TOKENS, lengths))
    keys, other = [jax.random.key(seed) for seed in (0, 1)], nnx.state(Toy(seed=1))
    assert "callback" not in generate.lower(*arguments, keys[0]).as_text()
    with jax.transfer_guard("disallow"):
        result = generate(*arguments, keys[0])
        compilations.clear()
        again = generate(*arguments, keys[1])
        generate(other, *arguments[1:], keys[0])
    assert compilations == []
    result = jax.device_get(result)
    assert result.lengths.tolist() == [10] * 8 + [0, 0, 10, 10]
    assert (result.tokens != again.tokens).any() and (result.tokens[0] != result.tokens[1]).any()

    for row in np.flatnonzero(result.lengths):
        prompt, new = PROMPTS[row // 2], result.tokens[row]
        want = logprobs_after(model, [*prompt, *new])[len(prompt) - 1 : -1]
        chosen = want[np.arange(10), new]
        np.testing.assert_allclose(
            result.logprobs[row], chosen, atol=2e-4 + oracle.SLACK.lse, rtol=0
        )
        total = np.log(np.exp(np.sort(want)[:, -7:] / 1.5).sum(axis=1))
        np.testing.assert_allclose(
            result.sampling_logprobs[row], chosen / 1.5 - total, atol=2e-4 + oracle.SLACK.lse
        )


@pytest.mark.parametrize(
    ("tokens", "lengths", "options", "named"),
    [
        ([[1, 2]], [0], {}, r"lengths\[0\] is 0"),
        ([[1, 2]], [3], {}, r"lengths\[0\] is 3"),
        ([[1, 2]], [1, 1], {}, "B lengths"),
        ([[1, 40]], [2], {}, r"tokens\[0\] holds 40"),
        ([[1, 2]], [2], {"stop": "x"}, "stop strings"),
        ([[1, 2]], [2], {"seed": 1}, "params.seed"),
    ],
)
def test_bad_input_is_refused(model, tokens, lengths, options, named):
    with pytest.raises(ValueError, match=named):
        jpa.rollout(model, tokens, lengths, jax.random.key(0), jpa.SamplingParams(**options))


def test_a_rollout_past_the_limit_is_refused(model):
    with pytest.raises(ValueError, match="a rollout holds at most"):
        jpa.rollout(model, [[1]], [1], jax.random.key(0), greedy(2**31))


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_overflow_is_reported(transform):
    class Overflowing(Counter):
        def logits(self, hidden):
            return super().logits(hidden).astype(np.float16) * 50_000

    def run(model, key):
        return jpa.rollout(model, jnp.array([[1]]), jnp.array([1]), key, greedy(1))

    with pytest.warns(RuntimeWarning, match="logits of rollout hold NaN"):
        transform(run)(Overflowing(), jax.random.key(0))
        jax.effects_barrier()
