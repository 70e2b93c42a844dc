"""A model or a state that its owner changes after handing it over."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from tests.serving.toy import PROMPTS, VOCAB, WIDTH, Toy, assert_greedy, finish, greedy, make_engine
from tests.serving.words import Counter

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
        step, after = engine._loop.runner._step, generate(engine)
        assert (engine._loop.runner._step is not step) == compiles
        assert after.token_ids != before.token_ids
        assert_greedy(model, PROMPT, after)
        before = after


class Signed(Counter):
    """With a static attribute, which only a new trace follows."""

    sign = 1.0

    def logits(self, hidden):
        return self.sign * super().logits(hidden)


@pytest.mark.parametrize("first", ["generate", "warmup", "another change"])
def test_a_change_is_followed_in_a_step_that_was_traced_but_not_compiled(first, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    def logprobs(engine):
        return engine.generate([[1]], greedy(1))[0].logprobs

    model = Signed()
    engine = small_engine(model)
    if first == "another change":
        logprobs(engine)
        model.sign = 2.0
        engine.step()  # It compares the traces, and has nothing to run.
    else:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(concurrent.futures.Future, "result", interrupt)
            engine.warmup() if first == "warmup" else logprobs(engine)
    model.sign = 0.0
    np.testing.assert_allclose(logprobs(engine), -np.log(50), rtol=1e-5)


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


class Adder(Counter):
    """The next token is the last plus `a`, `b` and `extra`, and ten more outside evaluation."""

    def __init__(self):
        self.a, self.b = nnx.Param(jnp.float32(1)), nnx.Param(np.zeros((), np.float32))
        self.extra, self.deterministic = 0, True

    def __call__(self, token_ids, caches, batch):
        step = self.a[...] + self.b[...] + self.extra + 10 * (not self.deterministic)
        return token_ids + step, caches


def increment(engine):
    return engine.generate([[0]], greedy(1))[0].token_ids[0]


def test_training_mode_stays_out_of_the_engine():
    model = Adder()
    model.train()
    engine, seen = small_engine(model), []
    for switch in model.train, model.eval, model.train:
        switch()
        seen.append(increment(engine))
    assert seen == [11, 1, 1]


def test_an_attribute_that_changes_at_every_step_stalls_nothing(compilations):
    model = Adder()
    engine = small_engine(model)
    engine.generate([[1, 1]], greedy(1))
    engine.add_request([0] * 20, greedy(1))
    compilations.clear()
    for model.epoch in range(2):
        assert engine.step() == []
    assert compilations == []
    model.extra = 4
    assert engine.step()[0].token_ids == [5]


def test_an_attribute_may_choose_between_weights_of_one_shape():
    class Chooser(Adder):
        def __call__(self, token_ids, caches, batch):
            return token_ids + getattr(self, self.active)[...], caches

    model = Chooser()
    model.active = "a"
    engine = small_engine(model)
    assert increment(engine) == 1
    model.active = "b"
    assert increment(engine) == 0


def test_a_variable_may_grow():
    model = Adder()
    model.history = nnx.Variable(())
    engine = small_engine(model)
    engine.update_weights({"a": jnp.float32(2)})
    model.history.set_value((jnp.ones(1),))
    assert increment(engine) == 2


def test_donated_weights_are_replaced_though_the_model_has_changed():
    model, weight = Adder(), jnp.float32(2)
    engine = small_engine(model)
    engine.update_weights({"a": weight})
    engine._loop.runner.weights.arrays[0].delete()
    model.extra = 4
    engine.update_weights({"a": jnp.float32(3)})
    assert increment(engine) == 7


def test_an_edited_numpy_array_is_taken_up_once_it_is_assigned():
    model = Adder()
    engine, array = small_engine(model), model.b.get_value()
    array += 3
    model.b.set_value(array.copy())
    assert increment(engine) == 4


def test_a_mix_of_two_sets_of_weights_is_reported():
    model = Adder()
    engine = small_engine(model)
    engine.update_weights({"a": jnp.float32(2), "b": jnp.float32(10)})
    nnx.update(model, {"a": jnp.float32(3), "b": jnp.float32(0)})
    with pytest.warns(UserWarning, match="but not its b"):
        assert increment(engine) == 13
