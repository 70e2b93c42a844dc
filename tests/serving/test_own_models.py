"""What users' own models do: change in place, keep odd attributes, quantise, and lose writes."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jax_paged_attn as jpa
from tests.serving.toy import Toy

PROMPT, GREEDY = list(range(1, 21)), jpa.SamplingParams(temperature=0, max_tokens=3)


def engine_for(model, **options):
    sizes = {"num_pages": 16, "page_size": 4, "max_num_seqs": 1, "max_num_batched_tokens": 8}
    return jpa.Engine(model, **sizes | options)


def tokens(engine):
    return engine.generate([PROMPT], GREEDY)[0].token_ids


def test_reading_a_model_changes_nothing_and_training_it_stalls_nothing():
    model = Toy()
    engine = engine_for(model)
    before = tokens(engine)
    engine.update_weights(nnx.state(Toy(1)))
    after = tokens(engine)
    nnx.update(model, jax.tree.map(jnp.copy, nnx.state(model)))  # As nnx.jit leaves it.
    assert before != after == tokens(engine)

    engine.add_request(PROMPT[::-1], GREEDY)
    for _ in range(5):  # Three chunks and two more tokens.
        model.head.bias[...] += 1
        outputs = engine.step()
    assert outputs[0].finish_reason == "length" and engine.stats.cached_pages == 0


@pytest.mark.slow
def test_a_models_attributes_are_its_own():
    model = Toy()
    model.config = dataclasses.make_dataclass("Unhashable", ["name"])("x")
    model.sliding_window = 2  # Of layers that it might have.
    (output,) = engine_for(model).generate([PROMPT], GREEDY)
    rolled = jpa.rollout(model, jnp.array([PROMPT]), jnp.array([20]), jax.random.key(0), GREEDY)
    assert output.token_ids == rolled.tokens[0].tolist()
    assert jpa.RequestOutput(**vars(output)) == output


@pytest.mark.slow
def test_an_8_bit_pool_takes_its_scales_from_the_current_weights():
    class Quantized(Toy):
        def init_caches(self, **options):
            scales = dict.fromkeys(["k_scale", "v_scale"], self.step[...])
            return [layer.init_cache(**options, **scales) for layer in self.layers]

    model = Quantized()
    model.step = nnx.Variable(jnp.float32(100))  # Every K and V rounds to 0.
    engine = engine_for(model, cache_options={"dtype": "int8"}, check_kv=True)
    blind = tokens(engine)
    engine.update_weights({"step": jnp.float32(0.04)})
    seeing = tokens(engine)
    model.step[...] = jnp.float32(0.04)
    assert blind != seeing == tokens(engine_for(model, cache_options={"dtype": "int8"}))


@pytest.mark.slow
def test_a_long_cached_prefix_reaches_the_devices_table():
    engine = engine_for(Toy(), page_size=1, num_pages=64, max_num_seqs=2, check_kv=True)
    prompt = [*PROMPT, *PROMPT[::-1]]  # More pages than a step of 8 rows can list.
    (first,) = engine.generate([prompt], GREEDY)
    _, second = engine.generate([[3], prompt], GREEDY)
    assert first.token_ids == second.token_ids and engine.stats.prefix_hit_tokens == 39


@pytest.mark.every_jax
def test_check_kv_finds_a_lost_write():
    class Forgetful(Toy):
        def __call__(self, token_ids, caches, batch):
            return super().__call__(token_ids, caches, batch)[0], caches

    with pytest.raises(RuntimeError, match="lacks a K and V that this step wrote for position 0"):
        tokens(engine_for(Forgetful(), check_kv=True))
