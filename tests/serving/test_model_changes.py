"""A model or a state that its owner changes after handing it over."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from tests.serving.toy import PROMPTS, VOCAB, WIDTH, Toy, assert_greedy, finish, greedy, make_engine

PROMPT = PROMPTS[2]


def small_engine(model):
    return make_engine(model, max_num_seqs=1)


def generate(engine):
    return engine.generate([PROMPT], greedy())[0]


def wrap_in_lora(model):
    base, ones = model.layers[0].out, nnx.initializers.ones
    model.layers[0].out = nnx.LoRA(
        WIDTH, 2, WIDTH, base_module=base, b_initializer=ones, rngs=nnx.Rngs(1)
    )


def replace_a_param(model):
    model.head.kernel = nnx.Param(-model.head.kernel[...])


def swap_layers(model):
    model.layers[0], model.layers[1] = model.layers[1], model.layers[0]


def test_the_engine_serves_the_model_as_it_is_now():
    model = Toy()
    engine = small_engine(model)
    before = generate(engine)
    for change, compiles in (replace_a_param, False), (swap_layers, False), (wrap_in_lora, True):
        change(model)
        runner, after = engine._loop.runner, generate(engine)
        assert (engine._loop.runner is not runner) == compiles
        assert after.token_ids != before.token_ids
        assert_greedy(model, PROMPT, after)
        before = after


def test_weights_from_update_weights_outlast_a_new_module():
    model, meant = Toy(), Toy(seed=1)
    engine = small_engine(model)
    engine.update_weights(nnx.state(meant))
    request = engine.add_request(PROMPT, greedy())
    wrap_in_lora(model)
    wrap_in_lora(meant)
    assert_greedy(meant, PROMPT, finish(engine)[request])


def test_a_change_that_requests_may_not_fit_is_refused_until_it_is_undone():
    model = Toy()
    engine, head = small_engine(model), model.head
    model.head = nnx.Linear(WIDTH, VOCAB + 1, rngs=nnx.Rngs(0))
    with pytest.raises((RuntimeError, ValueError), match="make a new Engine"):
        generate(engine)
    model.head = head
    assert engine.step() == []


def test_the_step_follows_a_replaced_module():
    model, batch = Toy(), jpa.Batch.create([2], [2], [[0]], page_size=4)
    step = jpa.make_step(model)
    wrap_in_lora(model)
    caches, token_ids = model.init_caches(num_pages=1, page_size=4), jnp.array([3, 4])
    want = model.logits(model(token_ids, caches, batch)[0])[-1:]
    np.testing.assert_allclose(step(nnx.state(model), token_ids, caches, batch)[0], want, atol=1e-4)


@pytest.fixture
def restored(engine, model):
    yield engine
    engine.update_weights(nnx.state(model))


def test_numpy_weights_may_be_edited_afterwards(restored):
    def aligned(x):  # Only then does a CPU device take the array's own memory.
        room = np.empty(x.nbytes + 64, np.uint8)
        copy = room[-room.ctypes.data % 64 :][: x.nbytes].view(x.dtype).reshape(x.shape)
        copy[...] = x
        return copy

    other = Toy(seed=1)
    state = jax.tree.map(aligned, nnx.state(other))
    restored.update_weights(state)
    for array in jax.tree.leaves(state):
        array[...] = 0
    assert_greedy(other, PROMPT, generate(restored))


def test_donated_weights_are_named_and_the_next_update_goes_on(restored):
    state = nnx.state(Toy(seed=1))
    restored.update_weights(state)
    request = restored.add_request(PROMPT, greedy())
    state = jax.jit(lambda state: state, donate_argnums=0)(jax.tree.map(lambda x: x, state))
    with pytest.raises(RuntimeError, match=r"weight \S+ has been deleted.*call update_weights"):
        restored.step()
    restored.update_weights(state)
    assert_greedy(Toy(seed=1), PROMPT, finish(restored)[request])


def test_a_float32_vector_takes_16_bit_values(restored):
    restored.update_weights({"head": {"bias": 100 * jax.nn.one_hot(7, VOCAB, dtype=jnp.bfloat16)}})
    assert generate(restored).token_ids == [7] * 6


def test_an_empty_state_is_reported(engine, model):
    with pytest.warns(UserWarning, match="no weight was updated"):
        engine.update_weights(nnx.state(model, nnx.LoRAParam))
