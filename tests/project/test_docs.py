"""The manual's examples run, and its tables say what the package exports and accepts."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa
from tests import ROOT
from tests.support.options import EIGHT_BIT, draw_all
from tests.support.scenario import Shapes


def marks(page, code):
    if "jpa.LLM(" in code or "load_whisper(" in code:
        # Each of these compiles a real model, so CI runs only the README's.
        tier = pytest.mark.slow if page.stem == "README" else pytest.mark.exhaustive
        return [tier, pytest.mark.optimized]
    if "jpa.paged(" in code:  # Each compiles an engine's steps.
        return [pytest.mark.slow if page.stem == "README" else pytest.mark.exhaustive]
    return [] if page.stem in ("README", "concepts", "layers") else [pytest.mark.slow]


EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{i}", marks=marks(page, code))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for i, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
]


@pytest.mark.parametrize("code", EXAMPLES)
@pytest.mark.cases(slow="layers-[1-9]")
def test_example_runs(code):
    exec(code, {"__name__": __name__})


def test_every_export_is_on_the_api_page():
    page = (ROOT / "docs/api.md").read_text()
    names = [*jpa.__all__]
    for module in "backends", "diagnostics", "linen", "masks", "models", "nn":
        names += [f"{module}.{name}" for name in getattr(jpa, module).__all__]
    assert [name for name in names if f"`{name}" not in page] == []


def test_the_map_lists_each_module_under_its_folder():
    page, listed = (ROOT / "docs/architecture.md").read_text(), set()
    tables = re.findall(r"^\| In `(\w+/)`.*\n.*\n((?:\|.*\n)+)", page, re.M)
    for package, rows in tables:
        for first, files in re.findall(r"^\|(.*?)\|.*?\|(.*)\|$", rows, re.M):
            folder, *others = names = re.findall("`(.*?)`", first)
            inside = [folder + name for name in re.findall("`(.*?)`", files)]
            listed |= {package + name for name in (inside + others if inside else names)}
    paths = (path for package, _ in tables for path in (ROOT / package).rglob("*.py"))
    modules = {str(path.relative_to(ROOT).with_suffix("")) for path in paths}
    assert len(tables) == 2
    assert listed == {module for module in modules if not module.endswith("__init__")}


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                path,
                anchor,
            )


def supports(backend, heads=2, dim=64, page=16, q="bfloat16", kv=None, call=None, **options):
    scales = {"k_scale": 1, "v_scale": 1} if kv == "int8" else {}
    sizes = {"num_pages": 2, "page_size": page, "num_kv_heads": 1, "head_dim": dim}
    cache = jax.eval_shape(lambda: jpa.KVCache.create(**sizes, dtype=kv or q, **scales))
    batch = jpa.Batch.create([3], [3], [[0]], page_size=page)
    x, call = jax.ShapeDtypeStruct((3, heads, dim), q), call or jpa.paged_attention
    try:
        jax.eval_shape(lambda *x: call(*x, implementation=backend, **options), x, cache, batch)
    except NotImplementedError:
        return False
    return True


def invariant(*operands, implementation):
    if not hasattr(implementation, "batch_invariant"):
        raise NotImplementedError
    backend = dataclasses.replace(implementation, batch_invariant=True)
    return jpa.paged_attention(*operands, implementation=backend)


def training(q, _, batch, **options):
    options |= {"dropout_rate": 0.5, "dropout_rng": jax.random.key(0)}
    return jax.grad(lambda x: jpa.ragged_attention(x, x, x, batch, **options).sum())(q)


def paged_gradient(q, *rest, **options):
    return jax.grad(lambda x: jpa.paged_attention(x, *rest, **options).sum())(q)


def latent(q, _, batch, latent_dim=512, **options):
    cache = jpa.LatentCache.create(num_pages=2, page_size=16, latent_dim=latent_dim, rope_dim=64)
    q_latent = jnp.zeros((*q.shape[:2], latent_dim), q.dtype)
    return jpa.mla_attention(q_latent, q, cache, batch, scale=1, **options)


DRAWN = [
    "sliding",
    "cap",
    "sqrt alibi",
    "sinks",
    "mask",
    "bias",
    "score_mod",
    "mask_mod",
    "non-causal",
]
EVERY_OPTION = draw_all(DRAWN, np.random.default_rng(0), Shapes(2, 1, max_tokens=3))
# For each row of the support table, the calls that it describes.
SUPPORT = {
    "bfloat16": [{}],
    "float16": [{"q": "float16"}],
    "float32": [{"q": "float32"}],
    "float32 `q` on a bfloat16 cache": [{"q": "float32", "kv": "bfloat16"}],
    "Caches of `float8_e4m3fn`, `float8_e5m2`, `int8`": [{"kv": kv} for kv in EIGHT_BIT],
    "8-bit `q` and output": [
        {"q": "int8", "kv": "int8", "q_scale": 1, "output_scale": 1, "out_dtype": "int8"}
    ],
    "Heads of 64, 80, 96, 128, 192, 256": [{"dim": dim} for dim in (80, 96, 128, 192, 256)],
    "Other head sizes": [{"dim": 72}],
    "Pages that are no multiple of 16": [{"page": 8}],
    "Any ratio of query to KV heads": [{"heads": 7}],
    "Non-causal, windows, soft cap, ALiBi, sinks, `mask`, `bias`, mods": [EVERY_OPTION],
    "Mods that close over arrays, or use other primitives": [
        {"score_mod": lambda s, at: s + jnp.asarray([1.0, 2.0])[at.head]},
        {"score_mod": lambda s, at: jnp.log1p(s)},
    ],
    "`shared_prefix_attention`": [{"call": jpa.shared_prefix_attention, "prefix_len": 2}],
    "`ragged_attention`, with dropout and gradients": [{"call": training}],
    "`mla_attention`, at [the kernels' widths](mla.md#limits)": [{"call": latent}],
    "`mla_attention` at other widths, or with `indices`": [
        {"call": latent, "latent_dim": 96},
        {"call": latent, "indices": np.zeros((3, 2), int)},
    ],
    "Gradients of `paged_attention`": [{"call": paged_gradient}],
    "`batch_invariant=True`": [{"call": invariant}],
}


@pytest.mark.parametrize("backend", ["mosaic_tpu", "mosaic_gpu", "xla", "reference"], indirect=True)
@pytest.mark.cases(slow="xla|mosaic")
def test_the_support_table_says_what_the_backends_accept(backend):
    table = re.search(r"^\| Feature .*?\n\n", (ROOT / "docs/backends.md").read_text(), re.M | re.S)
    head, _, *rows = (line.strip("| ").split(" | ") for line in table[0].strip().splitlines())
    column = head.index(f"`{backend.name}`")
    found = {
        label: {"yes" if supports(backend, **call) else "no" for call in calls}
        for label, calls in SUPPORT.items()
    }
    assert found == {row[0]: {row[column]} for row in rows}
