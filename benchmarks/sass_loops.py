"""The steady loop of a kernel's SASS, and the instructions that one trip round it executes.

Machine code does not say which way its branches go, so a rule stands in for a run. Of the paths
from a loop's head back to it, a steady trip takes the one with the most matmul work, then the most
asynchronous copies, then the fewest instructions. So it computes a block and fetches another, and
skips what a branch guards and neither needs: a mask, the clearing of stale values, a second try at
a barrier. A predicated instruction counts, since it takes an issue slot either way.
"""

from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.sass import Instruction

Graph = dict[int, list[int]]  # From an instruction's index to those that can follow it.


class Trip(NamedTuple):
    path: list[Instruction]  # What a steady trip executes, in order. An inner loop counts once.
    loop: list[Instruction]  # All of the loop, with every branch.

    @property
    def flops(self) -> int:
        return sum(instruction.flops for instruction in self.path)


def steady_trip(code: Sequence[Instruction]) -> Trip | None:
    """The trip with the fewest instructions for its matmuls, since a masked block's has more."""
    return min(matmul_trips(code), key=lambda trip: len(trip.path) / trip.flops, default=None)


def matmul_trips(code: Sequence[Instruction]) -> list[Trip]:
    """A trip round each loop that has matmuls, and no inner loop with any."""
    graph = {index: _successors(code, index) for index in range(len(code))}
    order = _reverse_postorder(graph)
    loops = {
        head: body
        for head, body in _loops(graph, order).items()
        if any(code[index].flops for index in body)
    }
    return [
        Trip(
            path=[code[i] for i in _steady_path(code, graph, [i for i in order if i in body])],
            loop=[code[i] for i in sorted(body)],
        )
        for head, body in sorted(loops.items())
        if not any(inner in body for inner in loops if inner != head)
    ]


def _successors(code: Sequence[Instruction], index: int) -> list[int]:
    at = code[index]
    if at.base == "BRX":
        raise ValueError(f"cannot follow the indirect branch {at}")
    # A branch may also have its condition as an operand: `BRA.DIV UR4, label`.
    conditional = at.predicate or (at.base == "BRA" and "," in at.operands)
    goes_on = index + 1 < len(code) and (conditional or at.base not in ("BRA", "EXIT", "RET"))
    return [*([] if at.target is None else [at.target]), *([index + 1] if goes_on else [])]


def _reverse_postorder(graph: Graph) -> list[int]:
    """The reachable instructions, in an order in which only the edges that close loops go back."""
    finished, seen, stack = [], {0}, [0]
    while stack:
        unseen = [index for index in graph[stack[-1]] if index not in seen]
        if unseen:
            seen.add(unseen[0])
            stack.append(unseen[0])
        else:
            finished.append(stack.pop())
    return finished[::-1]


def _loops(graph: Graph, order: list[int]) -> dict[int, set[int]]:
    """Each loop's body by its head: all that can reach a branch back, other than via the head."""
    rank = {index: nth for nth, index in enumerate(order)}
    before: Graph = {index: [] for index in order}
    for index in order:
        for following in graph[index]:
            before[following].append(index)
    loops = {}
    for head in order:
        if pending := [index for index in before[head] if rank[index] >= rank[head]]:
            body = loops[head] = {head}
            while pending:
                if (index := pending.pop()) not in body:
                    body.add(index)
                    pending += before[index]
            if min(body, key=rank.__getitem__) != head:
                raise ValueError(f"the loop at instruction {head} has a second entry")
    return loops


def _steady_path(code: Sequence[Instruction], graph: Graph, body: list[int]) -> list[int]:
    """The best path by the module's rule. `body` is in reverse postorder, so the head is first."""
    head = body[0]
    best: dict[int, tuple[tuple[int, int, int], int]] = {}  # The score to the end, and the next.
    for index in reversed(body):
        ways = [(*best[i][0], i) for i in graph[index] if i in best]
        ways += [(0, 0, 0, head)] if head in graph[index] else []
        if ways:
            flops, copies, brevity, following = max(ways)
            at = code[index]
            best[index] = (flops + at.flops, copies + (at.kind == "copy"), brevity - 1), following
    path = [head]
    while (following := best[path[-1]][1]) != head:
        path.append(following)
    return path
