"""A jaxpr as a graph of values, with its calls inlined and only `scan` and `cond` left nested."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax import export
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from jax_paged_attn.common import compat
from jax_paged_attn.transform import sites
from jax_paged_attn.transform.refusal import Refusal

# The primitives that only call a jaxpr, as far as a forward pass goes, and the jaxpr's name.
_CALLS = dict.fromkeys(["jit", "remat2", "composite"], "jaxpr") | {"custom_vmap_call": "call"}
_CALLS |= dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr")


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """An argument, a constant, or an array that belongs to a node."""

    aval: Any
    node: "Node | None" = None
    constant: Any = None
    needs: Sequence["Value"] = ()  # What a served step computes it from.

    def __post_init__(self) -> None:
        self.shape: tuple[Any, ...] = getattr(self.aval, "shape", ())
        # The axes whose sizes depend on the sequence's length.
        self.token_axes = tuple(i for i, n in enumerate(self.shape) if export.is_symbolic_dim(n))


class Block(NamedTuple):
    """Its nodes may read the values of the blocks around it."""

    nodes: list["Node"]
    outputs: list[Value]


class Node:
    """One equation."""

    blocks: Sequence[Block] = ()

    def __init__(self, equation: JaxprEqn, inputs: list[Value]) -> None:
        self.equation, self.inputs = equation, inputs
        self.name, self.params = equation.primitive.name, equation.params
        self.outputs = [Value(x.aval, self, needs=inputs) for x in equation.outvars]

    @property
    def where(self) -> str:
        """The line of the model that it came from."""
        return source_info_util.summarize(self.equation.source_info)


class Attention(Node):
    """A call of `dot_product_attention`. A served step never computes its mask."""

    def __init__(self, equation: JaxprEqn, inputs: list[Value]) -> None:
        self.site: sites.Site = equation.params["site"]
        self.mask = inputs.pop(sites.MASK)
        super().__init__(equation, inputs)


class Scan(Node):
    """Its body reads `carry` and `slices`, and gives the next carry and then the other results."""

    def __init__(self, equation: JaxprEqn, inputs: list[Value]) -> None:
        super().__init__(equation, inputs)
        jaxpr, self.length = equation.params["jaxpr"], equation.params["length"]
        fixed, carried = compat.scan_operand_counts(equation.params)
        self.initial, self.stacked = inputs[fixed : fixed + carried], inputs[fixed + carried :]
        own = [Value(aval, self) for aval in jaxpr.in_avals[fixed:]]
        self.carry, self.slices = own[:carried], own[carried:]
        self.body = block_of(jaxpr, [*inputs[:fixed], *own])
        self.blocks = [self.body]
        for i, (output, result) in enumerate(zip(self.outputs, self.body.outputs, strict=True)):
            output.needs = [self.carry[i] if i < carried else result]
        for value, *needs in zip(self.carry, self.initial, self.body.outputs, strict=False):
            value.needs = needs
        for value, stacked in zip(self.slices, self.stacked, strict=True):
            value.needs = [stacked]


class Cond(Node):
    """Its first input chooses one of `blocks`."""

    def __init__(self, equation: JaxprEqn, inputs: list[Value]) -> None:
        super().__init__(equation, inputs)
        self.blocks = [block_of(jaxpr, inputs[1:]) for jaxpr in equation.params["branches"]]
        for i, output in enumerate(self.outputs):
            output.needs = [inputs[0], *(block.outputs[i] for block in self.blocks)]


_KINDS = {sites.attention_p.name: Attention, "scan": Scan, "cond": Cond}


def block_of(closed: Any, arguments: Sequence[Value]) -> Block:
    """The graph of a jaxpr, closed or not, that is applied to `arguments`."""
    jaxpr, nodes = getattr(closed, "jaxpr", closed), list[Node]()
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        values[variable] = Value(variable.aval, constant=constant)

    def read(atoms: Iterable[Any]) -> list[Value]:
        return [
            Value(x.aval, constant=x.val) if isinstance(x, Literal) else values[x] for x in atoms
        ]

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, read(equation.invars)
        if name in _CALLS:
            added, outputs = block_of(equation.params[_CALLS[name]], inputs)
        elif name == "optimization_barrier":  # Or each result would seem to need every operand.
            added, outputs = [], inputs
        else:
            node = _KINDS.get(name, Node)(equation, inputs)
            _check_pure(node)
            added, outputs = [node], node.outputs
        nodes += added
        values.update(zip(equation.outvars, outputs, strict=True))
    return Block(nodes, read(jaxpr.outvars))


def _check_pure(node: Node) -> None:
    """An effect could carry data along no edge of the graph."""
    if node.equation.effects and not node.blocks and node.name != "shard_map":
        raise Refusal(f"has a side effect, {node.name}", "leave that out when serving", node.where)


def needed_for(result: Value, given: Collection[Value] = ()) -> set[Value]:
    """The values that must be computed or read to get `result`, if those `given` are at hand."""
    needed, pending = set(), [result]
    while pending:
        if (value := pending.pop()) not in needed and value not in given:
            needed.add(value)
            pending += value.needs
    return needed


def needed_nodes(block: Block, needed: set[Value]) -> list[Node]:
    return [node for node in block.nodes if not needed.isdisjoint(node.outputs)]


def walk(nodes: Iterable[Node], needed: set[Value]) -> Iterator[Node]:
    """The nodes, each followed by the needed ones inside it."""
    for node in nodes:
        yield node
        for block in node.blocks:
            yield from walk(needed_nodes(block, needed), needed)
