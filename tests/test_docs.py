"""The manual's examples run, and its API page lists what the package exports."""

import re
from pathlib import Path

import pytest

import jax_paged_attn as jpa

ROOT = Path(__file__).parent.parent
EXAMPLES = [
    pytest.param(
        code, id=f"{page.stem}-{i}", marks=[pytest.mark.slow] if "jpa.LLM(" in code else []
    )
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for i, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_runs(code):
    exec(code, {"__name__": __name__})


def test_every_export_is_on_the_api_page():
    page = (ROOT / "docs/api.md").read_text()
    names = [*jpa.__all__]
    for module in "backends", "diagnostics", "linen", "masks", "models", "nn":
        names += [f"{module}.{name}" for name in getattr(jpa, module).__all__]
    assert [name for name in names if f"`{name}" not in page] == []
