"""Counts that are read from a compiled program: its passes over large arrays, its CUDA graphs."""

import math
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from jax_paged_attn.diagnostics import chips

# HLO instructions that only name a buffer.
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


def passes(hlo: str, size: int) -> int:
    """How many times a kernel runs that reads or writes an array of at least `size` elements.

    A loop's body counts once for each trip, and a conditional as its costliest branch.
    """
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S))

    def count(computation: str) -> int:
        total, large = 0, set()
        pattern = r"^\s*(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)"
        for name, result, opcode, operands, rest in re.findall(pattern, bodies[computation], re.M):
            if _most_elements(result) >= size:
                large.add(name)
            called = re.findall(r"%([\w.-]+)", rest)
            if opcode == "while":
                trip = sum(map(count, called))
                total += trip and trip * _trips(name, rest)
            elif opcode in ("conditional", "call"):
                total += max(map(count, called))
            elif opcode not in _FREE:
                total += not large.isdisjoint([name, *re.findall(r"%([\w.-]+)", operands)])
        return total

    (entry,) = re.findall(r"^ENTRY %(\S+)", hlo, re.M)
    return count(entry)


def _most_elements(shapes: str) -> int:
    each = re.findall(r"\[([\d,]+)\]", shapes)
    return max((math.prod(map(int, shape.split(","))) for shape in each), default=1)


def _trips(name: str, attributes: str) -> int:
    if not (found := re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes)):
        raise ValueError(f"the compiler does not know how often {name} runs")
    return int(found[1])


class Launches(NamedTuple):
    graphs: int
    outside: list[str]  # The kind of each operation that the host runs itself.


def cuda_graphs(chip: str, jitted: Any, *args: Any) -> Launches:
    """From the thunks that XLA would run, with its default options."""
    with tempfile.TemporaryDirectory() as folder, chips.targeting(chip) as place:
        jitted.lower(*place(args)).compile({"xla_dump_to": folder})
        # There is a second dump, whose name sorts last, only if XLA made a graph.
        dump = max(Path(folder).glob("*thunk_sequence*.txt"))
        thunks = re.findall(r"^( *)\d+: k(\w+)", dump.read_text(), re.M)
    count, outside, graph_depth = 0, [], math.inf
    for indent, kind in thunks:
        if len(indent) > graph_depth:
            continue
        if kind == "CommandBuffer":
            count, graph_depth = count + 1, len(indent)
        else:
            outside.append(kind)
            graph_depth = math.inf
    return Launches(count, outside)
