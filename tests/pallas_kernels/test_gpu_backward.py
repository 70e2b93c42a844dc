"""The GPU's backward kernels: their gradients against float64, and what they compile to."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa
from tests.backends.test_conformance import like
from tests.conftest import emulated, make_backend
from tests.emulator.backend import recording_launches
from tests.emulator.fault import Fault
from tests.emulator.test_lost_waits import without
from tests.ops.test_ragged import assert_gradients_conform, gradients_of, hidden_by, packed
from tests.support import gradient_oracle, options
from tests.support.absent_chips import ptxas_complaints
from tests.support.gpu_compiler import compile_for_gpu
from tests.support.scenario import Scenario, Shapes

# Both arrays end in the long sequence's last block, which therefore moves back.
SHAPES = Shapes(2, 1, dtype=jnp.float16, max_tokens=296)
LENGTHS = [(3, 3), (0, 5), (1, 17), (6, 0), (9, 4), (270, 283)]
DROPOUT = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(0)}
EVERY_CHIP = "sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120a"
IN_CI = "(decoder-emulated-sm_90a|plain-emulated-sm_80)"
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


def on(*backends):
    return pytest.mark.parametrize("backend", backends, indirect=True)


def takes_the_kernels(backend, scenario, **chosen):
    q, k, v, batch = packed(scenario)
    chosen = {name: x for name, x in chosen.items() if name not in DROPOUT}
    answers = jpa.backends.explain(q, (k, v), batch, implementation=backend, **chosen)
    return backend.name not in answers.xla_backward


def conforms(backend, scenario, **chosen):
    assert takes_the_kernels(backend, scenario, **chosen)
    assert_gradients_conform(backend, scenario, **chosen)


@on("mosaic_gpu", "mosaic_gpu-8.9", "mosaic_gpu-10.0", *emulated("sm_80", "sm_90a", "sm_100a"))
@pytest.mark.parametrize(
    "names",
    [
        [],
        ["sliding", "sinks", "cap", "alibi", "score_mod", "dropout"],
        ["non-causal", "local", "sqrt alibi", "mask_mod"],
    ],
    ids=["plain", "decoder", "encoder"],
)
@pytest.mark.cases(core=IN_CI, exhaustive=f"^(?!{IN_CI})")
def test_gradients(backend, names):
    drawn = [name for name in names if name != "dropout"]
    chosen = options.draw_all(drawn, np.random.default_rng(2), SHAPES)
    chosen |= DROPOUT if "dropout" in names else {}
    conforms(backend, Scenario.random(SHAPES, LENGTHS), **chosen)


@exhaustive
@on("mosaic_gpu", *emulated("sm_89", "sm_90a"))
@pytest.mark.parametrize("seed", range(6))
def test_random_calls(backend, seed):
    rng = np.random.default_rng([seed, len(getattr(backend, "chip", ""))])
    small = getattr(backend, "chip", "") == "sm_89"
    dims = rng.choice([64, 80, 96, 128, *([] if small else [192, 256])], 2).tolist()
    kv_heads, group = rng.integers(1, 3), rng.integers(1, 4)
    lengths = [(int(n), int(n + rng.choice([0, 0, 30]))) for n in rng.integers(0, 150, 3)]
    shapes = like(
        SHAPES,
        q_heads=int(kv_heads * group),
        kv_heads=int(kv_heads),
        head_dim=dims[0],
        v_head_dim=dims[1],
        dtype=[jnp.float16, jnp.bfloat16][rng.integers(2)],
        max_tokens=sum(n for n, _ in lengths) + int(rng.integers(1, 20)),
    )
    names = {*options.random_names(rng)} - {"mask", "bias", "shared bias", "q_scale"}
    chosen = options.draw_all(sorted(names - {"output_scale"}), rng, shapes)
    chosen |= DROPOUT if rng.random() < 0.3 else {}
    conforms(backend, Scenario.random(shapes, lengths, seed), **chosen)


@exhaustive
@on(*emulated("sm_80", "sm_90a"))
def test_scores_too_large_for_their_lse(backend):
    """They are near -4000 in the last sequence, but differ between keys as much as ever."""
    scenario = Scenario.random(SHAPES, LENGTHS)
    scenario.q[-1][..., 0], scenario.k[-1][..., 0] = 128, -256
    conforms(backend, scenario)


@exhaustive
@on(*emulated("sm_80", "sm_90a"))
def test_a_bias_of_minus_1e9_in_blocks_that_would_need_no_mask(backend):
    scenario, (is_hidden, score_mod) = (
        Scenario.random(SHAPES, [(9, 9), (280, 280)]),
        hidden_by(-1e9),
    )
    assert takes_the_kernels(backend, scenario, score_mod=score_mod)
    gradients, cotangents = gradients_of(backend, scenario, score_mod=score_mod)
    wanted = gradient_oracle.of_batch(
        scenario, *cotangents, rounded=lambda scores, at: np.where(is_hidden(at), -1e9, scores)
    )
    gradient_oracle.assert_close(gradients, wanted, SHAPES.dtype)


@exhaustive
@on(*emulated("sm_90a"))
def test_batch_invariant_takes_the_kernels_from_pages(backend):
    conforms(dataclasses.replace(backend, batch_invariant=True), Scenario.random(SHAPES, LENGTHS))


@exhaustive
@on("mosaic_gpu")
@pytest.mark.parametrize(("tokens", "keys"), [(0, 3), (3, 0)])
def test_no_queries_or_no_keys(backend, tokens, keys):
    q, k = np.ones((tokens, 2, 64), np.float16), np.ones((keys, 1, 64), np.float16)
    batch = jpa.Batch.unpaged([tokens], [keys])

    def loss(*arrays):
        return jpa.ragged_attention(*arrays, batch, implementation=backend).sum()

    gradients = jax.device_get(jax.grad(loss, (0, 1, 2))(q, k, k))
    for gradient, x in zip(gradients, (q, k, k), strict=True):
        assert gradient.shape == x.shape and not gradient.any()


@jax.custom_jvp
def straight_through(x):
    return jnp.sign(x)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), *tangents))


@exhaustive
@on(*emulated("sm_90a"))
def test_a_mod_has_the_derivatives_that_jax_gives_it(backend):
    """Every primitive with a derivative, a `custom_jvp`, and NaN where a key is hidden."""

    def score_mod(s, at):
        size = 1 + abs(s) + jnp.square(s) + s**2
        smooth = jax.nn.sigmoid(s) * jnp.exp(-size) + jnp.exp2(-size) + s / size - s**3 / size**2
        roots = jnp.log(size) + jnp.sqrt(size) + jax.lax.rsqrt(size)
        behind = s * jnp.sqrt(at.q_pos - at.kv_pos) / 8
        return smooth + roots + jax.nn.relu(s) + jnp.minimum(s, 1) + straight_through(s) + behind

    scenario = Scenario.random(like(SHAPES, max_tokens=40), [(40, 40)])
    assert takes_the_kernels(backend, scenario, score_mod=score_mod)
    got, want = (gradients_of(x, scenario, score_mod=score_mod)[0] for x in (backend, "xla"))
    for name, x in want.items():
        np.testing.assert_allclose(got[name], x, atol=4e-3 * abs(x).max(), equal_nan=False)


@exhaustive
@on("mosaic_gpu", *emulated("sm_89", "sm_90a"))
def test_nan_in_one_sequence_reaches_no_other(backend):
    clean = Scenario.random(SHAPES, LENGTHS)
    spoilt = like(
        clean, **{x: [*getattr(clean, x)[:-1], np.nan * getattr(clean, x)[-1]] for x in "qkv"}
    )
    got, want = (gradients_of(backend, x)[0] for x in (spoilt, clean))
    for name, rows in {"q": 19, "k": 29, "v": 29}.items():
        np.testing.assert_array_equal(got[name][:rows], want[name][:rows])
        assert np.isnan(got[name][rows]).all()


@functools.cache
def launches(chip):
    with recording_launches() as recorded:
        conforms(make_backend(f"emulated-{chip}"), Scenario.random(SHAPES, LENGTHS))
    found = [x for x in recorded if x[0].name.startswith("ragged_d")]
    assert len(found) == 2
    return found


@exhaustive
@pytest.mark.gpu_compiler
@pytest.mark.parametrize("chip", ["sm_89", "sm_90a"])
def test_a_lost_wait_or_fence_is_reported(chip):
    for kernel, *operands in launches(chip):
        kinds = {x.opcode for x, _ in kernel.steps if re.search("wait|proxy|^bar", x.opcode)}
        assert len(kinds) > 1
        for kind in kinds:
            with pytest.raises(Fault):
                without(kernel, lambda x, kind=kind: x.opcode == kind).run(*operands)
                print("nothing was reported without", kind)


@exhaustive
@pytest.mark.gpu_compiler
def test_the_order_of_the_warpgroups_changes_no_bit():
    for kernel, *operands in launches("sm_90a"):
        assert kernel.launch.threads == 3 * 128
        first, second = (kernel.run(*operands, seed=seed) for seed in range(2))
        for x, y in zip(first, second, strict=True):
            np.testing.assert_array_equal(x.view(np.uint8), y.view(np.uint8))


@slow
@pytest.mark.gpu_compiler
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("chip", EVERY_CHIP)
@pytest.mark.cases(exhaustive="^(?!sm_90a-128)", every_jax="sm_90a-128")
def test_a_training_step_has_no_spill_no_xla_matmul_and_no_copy(chip, dim):
    def gradients(q, k, v, d_out, lengths):
        batch = jpa.Batch.unpaged(lengths, max_tokens=len(q))
        out, pull_back = jax.vjp(lambda *x: jpa.ragged_attention(*x, batch), q, k, v)
        return out, pull_back(d_out)

    q, k = (jax.ShapeDtypeStruct((16384, heads, dim), jnp.bfloat16) for heads in (32, 8))
    compiled = compile_for_gpu(chip, jax.jit(gradients), q, k, k, q, np.zeros(16, np.int32))
    assert all(f"ragged_{name}" in compiled.printed for name in ("dq", "dkv"))
    # `test_gpu_resources.py` looks after the other chips' forward kernels.
    complaints = ptxas_complaints(compiled.printed)
    assert [line for line in complaints if "ragged_d" in line or chip == "sm_90a"] == []
    assert not re.search(r" dot\(|cublas|gemm|convolution", compiled.as_text())
    assert not re.search(r"= bf16\S* (fusion|copy)\(", compiled.as_text())  # Nothing is copied.
    assert compiled.temp_size_in_bytes < k.size * k.dtype.itemsize


@jax.custom_jvp
def wavy(x):
    return x


wavy.defjvp(lambda primals, tangents: (wavy(*primals), jnp.cos(primals[0]) * tangents[0]))


@pytest.mark.parametrize(
    ("chosen", "reason"),
    [
        ({"sliding_window": 5, "score_mod": options.score_mod}, None),
        ({"bias": np.zeros((8, 1, 8), np.float32)}, "take no bias"),
        ({"mask": np.ones((8, 8), bool)}, "take no mask"),
        ({"score_mod": lambda s, at: wavy(s)}, "the derivative of score_mod uses cos"),
        ({"score_mod": lambda s, at: s * jnp.asarray(np.ones(2))[at.head]}, "closes over"),
    ],
)
@on("mosaic_gpu")
def test_explain_says_which_backward_pass_a_call_gets(backend, chosen, reason):
    x, batch = jax.ShapeDtypeStruct((8, 2, 64), jnp.bfloat16), jpa.Batch.unpaged([8])
    answers = jpa.backends.explain(x, (x, x), batch, implementation=backend, **chosen)
    assert answers.xla_backward["xla"] == "it has no backward kernels"
    assert ("leaves the backward pass to XLA" in repr(answers)) == (reason is not None)
    assert reason is None or reason in answers.xla_backward["mosaic_gpu"]
    if answers["mosaic_gpu"] is None:
        attend = functools.partial(jpa.ragged_attention, implementation=backend, **chosen)
        traced = jax.make_jaxpr(jax.grad(lambda x: attend(x, x, x, batch).sum()))(x)
        assert ("ragged_dkv" in str(traced)) == (reason is None)
