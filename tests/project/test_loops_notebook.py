"""The two loops of notebook 7, on a small model, against searches that use no cache."""

import jax
import jax.numpy as jnp
import nbformat
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from notebooks.execute import FOLDER
from tests.serving.toy import PROMPTS, Toy, greedy, logprobs_after

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def notebook():
    names = {"jax": jax, "jnp": jnp, "nnx": nnx, "jpa": jpa}
    for cell in nbformat.read(FOLDER / "7_your_own_loop.ipynb", as_version=4).cells:
        if cell.cell_type == "code" and "empty_pool(" in cell.source:
            exec(cell.source, names)
    return names


def test_continuous_batching_continues_each_prompt_as_if_alone(notebook):
    model, want, stop = Toy(), [list(prompt) for prompt in PROMPTS], 3
    for row, prompt in zip(want, PROMPTS, strict=True):
        while len(row) < 32 and stop not in row[len(prompt) :]:
            row.append(int(logprobs_after(model, row)[-1].argmax()))
    assert min(map(len, want)) < max(map(len, want)) == 32

    text = np.array([np.pad(prompt, (0, 32 - len(prompt))) for prompt in PROMPTS])
    lengths = np.array([len(prompt) for prompt in PROMPTS])
    run = notebook["continuous_batching"]
    text, lengths = jax.device_get(run(model, text, lengths, stop, jax.random.key(0), greedy()))
    assert [row[:length].tolist() for row, length in zip(text, lengths, strict=True)] == want


def test_beam_search_finds_the_same_beams(notebook):
    model, prompt, want = Toy(), PROMPTS[2], [(0.0, [])]
    for _ in range(12):
        longer = [
            (score + logprob, [*beam, token])
            for score, beam in want
            for token, logprob in enumerate(logprobs_after(model, prompt + beam)[-1].tolist())
        ]
        want = sorted(longer, reverse=True)[:3]

    beams, scores, _ = notebook["beam_search"](model, np.array(prompt), 12)
    assert beams.tolist() == [beam for _, beam in want]
    np.testing.assert_allclose(scores, [score for score, _ in want], atol=2e-4)
