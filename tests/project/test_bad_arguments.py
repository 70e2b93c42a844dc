"""No public function, class or method accepts an unknown keyword or a wrong container."""

import functools
import inspect
import random
import re
import string

import numpy as np
import pytest

import jax_paged_attn as jpa
from tests import ROOT
from tests.support.public_calls import GROUPS, RECORDS, each_group, public_names

SEED = 0
CONTAINERS = {
    "dict": dict.fromkeys,
    "set": set,
    "frozenset": frozenset,
    "keys": lambda items: dict.fromkeys(items).keys(),
    "generator": lambda items: (item for item in items),
    "str": lambda items: "".join(map(str, items)),
    "bytes": lambda items: bytes(abs(x) if isinstance(x, int) else 1 for x in items),
    "bytearray": lambda items: bytearray(abs(x) if isinstance(x, int) else 1 for x in items),
}
SCALARS = {"int", "float", "bool", "str"}  # Where one of these belongs, so is a list wrong.
UNORDERED = {"set", "frozenset", "keys", "generator"}
# The containers that are right for an argument, by its name or by its function's and its own.
RIGHT = {
    **dict.fromkeys(["eos_token_ids", "stop_token_ids", "allowed_token_ids"], UNORDERED),
    "stop": UNORDERED | {"str"},
    **dict.fromkeys(["head_axis", "data_axis", "cache_salt", "revision"], frozenset({"str"})),
    **dict.fromkeys(["name_or_folder", "folder", "compilation_cache_dir"], frozenset({"str"})),
    **dict.fromkeys(["prompts", "contexts", "continuations"], frozenset({"keys", "generator"})),
    **{
        f"{kind}.score.{name}": {"keys", "generator", "str"}
        for kind in ("LLM", "AsyncLLM")
        for name in ("contexts", "continuations")
    },
    "regex": {"str"},
    "json_schema": {"dict"},
    "logit_bias": {"dict"},
    **{
        f"{kind}.{method}.prompts": {"keys", "generator", "str"}
        for kind in ("LLM", "AsyncLLM")
        for method in ("generate", "stream")
    },
    **{name: {"dict"} for name in ("cache_options", "chat_template_kwargs", "rope_scaling")},
    "encoder_cache_options": {"dict"},
    **{f"make_step().{tree}": {"dict"} for tree in ("state", "caches")},
    "Engine.update_weights.state": {"dict"},
}
HOOKS = {"linen.PagedAttention.setup"}  # For Flax to call.
HOOKS |= {name for name in public_names() if name.split(".")[0].endswith("Model")}  # Protocols.
# For dispatch to call, with a result of any type.
HOOKS |= {name for name in public_names() if name.endswith(".synchronize")}
# Keywords of other libraries, which someone may well bring.
FOREIGN = "causal", "softmax_scale", "block_table", "max_new_tokens", "torch_dtype", "do_sample"


def refusal_fault(call, name, value):
    """What is wrong with how the call takes `name=value`, if anything."""
    try:
        call(**{name: value})
    except (TypeError, ValueError) as error:
        # Python does not name the keyword given to a class with no fields.
        spellings = name, name.removeprefix("sampling_"), "takes no arguments"
        is_named = any(spelling in str(error) for spelling in spellings)
        return None if is_named else f"is not named in {error!r:.200}"
    except Exception as error:
        return f"raises {error!r:.200}"
    return "is accepted"


def unknown_keywords(known, rng):
    typos = [name + rng.choice("xz") for name in rng.sample(sorted(known), min(len(known), 2))]
    return [*FOREIGN, *typos, "".join(rng.choices(string.ascii_lowercase, k=8))]


def contents(valid, rng):
    """For a container: nothing, small numbers, and what would be right if it were a list."""
    yield []
    yield rng.sample(range(3), rng.randint(1, 2))
    if isinstance(valid, int):
        yield [valid]
    if isinstance(valid, list) and not isinstance(valid[0], dict):
        yield [tuple(x) if isinstance(x, list) else x for x in valid]


def wrong_values(row, name, parameter, valid, rng):
    annotation = inspect.formatannotation(parameter.annotation).strip("'")
    kinds = dict(CONTAINERS)
    if set(annotation.split(" | ")) - {"None"} <= SCALARS:
        kinds |= {"list": list, "tuple": tuple, "array": np.array}
    right = RIGHT.get(f"{row}.{name}") or RIGHT.get(name, ())
    for items in contents(valid, rng):
        yield from (make(items) for kind, make in kinds.items() if kind not in right)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """A name that got past the checks must not be looked up on the Hub."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.slow
def test_every_public_name_has_a_call():
    rows = {name for group in GROUPS for name in group()} - {"make_step()"}
    assert rows | RECORDS == set(public_names()) - HOOKS


def test_every_name_in_the_api_page_is_public():
    page = (ROOT / "docs/api.md").read_text()
    called = set(re.findall(r"^\| `([\w.]+)\(", page, re.M))
    classes = {"batch": "Batch", "cache": "KVCache", "pages": "PageAllocator"}
    classes["state"] = "StateCache"
    named = {re.sub(r"^\w+(?=\.)", lambda m: classes.get(m[0], m[0]), x) for x in called}
    assert len(named) > 30
    assert named - set(public_names()) == set()


@each_group
def test_no_unknown_keyword_is_accepted(group):
    faults = []
    for row, call in group().items():
        call()  # Or else each refusal could be of something else.
        for name in unknown_keywords(call.parameters, random.Random(f"{SEED} {row}")):
            if fault := refusal_fault(call, name, 1):
                faults.append(f"{row}({name}=1) {fault}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("row", sorted(RECORDS))
def test_no_record_accepts_an_unknown_field(row):
    kind = functools.reduce(getattr, row.split("."), jpa)
    fields = dict.fromkeys(inspect.signature(kind).parameters)
    for name in unknown_keywords(fields, random.Random(f"{SEED} {row}")):
        assert refusal_fault(functools.partial(kind, **fields), name, 1) is None


@each_group
@pytest.mark.filterwarnings("ignore:Python iterable type")
@pytest.mark.parametrize("draws", [2, pytest.param(None, id="all", marks=pytest.mark.exhaustive)])
@pytest.mark.cases(slow="operations")
def test_no_wrong_container_is_accepted(group, draws):
    faults = {}
    for row, call in group().items():
        for name, parameter in call.parameters.items():
            rng, valid = random.Random(f"{SEED} {row} {name}"), call.arguments.get(name)
            values = list(wrong_values(row, name, parameter, valid, rng))
            for value in rng.sample(values, draws) if draws else values:
                if fault := refusal_fault(call, name, value):
                    faults.setdefault((row, name), f"{row}({name}={value!r}) {fault}")
    assert not faults, "\n".join(faults.values())
