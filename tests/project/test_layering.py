"""Imports point down the layout, with no cycle, and private jax stays in the compat modules."""

import ast
import functools
import graphlib
import sys

import pytest

from tests import ROOT

pytestmark = pytest.mark.every_jax

# From the top down. A module may import from its own entry and from the lines below its own.
LAYERS = [
    "jax_paged_attn.__main__",
    "jax_paged_attn.cli",
    "jax_paged_attn",
    "jax_paged_attn.diagnostics jax_paged_attn.integrations",
    "jax_paged_attn.serving",
    "jax_paged_attn.models jax_paged_attn.linen",
    "jax_paged_attn.nn",
    "jax_paged_attn.transform",
    "jax_paged_attn.comparison",
    "jax_paged_attn.ops jax_paged_attn.masks",
    "jax_paged_attn.backends",
    "jax_paged_attn.options",
    "jax_paged_attn.allocator",
    "jax_paged_attn.cache",
    "jax_paged_attn.batch",
    "jax_paged_attn.sharding",
    "jax_paged_attn.common",
    "pallas_kernels.tpu pallas_kernels.gpu pallas_kernels.xla",
    "pallas_kernels",
]
DEPTHS = {entry: depth for depth, line in enumerate(LAYERS) for entry in line.split()}
COMPAT = {"jax_paged_attn.common.compat", "pallas_kernels.compat"}


@functools.cache
def modules():
    """The syntax tree of each of the two packages' modules, by its dotted name."""
    paths = [*ROOT.glob("jax_paged_attn/**/*.py"), *ROOT.glob("pallas_kernels/**/*.py")]
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
            path.read_text()
        )
        for path in paths
    }


def imports(tree):
    """`(local name, dotted name)` for all that is imported, in functions and under `if` too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"the import on line {node.lineno} is relative"
            yield from ((x.asname or x.name, f"{node.module}.{x.name}") for x in node.names)


def longest_prefix(dotted, among):
    while dotted and dotted not in among:
        dotted = dotted.rpartition(".")[0]
    return dotted


@functools.cache
def import_graph():
    """For each module, those of ours that it imports."""
    return {
        name: {longest_prefix(dotted, modules()) for _, dotted in imports(tree)} - {""}
        for name, tree in modules().items()
    }


def private_jax(tree):
    """The dotted names that reach something private in jax through an import."""
    imported = dict(imports(tree))
    used = list(imported.values())
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            used.append(f"{imported.get(first, first)}.{rest}")
    return {
        dotted
        for dotted in used
        if dotted.startswith(("jax.", "jaxlib."))
        and any(part.startswith("_") and not part.endswith("__") for part in dotted.split("."))
    }


def test_there_is_no_import_cycle():
    try:
        graphlib.TopologicalSorter(import_graph()).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_every_folder_and_top_level_module_has_a_layer():
    top_level = {".".join(name.split(".")[:2]) for name in modules()}
    assert {name for name in top_level if name.startswith("jax_paged_attn")} <= DEPTHS.keys()
    assert DEPTHS.keys() <= modules().keys()


def test_imports_point_down():
    def is_allowed(importer, imported):
        upper, lower = (longest_prefix(name, DEPTHS) for name in (importer, imported))
        return upper == lower or DEPTHS[upper] < DEPTHS[lower]

    edges = [(name, other) for name, others in import_graph().items() for other in others]
    assert (
        "jax_paged_attn.backends.mosaic_tpu",
        "pallas_kernels.tpu.decode",
    ) in edges  # A lazy one.
    assert sorted(edge for edge in edges if not is_allowed(*edge)) == []


def test_the_kernels_import_only_jax():
    packages = {
        dotted.partition(".")[0]
        for name, tree in modules().items()
        if name.startswith("pallas_kernels")
        for _, dotted in imports(tree)
    }
    # jax brings NumPy, and jaxtyping only annotates shapes.
    with_jax = {"jax", "jaxlib", "numpy"}
    assert packages - sys.stdlib_module_names == {"pallas_kernels", "jaxtyping", *with_jax}


@pytest.mark.parametrize(
    ("source", "is_private"),
    [
        ("from jax._src import core", True),
        ("def f():\n import jax._src.core", True),
        ("import jax.numpy as jnp\njnp._hidden()", True),
        ("from jax.experimental import pallas as pl\npl.core._hidden", True),
        ("import jax\njax.__version__, tile._replace()", False),
    ],
)
def test_private_jax_is_recognised(source, is_private):
    assert bool(private_jax(ast.parse(source))) == is_private


def test_private_jax_is_only_in_the_compat_modules():
    found = {name: private_jax(tree) for name, tree in modules().items() if name not in COMPAT}
    assert {name: uses for name, uses in found.items() if uses} == {}
