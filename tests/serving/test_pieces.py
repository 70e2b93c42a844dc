"""On a CPU, each kind of layer compiles once, and so does the sampler."""

import io
import logging
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from jax_paged_attn.serving.execution import traced
from jax_paged_attn.serving.execution.piecewise import Piecewise
from tests.serving.toy import PROMPTS, VOCAB, Toy, assert_greedy, greedy, make_engine

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="elsewhere a step is whole")


def decoder(depth=5, **options):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "num_kv_heads": 1}
    config = jpa.models.DecoderConfig(
        vocab_size=VOCAB, num_layers=depth, head_dim=8, **sizes, **options
    )
    return jpa.models.Decoder(config, dtype="float32", implementation="reference", rngs=nnx.Rngs(0))


def serve(engine, model):
    for out in engine.generate(PROMPTS[1:4], greedy(n=2)):
        assert_greedy(model, PROMPTS[1 + out.prompt_index], out)
    steps = engine._loop.runner._compiled.values()
    assert steps and all(isinstance(step, Piecewise) for step in steps)
    return steps


def buffers(engine):
    return {x.unsafe_buffer_pointer() for x in engine._loop.runner._pool}


@pytest.mark.slow
@pytest.mark.every_jax
def test_each_kind_of_layer_compiles_once_and_the_pool_stays_in_place(compilations):
    model = decoder(6, sliding_windows=(6, 6, None) * 2)
    engine = make_engine(model, max_num_seqs=1)
    compilations.clear()
    engine.warmup(progress=False)
    # For each of two shapes: the start, two kinds of layer, the logits and the end. Then the one
    # sampler, the table's edits and the pages' copies.
    assert len(compilations) == 2 * 5 + 3
    before = buffers(engine)
    outputs = engine.generate(PROMPTS, greedy())
    assert len(compilations) == 13 and buffers(engine) == before
    assert_greedy(model, PROMPTS[1], outputs[1])
    for step in serve(engine, model):  # No kernel is transposed apart from its layer.
        between = [part for part in step.parts if part.equations[-1].primitive.name != "jit"]
        assert not any(x.aval.shape == (16, 48) for part in between for x in part.results)


@pytest.mark.exhaustive
def test_a_stacked_cache_passes_through_one_program():
    model = decoder()
    for step in serve(make_engine(model, cache_options={"stacked": True}), model):
        assert (len(step.parts), len({part.key for part in step.parts})) == (9, 5)


@pytest.mark.exhaustive
def test_recurrent_and_sharing_layers_are_pieces_too():
    kinds = jpa.models
    delta = kinds.GatedDeltaLayer(num_key_heads=1, num_value_heads=2, key_dim=4, value_dim=4)
    layers = kinds.AttentionLayer(), *[delta] * 3, *[kinds.SharedKVLayer(source=0)] * 3
    model = decoder(7, layer_kinds=layers, layer_embed_dim=4)
    for step in serve(make_engine(model, max_num_seqs=1), model):
        assert (len(step.parts), len({part.key for part in step.parts})) == (11, 7)


@pytest.mark.exhaustive
def test_a_layer_that_is_changed_gets_a_program_of_its_own():
    model = decoder(6)
    engine = make_engine(model, max_num_seqs=1)
    serve(engine, model)
    model.layers[2].activation = jax.nn.tanh
    serve(engine, model)
    model.layers[4].down.kernel[...] *= np.float32(-3)
    serve(engine, model)


@pytest.mark.slow
def test_one_sampler_serves_every_shape_and_greedy_requests_need_none(compilations):
    model = Toy(vocab=5003)
    engine = make_engine(model, max_num_seqs=2)
    (out,) = engine.generate([PROMPTS[2]], greedy())
    assert_greedy(model, PROMPTS[2], out)
    compilations.clear()
    engine.generate([PROMPTS[2]], jpa.SamplingParams(top_p=0.5))
    assert len(compilations) == 3  # The sampler, and for each of two shapes the taking of a row.


@pytest.mark.slow
@pytest.mark.every_jax
@pytest.mark.cases(exhaustive="drafts|mesh")
@pytest.mark.parametrize("case", ["plain", "drafts", "mesh"])
def test_the_sampler_draws_apart_as_it_does_in_a_step(case, compilations, monkeypatch):
    options = [{"top_k": 5}, {"temperature": 0}, {"top_p": 0.5, "n": 2}, {"min_p": 0.1}, {}, {}]
    params = [jpa.SamplingParams(max_tokens=5, seed=i, **x) for i, x in enumerate(options)]
    mesh = jax.make_mesh((1,), ("model",)) if case == "mesh" else None
    model = Toy(vocab=5009, mesh=mesh)
    sizes = {"max_num_seqs": 2, "num_speculative_tokens": 2 if case == "drafts" else None}
    prompts = [prompt[:4] * 3 for prompt in PROMPTS]
    engine = make_engine(model, **sizes)
    engine.warmup(progress=False)
    compilations.clear()
    apart = engine.generate(prompts, params)
    assert compilations == [] and (engine.stats.draft_tokens > 0) == (case == "drafts")

    monkeypatch.setattr(traced, "draws_row_by_row", lambda _: False)
    for got, want in zip(apart, make_engine(model, **sizes).generate(prompts, params), strict=True):
        assert got.token_ids == want.token_ids
        np.testing.assert_allclose(got.logprobs, want.logprobs, atol=1e-5)
        np.testing.assert_allclose(got.sampling_logprobs, want.sampling_logprobs, atol=1e-5)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_a_compilation_is_announced_and_then_erased(engine, stream, monkeypatch, caplog):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    engine._loop.runner._compiled.clear()
    with caplog.at_level(logging.INFO, "jax_paged_attn"):
        for _ in range(2):
            engine.generate([[1, 2]], greedy(1))
    assert caplog.messages == ["Compiling a prefill step of size 8"]
    text = f" [{caplog.messages[0]}]" * (stream is Terminal)
    assert sys.stderr.getvalue() == text + "\b \b" * len(text)
