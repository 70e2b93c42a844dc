"""`paged` serves what the model's own uncached pass computes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jax_paged_attn as jpa
from tests.transform import stock
from tests.transform.uncached import (
    HEADS,
    LONGEST,
    PAGE,
    ROWS,
    TOLERANCE,
    VOCAB,
    WIDTH,
    assert_generated,
    assert_serves,
    attended,
    attention,
    causal,
    embedded,
    paged_logits,
    tiny,
    tiny_params,
    uncached_logits,
    weights,
)

PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6, 5], [7, 8]]
GREEDY = jpa.SamplingParams(temperature=0, max_tokens=5)
ENGINE = {"num_pages": 8, "page_size": PAGE, "max_num_seqs": 2, "max_num_batched_tokens": 4}


def generated(engine):
    return [(out.token_ids, out.logprobs) for out in engine.generate(PROMPTS, GREEDY)]


@pytest.mark.parametrize("kind", stock.KINDS)
@pytest.mark.cases(every_jax="plain|linen", slow="nnx|linen|equinox")
def test_a_stock_model_equals_its_pass_with_its_own_librarys_attention(kind):
    make, own_attention = stock.KINDS[kind]
    got = paged_logits(jpa.paged(*make(attention)))
    want = uncached_logits(*make(own_attention))
    np.testing.assert_allclose(got, want, atol=TOLERANCE, rtol=TOLERANCE)


@pytest.mark.parametrize("kind", stock.KINDS)
@pytest.mark.cases(slow="equinox", exhaustive="plain|nnx|linen")
def test_an_engine_takes_the_users_own_tree_without_compiling(kind, compilations):
    make, own_attention = stock.KINDS[kind]
    engine = jpa.Engine(jpa.paged(*make(attention)), **ENGINE)
    assert_generated(generated(engine), PROMPTS, *make(own_attention))
    engine.update_weights(make(attention, seed=1)[1])
    engine.rebuild_pool()
    compilations.clear()
    outputs = generated(engine)
    assert not compilations
    assert_generated(outputs, PROMPTS, *make(own_attention, seed=1))


@pytest.mark.slow
def test_update_weights_takes_a_part_or_the_state_and_refuses_the_rest():
    params, new = tiny_params() | {"name": "tiny"}, tiny_params(1)
    model = jpa.paged(tiny, params)
    engine = jpa.Engine(model, **ENGINE)
    engine.update_weights({"qkv": new["qkv"], "name": "tiny"})
    assert_generated(generated(engine), PROMPTS, tiny, params | {"qkv": new["qkv"]})
    engine.update_weights(nnx.state(model))
    assert_generated(generated(engine), PROMPTS, tiny, params)
    for tree, message in [
        ({"kvq": new["qkv"]}, "params.kvq, which the model lacks"),
        ({"qkv": new["head"]}, r"params.qkv as float32\[16, 23\]"),
        ({"name": "huge"}, "'huge' as name, which is no array"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine.update_weights(tree)


@pytest.mark.exhaustive
def test_an_engine_follows_an_nnx_model_and_serves_it_without_dropout():
    forward, module = stock.with_nnx(attention)
    module.train()
    engine = jpa.Engine(jpa.paged(forward, module), **ENGINE)
    _, twin = stock.with_nnx(nnx.dot_product_attention)
    assert_generated(generated(engine), PROMPTS, forward, twin)
    for model in module, twin:
        model.head.kernel[...] *= -1
        model.head = nnx.LoRA(
            WIDTH,
            2,
            VOCAB,
            base_module=model.head,
            b_initializer=nnx.initializers.ones,
            rngs=nnx.Rngs(1),
        )
    assert_generated(generated(engine), PROMPTS, forward, twin)
    assert not module.dropout.deterministic


@pytest.mark.slow
def test_rollout_of_a_model_made_under_jit():
    @jax.jit
    def run(params, tokens):
        return jpa.rollout(jpa.paged(tiny, params), tokens, [9, 2], jax.random.key(0), GREEDY)

    result = run(tiny_params(), np.array([PROMPTS[0], PROMPTS[1] + [0] * 7]))
    outputs = list(zip(result.tokens.tolist(), result.logprobs, strict=True))
    assert_generated(outputs, PROMPTS, tiny, tiny_params())


def layered(layer, count=4):
    """A forward pass that scans `layer(kernel, x, positions, index)`, and its weights."""

    def forward(params, tokens, positions):
        def body(carry, scanned):
            x, load = carry
            x = layer(scanned[0], x, positions, scanned[1]) / 2
            return (x, load + x.mean()), x.sum(1)  # Both mix tokens, but neither is used.

        start = embedded(params, tokens, positions), 0.0
        (x, _), _ = lax.scan(body, start, (params["qkv"], jnp.arange(count)))
        return x @ params["head"]

    return forward, tiny_params() | weights(qkv=(count, WIDTH, 3 * WIDTH))


def by_mask(kernel, x, positions, index):
    behind = positions[:, None, :, None] - positions[:, None, None, :]
    mask = (behind >= 0) & jnp.where(index % 2 == 0, behind < 3, True)
    return attended(kernel, x, functools.partial(attention, mask=mask))


def by_table(kernel, x, positions, index):
    behind = positions[:, None, :, None] - positions[:, None, None, :]
    mask = behind < jnp.array([3, 6, 3, 2])[index]
    return attended(kernel, x, functools.partial(causal, mask=mask))


def by_cond(kernel, x, positions, index):
    local, full = (functools.partial(causal, sliding_window=w) for w in (3, None))
    return attended(kernel, x, functools.partial(lax.cond, index % 2 == 0, local, full))


def by_mod(kernel, x, positions, index):
    def recent(at):
        return at.q_pos - at.kv_pos < 2 + index

    return attended(kernel, x, functools.partial(causal, mask_mod=recent))


@pytest.mark.parametrize(
    ("layer", "window"), [(by_mask, None), (by_table, 6), (by_cond, None), (by_mod, None)]
)
@pytest.mark.cases(slow="by_table|by_cond", exhaustive="by_mod")
def test_scanned_layers_with_different_windows(layer, window):
    model = assert_serves(*layered(layer))
    (cache,) = model.init_caches(num_pages=1, page_size=PAGE)
    assert (cache.num_layers, model.sliding_window) == (4, window)


@pytest.mark.slow
def test_nested_scans_in_reverse_with_a_counter():
    def forward(params, tokens, positions):
        behind = positions[:, None, :, None] - positions[:, None, None, :]

        def group(x, kernels):
            def layer(i, x):
                return attended(kernels[i], x, functools.partial(causal, mask=behind <= 2 * i)) / 2

            return lax.fori_loop(0, 3, layer, x), None

        x, _ = lax.scan(group, embedded(params, tokens, positions), params["qkv"], reverse=True)
        return x @ params["head"]

    model = assert_serves(forward, tiny_params() | weights(qkv=(2, 3, WIDTH, 3 * WIDTH)))
    assert model.sliding_window == 5


@pytest.mark.optimized
@pytest.mark.parametrize("layer", [by_mask, by_cond])
@pytest.mark.cases(slow="by_mask", exhaustive="by_cond")
def test_a_scanned_model_compiles_one_layer_and_copies_no_cache(layer):
    def lowered(count):
        model = jpa.paged(*layered(layer, count))
        caches = jax.eval_shape(lambda: model.init_caches(num_pages=512, page_size=PAGE))
        batch = jpa.Batch.create([ROWS], [ROWS], [[0, 1, 2]], page_size=PAGE)
        tokens = np.zeros(ROWS, np.int32)
        return jpa.make_step(model).lower(nnx.state(model), tokens, caches, batch), caches[0].nbytes

    (few, _), (many, pool) = lowered(2), lowered(8)
    assert few.as_text().count("dot_general") == many.as_text().count("dot_general") > 0
    memory = many.compile().memory_analysis()
    assert memory.alias_size_in_bytes == pool
    assert memory.temp_size_in_bytes < pool / 8 / 2  # Less than one layer's K.


@pytest.mark.slow
@pytest.mark.every_jax
def test_calls_under_jit_and_custom_derivatives():
    def layer(kernel, x):
        return attended(kernel, x) / 2

    jitted, with_jvp, with_vjp = jax.jit(layer), jax.custom_jvp(layer), jax.custom_vjp(layer)
    with_jvp.defjvp(lambda x, dx: (layer(*x), dx[1]))
    with_vjp.defvjp(lambda *x: (layer(*x), None), lambda _, dy: (None, dy))

    def forward(params, tokens, positions):
        x = embedded(params, tokens, positions)
        for wrapped in jitted, jitted, with_jvp, with_vjp:
            x = wrapped(params["qkv"], x)
        return x @ params["head"]

    assert len(assert_serves(forward, tiny_params()).init_caches(num_pages=1, page_size=1)) == 4


def with_options(tokens, positions, q, k, v):
    gain = jnp.tanh(jnp.arange(1.0, HEADS + 1))  # Traced, as a learnt one would be.
    out, lse = causal(
        q,
        k,
        v[..., :4],
        scale=0.7,
        logits_soft_cap=3.0,
        alibi_slopes=jpa.alibi_slopes(HEADS),
        sinks=gain,
        score_mod=lambda scores, at: scores * gain[at.head],
        mask_mod=lambda at: at.kv_pos % 3 != 1,
        return_residual=True,
    )
    return jnp.tile(out, 2) * jax.nn.sigmoid(lse)[..., None]


@pytest.mark.slow
def test_every_option_reaches_the_cache():
    assert_serves(functools.partial(tiny, attend=with_options), tiny_params())


@pytest.mark.exhaustive
def test_a_mod_does_not_see_where_a_sequence_is_in_the_batch():
    def attend(options, tokens, positions, *qkv):
        return causal(*qkv, **options)

    by_seq = {"score_mod": lambda scores, at: scores * (1 + at.seq)}
    model = jpa.paged(
        functools.partial(tiny, attend=functools.partial(attend, by_seq)), tiny_params()
    )
    np.testing.assert_allclose(
        paged_logits(model), uncached_logits(tiny, tiny_params()), atol=TOLERANCE
    )


def within_each_token(x, tokens, positions):
    """Much that looks like mixing, and is not."""
    rows = x.reshape(-1, WIDTH)
    gates, experts = lax.top_k(rows[:, :4], 2)
    routed = jnp.einsum("tk,tke->te", jax.nn.softmax(gates), jax.nn.one_hot(experts, WIDTH))
    pairs = jnp.repeat(rows, 2, axis=0).reshape(-1, 2, WIDTH).sum(1)
    parts = [
        (routed + pairs).reshape(x.shape),
        jnp.take_along_axis(x, jnp.argsort(x, axis=-1), axis=-1),
        jax.vmap(jax.vmap(lambda row, i: row.at[i].add(row[0])))(x, tokens % WIDTH),
        jnp.sinc(x) * jnp.tile(jnp.linspace(0, 1, WIDTH), (x.shape[1], 1)),
        jnp.cumsum(x[..., ::-1], axis=-1) / 8,
        jnp.roll(x, 3, axis=-1).at[..., 2:5].multiply(2).at[..., 0].set(1),
        jnp.pad(x[..., 1:], [(0, 0), (0, 0), (1, 0)]),
        lax.dynamic_update_slice_in_dim(x, lax.dynamic_slice_in_dim(x, 3, 2, axis=2), 0, axis=2),
        jax.vmap(jax.vmap(lambda row: jnp.convolve(row, jnp.ones(3), "same")))(x),
        lax.optimization_barrier((x, jnp.ones(3)))[0].swapaxes(0, 2).T,
    ]
    return sum(parts) / len(parts)


@pytest.mark.slow
@pytest.mark.every_jax
def test_whatever_stays_within_a_token_is_served():
    assert_serves(functools.partial(tiny, before=within_each_token), tiny_params())


@pytest.mark.parametrize("has_head", [False, True])
def test_logits_are_computed_only_for_the_sampled_rows(has_head):
    def hidden(params, tokens, positions):
        return attended(params["qkv"], embedded(params, tokens, positions))

    head = {"head": lambda params, x: x @ params["head"]} if has_head else {}
    model = jpa.paged(hidden if has_head else tiny, tiny_params(), **head)
    caches = jax.eval_shape(lambda: model.init_caches(num_pages=3, page_size=PAGE))
    batch = jpa.Batch.create([ROWS], [ROWS], [[0, 1, 2]], page_size=PAGE)
    step = jpa.make_step(model).lower(nnx.state(model), np.zeros(ROWS, np.int32), caches, batch)
    assert re.search(f"<1x{VOCAB}xf32>", step.as_text())
    assert not re.search(f"[<x]{ROWS}x{VOCAB}xf32>", step.as_text())


def test_a_model_is_traced_once_for_all_shapes():
    lengths = []

    def forward(params, tokens, positions):
        lengths.append(str(tokens.shape[1]))
        return tiny(params, tokens, positions)

    model = jpa.paged(forward, tiny_params())
    caches = jax.eval_shape(lambda: model.init_caches(num_pages=3, page_size=PAGE))
    for rows in 1, ROWS:
        batch = jpa.Batch.create([rows], [rows], [[0, 1, 2]], page_size=PAGE)
        jpa.make_step(model).trace(nnx.state(model), np.zeros(rows, np.int32), caches, batch)
    assert lengths == ["S"]


def test_a_table_of_positions_limits_the_length():
    def learnt(x, tokens, positions):
        return x + jnp.ones((LONGEST + 2, WIDTH))[positions + 2]

    forward = functools.partial(tiny, before=learnt)
    model = jpa.paged(forward, tiny_params())
    assert model.config.max_position_embeddings == LONGEST
    with pytest.raises(ValueError, match="a table for 16 positions, but max_model_len is 17"):
        jpa.paged(forward, tiny_params(), max_model_len=LONGEST + 1)
    with pytest.raises(ValueError, match="max_model_len is 17, but the model has 16"):
        jpa.Engine(model, max_model_len=LONGEST + 1)

    step, caches = jpa.make_step(model), model.init_caches(num_pages=1, page_size=32)
    arguments = nnx.state(model), np.zeros(2, np.int32), caches
    batch = jpa.Batch.create([2], [LONGEST + 1], [[0]], page_size=32)
    with pytest.raises(ValueError, match="positions holds 16, but the model's run from 0 to 15"):
        step(*arguments, batch)
    logits, _ = jax.jit(lambda batch: step(*arguments, batch, [0, 1]))(batch)
    assert np.isnan(logits).any(axis=1).tolist() == [False, True]


@pytest.mark.exhaustive
def test_an_engine_frees_pages_behind_the_models_window_and_takes_its_other_options():
    def attend(tokens, positions, *qkv):
        return causal(*qkv, sliding_window=3)

    forward = functools.partial(tiny, attend=attend)
    options = {"num_pages": 3, "max_model_len": LONGEST, "num_speculative_tokens": 2}
    engine = jpa.Engine(jpa.paged(forward, tiny_params()), **ENGINE | options, check_kv=True)
    assert_generated(generated(engine), PROMPTS, forward, tiny_params())
    with pytest.raises(ValueError, match="looks back over 3 tokens"):
        jpa.Engine(jpa.paged(forward, tiny_params()), sliding_window=2)


@pytest.mark.exhaustive
def test_an_8_bit_cache_is_close():
    got = paged_logits(jpa.paged(tiny, tiny_params()), dtype="int8", k_scale=0.05, v_scale=0.05)
    assert 1e-3 < abs(got - uncached_logits(tiny, tiny_params())).max() < 0.5
