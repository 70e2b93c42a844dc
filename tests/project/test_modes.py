"""JAX's modes change no result: 64 bits, strict promotion and `vmap`, on every backend."""

import contextlib
import functools
import re

import jax
import numpy as np
import pytest

import jax_paged_attn as jpa
from tests.conftest import make_backend
from tests.support import absent_chips, programs

EXHAUSTIVE = pytest.mark.exhaustive
MODES = {
    "x64": ("jax_enable_x64", True),
    "strict_rank": ("jax_numpy_rank_promotion", "raise"),
    "strict_dtype": ("jax_numpy_dtype_promotion", "strict"),
}
OTHER_BACKENDS = "xla", "mosaic_tpu", "mosaic_gpu", "emulated-sm_90a"
ALL = (*MODES, "vmap")
# CI takes them all at once. One could hide another's fault, so `make test-all` takes each too.
with_each_mode = pytest.mark.parametrize(
    "modes",
    [pytest.param(ALL, id="all"), *(pytest.param((m,), id=m, marks=EXHAUSTIVE) for m in ALL)],
)


def exhaustively(*values):
    return [pytest.param(value, marks=EXHAUSTIVE) for value in values]


def with_programs(every, in_ci):
    others = exhaustively(*(program for program in every if program not in in_ci))
    return pytest.mark.parametrize("program", [*in_ci, *others])


@contextlib.contextmanager
def switched_on(modes):
    """For the whole process, as users do it: an interpreter's own threads see them too."""
    with contextlib.ExitStack() as stack:
        for option, value in (MODES[name] for name in MODES.keys() & modes):
            stack.callback(jax.config.update, option, getattr(jax.config, option))
            jax.config.update(option, value)
        yield


def prepared(program, backend, modes):
    """The function and its arguments. Under `vmap` the first has a second, other element."""
    function, (first, *rest) = program(backend)
    if "vmap" not in modes:
        return function, (first, *rest)
    return jax.vmap(function, (0, *[None] * len(rest))), (np.stack([first, first[::-1]]), *rest)


@functools.cache
def plain_results(program, backend, transform):
    function, (first, *rest) = program(backend)
    function = transform(function)
    return [jax.block_until_ready(function(x, *rest)) for x in (first, first[::-1])]


def assert_unchanged(program, backend, modes, transform=jax.jit):
    want = plain_results(program, backend, transform)
    want = jax.tree.map(lambda *x: np.stack(x), *want) if "vmap" in modes else want[0]
    with switched_on(modes):
        function, args = prepared(program, backend, modes)
        got = jax.block_until_ready(transform(function)(*args))
    for (path, x), y in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        assert x.dtype == y.dtype, path
        tolerance = 2e-2 if x.dtype == "bfloat16" else 1e-4
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        np.testing.assert_allclose(x, y, tolerance, tolerance, err_msg=str(path))


@with_each_mode
@with_programs(programs.ON_KERNELS, in_ci=[programs.step])
@pytest.mark.parametrize("backend", ["reference", *exhaustively(*OTHER_BACKENDS)], indirect=True)
def test_every_backend_gives_the_same_result(backend, program, modes):
    assert_unchanged(program, backend, modes)


@with_each_mode
@pytest.mark.slow
@pytest.mark.parametrize("program", [programs.options, programs.gradients])
def test_options_and_gradients_give_the_same_result(program, modes):
    assert_unchanged(program, "xla", modes)


@with_each_mode
@with_programs(programs.ON_XLA_ALONE, in_ci=[programs.caches, programs.batches, programs.helpers])
@pytest.mark.cases(slow="batches|helpers")
def test_the_other_operations_give_the_same_result(program, modes):
    assert_unchanged(program, "xla", modes)


@with_programs(programs.ON_KERNELS + programs.ON_XLA_ALONE, in_ci=[])
def test_outside_jit_too(program):
    """There the checks look at values, and `Batch` computes in NumPy."""
    assert_unchanged(program, "xla", MODES, transform=lambda function: function)


@pytest.mark.parametrize("backend", exhaustively(*OTHER_BACKENDS), indirect=True)
def test_vmap_over_caches_and_batches(backend):
    step, (q, cache, batch) = programs.step(backend)
    other = jpa.Batch.create([1, 3, 2], [32, 3, 2], [[3, 2], [1], [0]], page_size=16, max_tokens=16)
    elements = [(cache, batch), (jpa.copy_pages(cache, [0], [3]), other)]

    def stacked(trees):
        return jax.tree.map(lambda *x: np.stack(x), *trees)

    jitted = jax.jit(functools.partial(step, q))
    got = jax.block_until_ready(jax.jit(jax.vmap(jitted))(*stacked(elements)))
    want = stacked([jax.block_until_ready(jitted(*element)) for element in elements])
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(np.float32(x), np.float32(y), atol=2e-2)


def kernels_in(lowered):
    return set(
        re.findall(r"custom_call @(?:tpu_custom|mosaic_gpu).*?paged_(decode|prefill)", lowered)
    )


@with_each_mode
@with_programs(programs.ON_KERNELS, in_ci=[programs.options, programs.gradients])
@pytest.mark.slow
def test_the_tpu_kernels_lower(program, modes):
    device = jax.sharding.AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")
    with switched_on(modes):
        function, args = prepared(program, "mosaic_tpu", modes)
        with jax.sharding.use_abstract_mesh(
            jax.sharding.AbstractMesh((), (), abstract_device=device)
        ):
            lowered = jax.jit(function).trace(*args).lower(lowering_platforms=("tpu",))
    assert "prefill" in kernels_in(lowered.as_text())


@pytest.mark.slow
@pytest.mark.gpu_compiler
@with_each_mode
@with_programs(programs.ON_KERNELS, in_ci=[programs.options])
@pytest.mark.every_jax
def test_the_gpu_kernels_lower(program, modes):
    make_backend("mosaic_gpu")  # It skips on an older jax.
    with switched_on(modes):
        function, args = prepared(program, "mosaic_gpu", modes)
        args = jax.eval_shape(lambda: args)
        with absent_chips.targeting("sm_90a") as place:
            lowered = jax.jit(function).lower(*place(args))
    assert "prefill" in kernels_in(lowered.as_text())


@pytest.mark.slow
def test_the_plots_work():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    with switched_on(MODES):
        batch = programs.paged_batch()
        axes = jpa.diagnostics.plot_mask(batch, sliding_window=3, alibi_slopes=[0.5, 1])
        assert jpa.diagnostics.plot_page_table(batch).has_data()
    assert axes.has_data()
    pyplot.close("all")


@EXHAUSTIVE
def test_every_case_of_the_check_passes():
    with switched_on(MODES):
        assert all(finding.passed for finding in jpa.diagnostics.check_backend("xla"))
