"""`ragged_attention`: its values and its gradients, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa
from pallas_kernels import dropout
from tests.backends.test_conformance import like, small_blocks, widest
from tests.conftest import emulated
from tests.support import gradient_oracle, options, oracle
from tests.support.scenario import Scenario, Shapes

SHAPES = Shapes(4, 2, max_tokens=96, max_kv_len=200)
LENGTHS = [(3, 3), (0, 5), (70, 150), (1, 17), (6, 0), (9, 4)]
BACKENDS = ["reference", "xla", "mosaic_tpu", "mosaic_gpu", *emulated("sm_89", "sm_90a")]
every_backend = pytest.mark.parametrize("backend", BACKENDS, indirect=True)


def packed(scenario):
    """`(q, k, v, batch)`, with NaN in the padding rows of each."""
    dtype = scenario.shapes.dtype
    k, v = (
        np.concatenate([*x, np.full((7, *x[0].shape[1:]), np.nan)]).astype(dtype)
        for x in (scenario.k, scenario.v)
    )
    lengths = ([len(x) for x in arrays] for arrays in (scenario.q, scenario.k))
    batch = jpa.Batch.unpaged(*lengths, max_tokens=scenario.shapes.max_tokens)
    return scenario.rows(scenario.q, np.nan).astype(dtype), k, v, batch


def unpacked(scenario, q, k, v):
    def split(x, like):
        return np.split(x, np.cumsum([len(part) for part in like]))[:-1]

    return like(scenario, q=split(q, scenario.q), k=split(k, scenario.k), v=split(v, scenario.v))


def assert_gradients_match(function, in_float64, inputs, tolerance):
    """Along random directions, against central differences of the float64 function."""
    rng = np.random.default_rng(0)
    results, pull_back = jax.vjp(function, inputs)
    counts = [np.isfinite(x) for x in in_float64(inputs)]
    cotangents = [
        (rng.normal(size=x.shape) * n).astype(x.dtype) for x, n in zip(results, counts, strict=True)
    ]
    (gradients,) = pull_back(tuple(cotangents))

    def loss(name, step):
        moved = in_float64(inputs | {name: np.float64(inputs[name]) + step})
        return sum(
            (x[n] * np.float64(c[n])).sum()
            for x, c, n in zip(moved, cotangents, counts, strict=True)
        )

    for name, x in inputs.items():
        got = np.float64(gradients[name])
        assert gradients[name].dtype == x.dtype and not got[np.isnan(np.float64(x))].any()
        for direction in rng.normal(size=(2, *x.shape)):
            want = (loss(name, 1e-6 * direction) - loss(name, -1e-6 * direction)) / 2e-6
            assert abs((got * direction).sum() - want) <= tolerance * np.linalg.norm(got), name
    return results


def kept_by_dropout(scenario, rate, key):
    """Each sequence's factors on its weights."""
    seeds = jax.random.bits(key, (scenario.shapes.q_heads, 1), jnp.uint32).view(jnp.int32)
    keeps = jax.jit(dropout.keeps, static_argnums=4)
    return [
        np.asarray(
            keeps(
                seeds, seq, np.arange(-len(q), 0)[:, None, None] + len(k), np.arange(len(k)), rate
            )
        )
        / (1 - rate)
        for seq, (q, k) in enumerate(zip(scenario.q, scenario.k, strict=True))
    ]


def gradients_of(backend, scenario, **chosen):
    """By name; and the random cotangents behind them, which have NaN in their padding rows."""
    q, k, v, batch = packed(scenario)
    learned = {name: chosen.pop(name) for name in ("sinks", "alibi_slopes") if name in chosen}
    rng, is_query = np.random.default_rng(0), np.asarray(batch.token_mask)
    d_out = rng.normal(size=(*q.shape[:2], v.shape[2])).astype(q.dtype)
    d_lse = rng.normal(size=q.shape[:2]).astype(np.float32)
    d_out[~is_query] = d_lse[~is_query] = np.nan

    def attend(x):
        return jpa.ragged_attention(
            batch=batch, return_lse=True, implementation=backend, **x, **chosen
        )

    (gradients,) = jax.vjp(attend, {"q": q, "k": k, "v": v, **learned})[1]((d_out, d_lse))
    return jax.device_get(gradients), (d_out, d_lse)


def assert_gradients_conform(backend, scenario, **chosen):
    """Every entry of every gradient, against float64."""
    gradients, cotangents = gradients_of(backend, scenario, **chosen)
    if "dropout_rate" in chosen:
        chosen["kept"] = kept_by_dropout(
            scenario, *map(chosen.pop, ("dropout_rate", "dropout_rng"))
        )
    wanted = gradient_oracle.of_batch(scenario, *cotangents, **chosen)
    gradient_oracle.assert_close(gradients, wanted, scenario.shapes.dtype)


@every_backend
@pytest.mark.parametrize(
    "names",
    [
        ["sliding", "sinks", "bias", "cap"],
        pytest.param(
            ["non-causal", "alibi", "shared bias", "score_mod", "mask", "mask_mod"],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["causal", "encoder"],
)
@pytest.mark.cases(slow="xla|mosaic", exhaustive="encoder-(mosaic|emulated)|sm_89")
def test_values_and_gradients(backend, names):
    shapes = like(SHAPES, dtype=widest(backend))
    scenario, chosen = (
        Scenario.random(shapes, LENGTHS),
        options.draw_all(names, np.random.default_rng(2), shapes),
    )
    q, k, v, batch = packed(scenario)
    chosen["bias"][89:] = chosen["bias"][:3, :, 3:] = np.nan
    learned = {
        name: chosen.pop(name) for name in ("sinks", "bias", "alibi_slopes") if name in chosen
    }
    small = small_blocks(backend)

    def function(x):
        return jpa.ragged_attention(
            batch=batch, return_lse=True, implementation=small, **x, **chosen
        )

    def in_float64(x):
        moved = unpacked(scenario, *(np.float64(x[name]) for name in "qkv"))
        return oracle.attend_all(moved, **{name: x[name] for name in learned}, **chosen)[:2]

    tolerance = 2e-5 if shapes.dtype == jnp.float32 else 5e-3
    inputs = {"q": q, "k": k, "v": v, **learned}
    results = assert_gradients_match(function, in_float64, inputs, tolerance)
    oracle.assert_matches(scenario, *map(np.asarray, results), **learned, **chosen)


def hidden_by(huge):
    """Every key of the second sequence, but only the first keys of the third."""

    def is_hidden(at):
        return (at.seq == 1) | ((at.seq == 2) & (at.kv_pos < 7))

    return is_hidden, lambda s, at: s + jnp.where(is_hidden(at), huge, 0)


@every_backend
@pytest.mark.parametrize(
    ("how", "huge"), [("score_mod", -1e9), ("bias", -1e9), ("score_mod", -1e30), ("bias", 1e12)]
)
@pytest.mark.cases(
    slow="reference|mosaic|score_mod",
    exhaustive=r"1e\+30|0{12}|sm_89|score_mod.*(reference|xla|tpu|emulated)|bias.*(gpu|emulated)",
)
def test_gradients_where_all_of_a_rows_keys_carry_a_huge_bias(backend, how, huge):
    """As with left padding. In float32 the scores vanish beside it, so the weights are equal."""
    shapes = Shapes(2, 1, dtype=widest(backend), max_tokens=120)
    scenario = Scenario.random(shapes, [(9, 9), (70, 70), (30, 30)])
    is_hidden, score_mod = hidden_by(huge)
    seq = np.repeat([0, 1, 2, 3], [9, 70, 30, 11])[:, None, None]
    bias = np.float32(huge * is_hidden(oracle.At(seq, 0, 0, np.arange(70))))
    chosen = {"bias": bias} if how == "bias" else {"score_mod": score_mod}
    gradients, cotangents = gradients_of(small_blocks(backend), scenario, **chosen)

    def in_float32(scores, at):
        return np.where(is_hidden(at), huge, scores)

    wanted = gradient_oracle.of_batch(scenario, *cotangents, rounded=in_float32)
    gradient_oracle.assert_close(gradients, wanted, shapes.dtype)


@pytest.mark.parametrize("backend", ["reference", "xla"], indirect=True)
@pytest.mark.every_jax
def test_gradients_reach_the_arrays_that_a_mod_closes_over(backend):
    scenario = Scenario.random(Shapes(2, 1, dtype=jnp.float32), [(9, 9), (20, 20)])
    q, k, v, batch = packed(scenario)
    documents = np.arange(80) // 6

    def mods(table, ids):
        return {
            "score_mod": lambda s, at: s + table[at.head, abs(at.q_pos - at.kv_pos) % 7],
            "mask_mod": lambda at: ids[at.q_pos] == ids[at.kv_pos],
        }

    @jax.jit
    def function(x, ids):
        closed = mods(x["table"], ids)
        return (jpa.ragged_attention(x["q"], k, v, batch, implementation=backend, **closed),)

    def in_float64(x):
        moved = unpacked(scenario, np.float64(x["q"]), k, v)
        return oracle.attend_all(moved, **mods(x["table"], documents))[:1]

    inputs = {"q": q, "table": np.random.default_rng(0).normal(size=(2, 7)).astype(np.float32)}
    assert_gradients_match(lambda x: function(x, documents), in_float64, inputs, 2e-5)


def dropped(implementation, key, dtype=jnp.float32):
    """Dropout's factor on each weight of a 60-token sequence, read off with V as the identity."""
    zeros, v = np.zeros((60, 2, 64), dtype), np.eye(60, 64, dtype=dtype)[:, None]
    out = jpa.ragged_attention(
        zeros, zeros[:, :1], v, jpa.Batch.unpaged([60]), is_causal=False, dropout_rate=0.25,
        dropout_rng=jax.random.key(key), implementation=implementation,
    )  # fmt: skip
    return 60 * np.float64(out[..., :60])


@every_backend
@pytest.mark.cases(slow="mosaic", exhaustive="sm_89")
def test_dropout_drops_the_same_weights_on_every_backend(backend):
    factors = dropped(small_blocks(backend), 0, widest(backend))
    np.testing.assert_allclose(factors, (dropped("reference", 0) > 0) / 0.75, rtol=2e-3)


def test_dropout_is_independent_between_places_and_keys():
    kept, other = (dropped("xla", key) > 0 for key in (0, 1))
    assert abs(kept.mean() - 0.75) < 0.02
    for second in other, *(np.roll(kept, 1, axis) for axis in range(3)):
        assert abs(np.corrcoef(kept.ravel(), second.ravel())[0, 1]) < 0.05


@pytest.mark.parametrize("backend", ["reference", "xla"], indirect=True)
@pytest.mark.cases(slow="xla")
def test_gradients_through_dropout(backend):
    scenario = Scenario.random(Shapes(2, 1, dtype=jnp.float32, max_tokens=60), [(60, 60)])
    *arrays, batch = packed(scenario)
    kept = (dropped("reference", 0) > 0) / 0.75
    dropout = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(0)}

    def function(x):
        return (
            jpa.ragged_attention(batch=batch, implementation=small_blocks(backend), **x, **dropout),
        )

    def in_float64(x):
        return oracle.attend(*(np.float64(x[name][:60]) for name in "qkv"), kept=kept)[:1]

    assert_gradients_match(function, in_float64, dict(zip("qkv", arrays, strict=True)), 2e-5)


@pytest.mark.slow
def test_a_padded_batch_under_jit_in_bfloat16():
    valid = np.arange(200) >= np.array([[60], [0]])  # Long enough for the larger pages.
    scenario = Scenario.random(like(SHAPES, max_tokens=400), [(140, 140), (200, 200)])
    q, k, v = (
        scenario.rows(x, np.nan).astype(jnp.bfloat16) for x in (scenario.q, scenario.k, scenario.v)
    )

    @jax.jit
    def run(q, k, v, valid):
        attend = jax.checkpoint(lambda *x: jpa.ragged_attention(*x, jpa.Batch.from_padded(valid)))
        out, pull_back = jax.vjp(attend, q, k, v)
        return out, pull_back(jnp.ones_like(out))[2]

    out, d_v = run(q, k, v, valid)
    oracle.assert_matches(scenario, out, None)
    np.testing.assert_allclose(np.float64(d_v).sum(axis=0), 340 * 2, rtol=0.01)


@pytest.mark.parametrize(("tokens", "keys"), [(0, 0), (0, 3), (3, 0)])
def test_no_queries_or_no_keys(tokens, keys):
    q, k = np.ones((tokens, 2, 8), np.float32), np.ones((keys, 1, 8), np.float32)
    out = jpa.ragged_attention(q, k, k, jpa.Batch.unpaged([tokens], [keys]))
    assert out.shape == q.shape and not out.any()


@pytest.mark.optimized
@pytest.mark.slow
def test_memory_is_linear_in_length_both_ways():
    def loss(q, k, v, lengths):
        batch = jpa.Batch.unpaged(lengths, max_tokens=len(q))
        return jpa.ragged_attention(
            q, k, v, batch, dropout_rate=0.1, dropout_rng=jax.random.key(0)
        ).sum()

    def temporary(tokens):
        x = jax.ShapeDtypeStruct((tokens, 2, 64), jnp.float32)
        lowered = jax.jit(jax.grad(loss, (0, 1, 2))).lower(x, x, x, np.zeros(8, np.int32))
        return lowered.compile().memory_analysis().temp_size_in_bytes / (tokens * 2 * 64 * 4)

    if jax.default_backend() == "cpu":
        assert temporary(65536) <= temporary(8192) < 12


def test_attention_weights_from_a_cache_and_from_packed_keys():
    scenario = Scenario.random(Shapes(2, 1, dtype=jnp.float32), [(4, 20), (2, 9)])
    scenario = like(scenario, v=[np.eye(len(k), 64)[:, None] for k in scenario.k])
    want, *_ = oracle.attend_all(scenario, sliding_window=6)
    q, k, _, batch = packed(scenario)
    for weights in (
        jpa.attention_weights(*scenario.paged(), sliding_window=6),
        jpa.attention_weights(q, k, batch, sliding_window=6),
    ):
        np.testing.assert_allclose(weights[..., :30], want[..., :30], atol=1e-6 + oracle.SLACK.out)
