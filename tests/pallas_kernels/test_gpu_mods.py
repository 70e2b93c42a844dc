"""Every primitive that a mod may use, on every type, through the GPU compiler and the emulator."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_kernels import compat, mods
from tests.conftest import make_backend
from tests.emulator.backend import emulated_kernel

DTYPES = "float32", "int32", "bool"
UNARY = "neg abs sign square exp exp2 log tanh logistic sqrt rsqrt bitwise_not"
BINARY = "add sub mul div rem max min eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor"
OPERATIONS = {
    **{name: lambda a, b, name=name: getattr(lax, name)(a) for name in UNARY.split()},
    **{name: getattr(lax, name) for name in BINARY.split()},
    **{f"to {dtype}": lambda a, b, dtype=dtype: a.astype(dtype) for dtype in DTYPES},
    "cube": lambda a, b: lax.integer_pow(a, 3),
    "select by a boolean": lambda a, b: lax.select_n(a > b, a, b),
    "select among three": lambda a, b: lax.select_n(a.astype("int32") % 3, a, b, b * b),
    "select among one": lambda a, b: lax.select_n(a > b, a),
}
SHAPE = 64, 8


def mod(operation, dtype, on_literals, scores, at):
    a, b = (jnp.asarray(3), jnp.asarray(-2)) if on_literals else (at.q_pos - 20, 2 * at.kv_pos - 7)
    a, b = (x > 0 if dtype == "bool" else x.astype(dtype) for x in (a, b))
    return scores + operation(a, b).astype("float32")


def is_accepted(score_mod):
    try:
        return mods.why_not_in_a_kernel(score_mod, takes_scores=True) is None
    except TypeError:  # jax itself lacks the operation for that type.
        return False


@pytest.mark.slow
@pytest.mark.gpu_compiler
@pytest.mark.parametrize("on_literals", [False, True])
@pytest.mark.every_jax
def test_every_accepted_primitive_compiles_and_is_right(on_literals):
    chip = make_backend("emulated-sm_89").chip
    from jax.experimental.pallas import mosaic_gpu as plgpu

    every = {
        (name, dtype): functools.partial(mod, OPERATIONS[name], dtype, on_literals)
        for name, dtype in itertools.product(OPERATIONS, DTYPES)
    }
    accepted = {case: score_mod for case, score_mod in every.items() if is_accepted(score_mod)}
    assert {name for name, _ in accepted} == set(OPERATIONS)

    def apply(score_mod, row, column):
        return score_mod((0 * row).astype("float32"), mods.At(row, row, row, column))

    def kernel(out):
        indices = [
            plgpu.broadcasted_iota("int32", SHAPE, x, layout=plgpu.Layout.WGMMA) for x in (0, 1)
        ]
        for index, score_mod in enumerate(accepted.values()):
            compat.store_unoptimized(out.at[index], apply(mods.for_gpu(score_mod), *indices))

    (results,) = emulated_kernel(
        chip,
        plgpu.kernel,
        kernel,
        out_type=[jax.ShapeDtypeStruct((len(accepted), *SHAPE), jnp.float32)],
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )()
    wanted = jax.jit(lambda *x: [apply(f, *x) for f in accepted.values()])(*jnp.indices(SHAPE))
    for case, got, want in zip(accepted, np.asarray(results), wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, err_msg=str(case))
