"""What a chat template reads, from its source."""

import functools
import re
from collections.abc import Iterable
from typing import Any

from jax_paged_attn.models import hub

# transformers' own tag, which jinja2 does not know. It has the scope of a `with`.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")
_TEXT_OF_A_PART = re.compile(r"""["']text["']|\.text\b""")


def takes_content_parts(template: str) -> bool:
    """Whether a message's content may be a list of `{"type": "text", "text": ...}`."""
    return bool(_TEXT_OF_A_PART.search(template))


@functools.lru_cache(maxsize=16)
def variables(template: str) -> set[str]:
    """Those that it takes from outside."""
    environment = hub.require("jinja2").Environment(extensions=["jinja2.ext.loopcontrols"])
    parsed = environment.parse(_GENERATION_TAG.sub(r"\1with", template))
    # jinja2 also lists a local that is set inside an `if`, though every branch may set it.
    undeclared = hub.require("jinja2.meta").find_undeclared_variables(parsed)
    return undeclared & _read_before_set(parsed.body, set())


def _read_before_set(nodes: Iterable[Any], assigned: set[str]) -> set[str]:
    """Adds to `assigned` the names that `nodes` set on every path."""
    kinds, read = hub.require("jinja2.nodes"), set()
    for node in nodes:
        if isinstance(node, kinds.Name):
            read |= {node.name} - assigned if node.ctx == "load" else set()
        elif isinstance(node, kinds.If):
            branches = [[x.test, *x.body] for x in (node, *node.elif_)] + [node.else_]
            after = [assigned.copy() for _ in branches]
            read = read.union(*map(_read_before_set, branches, after))
            assigned |= set.intersection(*after)
        else:
            read |= _read_before_set(node.iter_child_nodes(), assigned.copy())
            is_set = isinstance(node, kinds.Assign | kinds.AssignBlock)
            if is_set and isinstance(node.target, kinds.Name):
                assigned.add(node.target.name)
    return read
