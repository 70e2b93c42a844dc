"""What `paged` cannot prove, it refuses, with the cause and the cure. Nothing here compiles."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_paged_attn as jpa
from tests.transform.uncached import HEADS, WIDTH, attention, causal, tiny, tiny_params

pytestmark = pytest.mark.every_jax

PARAMS = tiny_params()
TABLE, TRIANGLE = np.ones((64, WIDTH), np.float32), np.tri(64, dtype=bool)
MIXES = "mixes or moves tokens outside attention, by {}.*only in dot_product_attention".format
OWN_ROWS = "numbers its own rows.*from the positions argument"
LENGTH = "computes with the sequence's length"
PYTHON = "needs its length S as a Python number.*max_model_len"


def rows(x):
    return jnp.arange(x.shape[1])


def along_tokens(x, *sides):
    return jnp.pad(x, [(0, 0), sides, (0, 0)])


def with_ref(x):
    ref = jax.new_ref(x)
    ref[...] = jnp.cumsum(x, axis=1)
    return ref[...]


def printed(x):
    jax.debug.print("{}", x)
    return x


def own_attention(x):
    return jax.nn.dot_product_attention(*[x[:, :, None]] * 3, is_causal=True)[:, :, 0]


def heads_as_sequences(x):
    y = x.reshape(1, -1, HEADS, 1, WIDTH // HEADS)
    return jax.vmap(causal, in_axes=2, out_axes=2)(y, y, y).reshape(x.shape)


def twice_the_rows(x):
    y = x.reshape(1, -1, 1, WIDTH // 2)
    return causal(y, y, y).reshape(x.shape)


FAULTS = {
    "arange": (lambda x: x + rows(x)[:, None], OWN_ROWS),
    "cut table": (lambda x: x + jnp.asarray(TABLE)[: x.shape[1]], OWN_ROWS),
    "own index": (lambda x: x + jnp.asarray(TABLE)[rows(x)], OWN_ROWS),
    "by length": (lambda x: x / x.shape[1], LENGTH),
    "last of table": (lambda x: x + lax.slice_in_dim(TABLE, x.shape[1] - 1, x.shape[1]), LENGTH),
    "numpy": (lambda x: x + np.arange(int(x.shape[1]))[:, None], PYTHON),
    "threshold": (lambda x: 2 * x if x.shape[1] > 40 else x, PYTHON),
    "one length": (lambda x: 2 * x if x.shape[1] == 16 else x, "whether S is 16.*one path"),
    "even": (lambda x: 2 * x if x.shape[1] % 2 != 0 else x, r"whether mod\(S, 2\) is 0"),
    "whole blocks": (lambda x: x if x.shape[1] // 8 else 2 * x, r"whether floordiv\(S, 8\) is 0"),
    "under jit": (jax.jit(lambda x: 2 * x if x.shape == (1, 8, WIDTH) else x), "whether S is 8"),
    "features by length": (
        lambda x: lax.pad(x, 0.0, [(0, 0, 0), (0, 0, 0), (x.shape[1], -x.shape[1], 0)]),
        LENGTH,
    ),
    "tiled table": (lambda x: x + jnp.tile(TABLE[:2], (x.shape[1], 1))[::2], "(own rows|mixes)"),
    "mean": (lambda x: x - x.mean(axis=1, keepdims=True), MIXES("reduce_sum")),
    "faint": (lambda x: x + 1e-30 * x.max(), MIXES("reduce_max")),
    "cumsum": (lambda x: jnp.cumsum(x, axis=1), MIXES("cumsum")),
    "flip": (lambda x: x[:, ::-1], MIXES("(rev|gather)")),
    "sort": (lambda x: jnp.sort(x, axis=1), MIXES("sort")),
    "roll": (lambda x: jnp.roll(x, 1, axis=1), MIXES("")),
    "shift": (lambda x: lax.pad(x, 0.0, [(0, 0, 0), (1, -1, 0), (0, 0, 0)]), MIXES("pad")),
    "pad and cut": (lambda x: along_tokens(x, 1, 0)[:, :-1], MIXES("pad")),
    "first": (lambda x: x + x[:, :1], MIXES("")),
    "set first": (lambda x: x.at[:, 0].set(0), MIXES("")),
    "update first": (
        lambda x: lax.dynamic_update_slice(x, TABLE[None, :1], (0, 0, 0)),
        MIXES("dynamic_update_slice"),
    ),
    "look up": (lambda x: x[:, x.argmax(-1)[0]], MIXES("gather")),
    "scatter": (lambda x: x.at[:, x.argmax(-1)[0]].add(x), MIXES("scatter")),
    "reshape": (lambda x: x.swapaxes(1, 2).reshape(x.shape), MIXES("reshape")),
    "tile": (lambda x: jnp.tile(x, (1, 2, 1)).reshape(1, -1, 2, WIDTH).sum(2), MIXES("")),
    "stack": (lambda x: jnp.hstack([x, x]).reshape(1, -1, 2, WIDTH).sum(2), MIXES("concatenate")),
    "linear attention": (lambda x: x @ (x.mT @ x), MIXES("dot_general")),
    "other attention": (own_attention, "only in dot_product_attention: call it in place"),
    "convolution": (
        lambda x: lax.conv(x.mT, jnp.ones((WIDTH, WIDTH, 3)), [1], "SAME").mT,
        MIXES("conv_general_dilated"),
    ),
    "recurrence": (
        lambda x: lax.scan(lambda h, y: (h + y, h), TABLE[0], x[0])[1][None],
        "scans over its tokens",
    ),
    "in a loop": (lambda x: lax.fori_loop(0, 2, lambda _, y: y / y.sum(), x), MIXES("reduce_sum")),
    "by the carry": (
        lambda x: lax.fori_loop(0, 2, lambda _, c: (c[0] + c[1], c[0].sum()), (x, 0.0))[0],
        MIXES("reduce_sum"),
    ),
    "in a branch": (lambda x: lax.cond(True, lambda: x - x.min(), lambda: x), MIXES("reduce_min")),
    "by the branch": (lambda x: lax.cond(x.min() > 0, lambda: x, lambda: -x), MIXES("reduce_min")),
    "while": (
        lambda x: lax.while_loop(lambda y: y.sum() < 0, jnp.abs, x),
        "through while, which is not known.*with scan",
    ),
    "fft": (lambda x: jnp.fft.fft(x, axis=1).real, "through fft, which is not known"),
    "callback": (lambda x: jax.pure_callback(np.sort, x, x), "through pure_callback"),
    "ref": (with_ref, "has a side effect"),
    "print": (printed, "has a side effect, debug_"),
    "dropout": (
        lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape),
        "draws random numbers.*switch dropout off",
    ),
    "heads as sequences": (heads_as_sequences, "attends over 2 sequences for each one"),
    "twice the rows": (twice_the_rows, r"attends over 2\*S rows for S tokens"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_outside_attention_is_refused(fault):
    change, message = FAULTS[fault]
    with pytest.raises(ValueError, match=f"paged cannot serve this model: it .*{message}"):
        jpa.paged(functools.partial(tiny, before=lambda x, *_: change(x)), PARAMS, max_model_len=64)


def test_tests_of_the_length_that_no_served_sequence_turns_are_allowed():
    def checked(x, tokens, _):
        length = x.shape[1]
        assert length and x.shape[:2] == tokens.shape and length not in (None, -1, 0, 1, 65)
        return x

    assert jpa.paged(functools.partial(tiny, before=checked), PARAMS, max_model_len=64)


@pytest.mark.parametrize("reaches", [(2, 5), np.int32([[2, 2], [2, 5]])], ids=["numbers", "arrays"])
def test_a_mod_that_reads_a_loops_variable_is_refused(reaches):
    def attend(bind, tokens, positions, q, k, v):
        for reach in reaches:

            def near(at, bound=None):
                own = reach if bound is None else bound  # noqa: B023
                return at.q_pos - at.kv_pos < jnp.broadcast_to(own, HEADS)[at.head]

            q = causal(q, k, v, mask_mod=functools.partial(near, bound=reach) if bind else near)
        return q

    assert jpa.paged(functools.partial(tiny, attend=functools.partial(attend, True)), PARAMS)
    with pytest.raises(
        ValueError, match=r"a mask_mod that reads a variable which has changed.*w=w"
    ):
        jpa.paged(functools.partial(tiny, attend=functools.partial(attend, False)), PARAMS)


def test_a_refusal_names_the_line():
    def centred(x, *_):
        return x - x.sum(axis=1)

    line = centred.__code__.co_firstlineno + 1
    with pytest.raises(ValueError, match=rf"test_refusals.py:{line}:\d+ \(.*centred\)"):
        jpa.paged(functools.partial(tiny, before=centred), PARAMS)
    with pytest.raises(ValueError, match=r"later ones, at \S*test_refusals.py:\d+"):
        masked(lambda i, j: None)


def masked(make, params=PARAMS, *, max_model_len=None, **options):
    """With the mask `make(i, j)`, for the queries' and the keys' positions."""

    def attend(tokens, positions, *qkv):
        return attention(*qkv, mask=make(positions[0, :, None], positions[0, None]), **options)

    return jpa.paged(functools.partial(tiny, attend=attend), params, max_model_len=max_model_len)


def ones(i):
    return jnp.ones((i.shape[0], i.shape[0]))


def cut(table, i):
    return jnp.asarray(table)[: i.shape[0], : i.shape[0]]


def in_chunks(i, j):
    return (j <= i) & (i // 32 == j // 32)


MASKS = {
    "compared": (lambda i, j: j <= i, {}, None),
    "tril": (lambda i, j: jnp.tril(ones(i)), {}, None),
    "band": (lambda i, j: jnp.triu(jnp.tril(ones(i)), -4), {}, 5),
    "transposed": (lambda i, j: jnp.triu(ones(i)).T, {}, None),
    "flax": (lambda i, j: nn.make_causal_mask(j), {}, None),
    "wide": (lambda i, j: (j <= i) & (j + 100_000 > i), {}, 100_000),
    "both sides": (lambda i, j: abs(i - j) < 7, {"is_causal": True}, 7),
    "narrowed": (lambda i, j: i - j < 7, {"local_window_size": (3, 0)}, 4),
    "by head": (lambda i, j: jnp.broadcast_to(j <= i, (HEADS, *ones(i).shape)), {}, None),
    "table": (lambda i, j: cut(TRIANGLE, i), {"max_model_len": 64}, None),
    "one chunk": (in_chunks, {"max_model_len": 32}, None),
}


@pytest.mark.parametrize("mask", MASKS)
def test_a_causal_mask_gives_its_window(mask):
    make, options, window = MASKS[mask]
    model = masked(make, **options)
    assert model.sliding_window == window
    assert model.config.max_position_embeddings == options.get("max_model_len", 2**17)


HOLED = TRIANGLE & (np.arange(64 * 64).reshape(64, 64) != 50 * 64 + 20)
BAD_MASKS = {
    "full": (lambda i, j: ones(i), {}, "position 0 sees position 1"),
    "strict": (lambda i, j: j < i, {}, "position 0 does not see position 0"),
    "far ahead": (lambda i, j: (j <= i) | (j - i > 99_999), {}, "0 sees position 100000"),
    "dilated": (lambda i, j: (j <= i) & ((i - j) % 2 == 0), {}, "position 2 sees position 0"),
    "prefix": (lambda i, j: (j <= i) | (j < 2), {"max_model_len": 64}, "0 sees position 1"),
    "two chunks": (in_chunks, {"max_model_len": 34}, "position 32 does not see position 1"),
    "unbounded chunks": (in_chunks, {}, "checked only up to 16384.*max_model_len"),
    "hole": (lambda i, j: cut(HOLED, i), {"max_model_len": 64}, "50 does not see position 20"),
    "rounded": (
        lambda i, j: j.astype(jnp.bfloat16) <= i.astype(jnp.bfloat16),
        {"max_model_len": 300},
        "position 256 sees position 257",
    ),
    "overflow": (
        lambda i, j: (j <= i) & (j + (2**31 - 9) > i),
        {"max_model_len": 64},
        "position 9 does not see position 9",
    ),
    "by head": (
        lambda i, j: (j <= i) & (i - j < 3 + jnp.arange(HEADS)[:, None, None]),
        {},
        "in head 1, position 3 sees position 0",
    ),
    "by length": (lambda i, j: (j <= i) & (i < i.shape[0] - 1), {}, "on the sequence's length"),
    "reversed": (lambda i, j: lax.rev(j >= i, (0, 1)), {}, "depends on rev"),
}


@pytest.mark.parametrize("mask", BAD_MASKS)
def test_any_other_mask_is_refused(mask):
    make, options, message = BAD_MASKS[mask]
    with pytest.raises(ValueError, match=f"has a mask that .*{message}.*is_causal=True"):
        masked(make, **options)


def test_a_mask_among_the_weights_is_refused():
    def forward(params, tokens, positions):
        def attend(tokens, positions, *qkv):
            return attention(*qkv, mask=cut(params["mask"], tokens[0]))

        return tiny(params, tokens, positions, attend=attend)

    with pytest.raises(ValueError, match="a mask that depends on params"):
        jpa.paged(forward, PARAMS | {"mask": TRIANGLE}, max_model_len=64)


BAD_CALLS = {
    "not causal": (lambda t, *qkv: attention(*qkv), "attend to later ones.*is_causal=True"),
    "looks ahead": (lambda t, *qkv: attention(*qkv, local_window_size=2), "attend to later ones"),
    "padding": (lambda t, *qkv: causal(*qkv, mask=t > 0), "a mask that depends on the tokens"),
    "bias": (lambda t, *qkv: causal(*qkv, bias=t / 2), "a dense bias.*alibi_slopes"),
    "lengths": (lambda t, *qkv: causal(*qkv, query_seq_lengths=[1]), "the sequences' lengths"),
    "dropout": (
        lambda t, *qkv: causal(*qkv, dropout_rate=0.1, dropout_rng=jax.random.key(0)),
        "dropout in attention.*deterministic=True",
    ),
    "memory": (
        lambda t, q, *_: attention(q, *[jnp.ones((1, 5, *q.shape[2:]))] * 2),
        "from S queries to 5 keys.*only self-attention",
    ),
    "mod by token": (
        lambda t, *qkv: causal(*qkv, mask_mod=lambda at: t[0][at.kv_pos] > 0),
        "a mask_mod that closes over an array with a row for each token",
    ),
    "mod by length": (
        lambda t, *qkv: causal(*qkv, score_mod=lambda scores, at: scores / t.shape[1]),
        "a score_mod that computes with the sequence's length",
    ),
    "none": (lambda t, q, k, v: v, "has no attention to page"),
}


@pytest.mark.parametrize("call", BAD_CALLS)
def test_a_call_that_has_no_paged_form_is_refused(call):
    attend, message = BAD_CALLS[call]
    with pytest.raises(ValueError, match=message):
        jpa.paged(functools.partial(tiny, attend=lambda t, _, *qkv: attend(t, *qkv)), PARAMS)


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (lambda _, x: (x, x), "returns a tuple from head"),
        (lambda _, x: x[0], r"returns float32\[S,23\] for tokens of shape \[1,S\]"),
        (lambda _, x: jax.nn.log_softmax(x, axis=1), MIXES("reduce_max")),
    ],
)
def test_the_head_is_checked_too(head, message):
    with pytest.raises(ValueError, match=message):
        jpa.paged(tiny, PARAMS, head=head)


def test_a_models_own_error_comes_as_it_is():
    with pytest.raises(KeyError, match="qkv"):
        jpa.paged(tiny, {"embed": PARAMS["embed"]})
    with pytest.raises(TypeError, match="did you mean sliding_window"):
        masked(lambda i, j: j <= i, window=3)
