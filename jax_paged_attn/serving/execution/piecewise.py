"""Running a traced step as a series of programs, one for each piece and for what lies between.

XLA compiles every call in a program anew, so its time grows with a model's depth. Here a piece is
compiled once, however many layers and shapes use it. That suits a CPU, where a launch costs little
beside a layer.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Literal

from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.nn.pieces import PIECE

_FEWEST_REPEATS = 3  # With fewer, the programs between the pieces cost what the pieces save.


class Part(NamedTuple):
    """Consecutive equations. Its operands and results are the step's variables."""

    equations: list[JaxprEqn]
    operands: list[Any]
    results: list[Any]
    donated: tuple[int, ...]
    key: Hashable  # Equal for parts that can share a program.

    def lower(self, sharding: Any) -> jax.stages.Lowered:
        def shape(x: Any) -> jax.ShapeDtypeStruct:
            aval = x.aval
            return jax.ShapeDtypeStruct(
                aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type
            )

        @standard_modes()
        def part(*operands: Any) -> list[Any]:
            values = dict(zip(map(id, self.operands), operands, strict=True))
            for equation in self.equations:
                inputs = (values.get(id(x), getattr(x, "val", None)) for x in equation.invars)
                values.update(zip(map(id, equation.outvars), _bind(equation, *inputs), strict=True))
            return [values[id(x)] for x in self.results]

        jitted = jax.jit(part, donate_argnums=self.donated, out_shardings=sharding)
        return jitted.lower(*map(shape, self.operands))


def is_worth_cutting(traced: Any) -> bool:
    """Not on a mesh, nor with effects, whose order is kept only within a program."""
    jaxpr = traced.jaxpr.jaxpr
    if jaxpr.effects or not all(x.aval.sharding.mesh.empty for x in jaxpr.outvars):
        return False
    pieces = [id(equation.params["jaxpr"]) for equation in jaxpr.eqns if _is_piece(equation)]
    return len(pieces) - len(set(pieces)) >= _FEWEST_REPEATS


class Piecewise:
    """Called as the jitted step is, whose first argument is static. Fill `programs` before that."""

    def __init__(self, traced: Any, programs: dict[Hashable, Callable[..., Any]]) -> None:
        jaxpr, self._programs = traced.jaxpr.jaxpr, programs
        self._structure = traced.out_tree
        self.parts = list(_parts(jaxpr, [x.donated for x in jax.tree.leaves(traced.args_info)]))

        # A call keeps the variables' values in a list, with the arguments first.
        atoms = (x for part in self.parts for x in (*part.operands, *part.results))
        every = {id(x): x for x in (*jaxpr.invars, *atoms, *jaxpr.outvars)}
        place = {identity: index for index, identity in enumerate(every)}
        constants = dict(zip(map(id, jaxpr.constvars), traced.jaxpr.consts, strict=True))
        self._others = [
            x.val if isinstance(x, Literal) else constants.get(identity)
            for identity, x in itertools.islice(every.items(), len(jaxpr.invars), None)
        ]

        def places(atoms: Any) -> list[int]:
            return [place[id(x)] for x in atoms]

        last_use = {i: n for n, part in enumerate(self.parts) for i in places(part.operands)}
        self._outputs = places(jaxpr.outvars)
        ending = collections.defaultdict(list)
        for index in last_use.keys() - self._outputs:
            ending[last_use[index]].append(index)
        self._calls = [
            (part.key, places(part.operands), places(part.results), ending[n])
            for n, part in enumerate(self.parts)
        ]

    def __call__(self, _: Any, *arguments: Any) -> Any:
        values = jax.tree.leaves(arguments) + self._others
        for key, operands, results, ending in self._calls:
            computed = self._programs[key](*map(values.__getitem__, operands))
            for index, value in zip(results, computed, strict=True):
                values[index] = value
            for index in ending:
                values[index] = None
        return self._structure.unflatten(values[index] for index in self._outputs)


def _is_piece(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"] == PIECE


def _bind(equation: JaxprEqn, *inputs: Any) -> Any:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def _runs(jaxpr: Any) -> Iterator[list[JaxprEqn]]:
    """Each piece, and each run of equations between two.

    A transposition of an argument goes with whatever reads it, where XLA folds it into a matmul.
    Alone, it would copy a weight in every step.
    """
    arguments, outputs = set(map(id, jaxpr.invars)), set(map(id, jaxpr.outvars))
    transposes = {
        id(equation.outvars[0]): equation
        for equation in jaxpr.eqns
        if equation.primitive.name == "transpose"
        and id(equation.invars[0]) in arguments
        and id(equation.outvars[0]) not in outputs
    }
    rest = (x for x in jaxpr.eqns if not (x.outvars and id(x.outvars[0]) in transposes))
    for _, group in itertools.groupby(rest, key=lambda x: _is_piece(x) and id(x)):
        run = list(group)
        read = dict.fromkeys(id(x) for equation in run for x in equation.invars)
        yield [transposes[identity] for identity in read if identity in transposes] + run


def _parts(jaxpr: Any, is_donated: list[bool]) -> Iterator[Part]:
    runs = list(_runs(jaxpr))
    last_use = {id(x): n for n, run in enumerate(runs) for e in run for x in e.invars}
    last_use |= dict.fromkeys(map(id, jaxpr.outvars), len(runs))
    pool = list(itertools.compress(jaxpr.invars, is_donated))
    pool_shapes, owned = {_shape(x) for x in pool}, set(map(id, pool))
    for n, run in enumerate(runs):
        is_piece, made = _is_piece(run[-1]), {id(x): x for e in run for x in e.outvars}
        # A piece's literals are operands, since they may differ between its calls.
        read = {id(x): x for e in run for x in e.invars if is_piece or not isinstance(x, Literal)}
        operands = [x for identity, x in read.items() if identity not in made]
        live = [x for identity, x in made.items() if last_use.get(identity, n) > n]
        results = run[-1].outvars if is_piece else live

        # The pool passes from part to part in place.
        wanted, donated = collections.Counter(map(_shape, results)), []
        for index, x in enumerate(operands):
            if id(x) in owned and last_use[id(x)] == n and wanted[_shape(x)]:
                wanted[_shape(x)] -= 1
                donated.append(index)
        owned.update(id(x) for x in results if _shape(x) in pool_shapes)
        key = (_wiring(run, operands), *donated) if is_piece else object()
        if results:
            yield Part(run, operands, list(results), tuple(donated), key)


def _shape(x: Any) -> Hashable:
    return x.aval.shape, x.aval.dtype


def _wiring(run: list[JaxprEqn], operands: list[Any]) -> Hashable:
    """A piece's jaxpr and the transpositions before it, with the variables that each reads."""
    variables = itertools.chain(operands, *(equation.outvars for equation in run))
    number = functools.partial(map, {id(x): n for n, x in enumerate(variables)}.__getitem__)
    return tuple(
        (x.params["jaxpr" if _is_piece(x) else "permutation"], *number(map(id, x.invars)))
        for x in run
    )
