"""Pages freed behind a sliding window."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from tests.serving.toy import PROMPTS, VOCAB, Toy, assert_greedy, greedy, make_engine


def decoder(*windows):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_kv_heads": 1}
    config = jpa.models.DecoderConfig(
        vocab_size=VOCAB,
        num_layers=2,
        head_dim=8,
        max_position_embeddings=100,
        sliding_windows=windows,
        **sizes,
    )
    return jpa.models.Decoder(config, dtype=jnp.float32, implementation="xla", rngs=nnx.Rngs(0))


@pytest.mark.slow
def test_requests_outgrow_the_pool_where_every_layer_has_a_window():
    model = decoder(3, 6)
    engine = make_engine(model, num_pages=7, max_num_seqs=2, check_kv=True)
    outputs = engine.generate(PROMPTS[:3], greedy(60, n=2))  # The pool holds 28 tokens.
    for out in outputs:
        assert_greedy(model, PROMPTS[out.prompt_index], out, length=60)
    assert (engine.max_model_len, engine.num_free_pages) == (100, 7)


@pytest.mark.parametrize("promised", [None, pytest.param(6, marks=pytest.mark.slow)])
def test_a_prefix_hit_needs_only_the_pages_in_the_window(promised):
    model = Toy(sliding_window=6)
    if promised:  # Its caches then declare no window.
        model.init_caches = lambda **sizes: [
            layer.init_cache(**sizes, sliding_window=None) for layer in model.layers
        ]
    engine = make_engine(
        model, num_pages=5, max_num_seqs=1, sliding_window=promised, max_model_len=64
    )
    for out in engine.generate([PROMPTS[1]] * 2, greedy(2)):
        assert_greedy(model, PROMPTS[1], out, length=2)
    assert engine.stats.prefix_hit_tokens == 28


def test_one_layer_without_a_window_keeps_every_page():
    assert make_engine(decoder(6, None), num_pages=7).max_model_len == 28
    for windows, named in ((6, None), "layers without a window"), ((3, 9), "over 9 tokens"):
        with pytest.raises(ValueError, match=named):
            make_engine(decoder(*windows), sliding_window=6)


def test_the_step_accepts_freed_pages_only_behind_the_window():
    model = Toy(sliding_window=4)
    step, caches = (
        jpa.make_step(model, sliding_window=4),
        model.init_caches(num_pages=2, page_size=4),
    )

    def run(kv_len):
        batch = jpa.Batch.create([1], [kv_len], [[-1, 1]], page_size=4)
        return step(nnx.state(model), np.array([1]), caches, batch)[0]

    with pytest.raises(ValueError, match="needs entry 0"):
        run(7)
    assert np.isfinite(run(8)).all()
