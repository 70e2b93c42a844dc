"""Code and saved state from the release keep working. `tests/data/make_released.py` recorded it."""

import ast
import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa
from tests import DATA
from tests.support import released

pytestmark = pytest.mark.every_jax

RELEASE = json.loads((DATA / "released.json").read_text())
POSITIONAL = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"


def decoded(stored):
    return np.reshape(stored["values"], stored["shape"]).astype(jnp.dtype(stored["dtype"]))


def assert_matches(x, stored, tolerance=1e-4):
    assert (str(x.dtype), list(x.shape)) == (stored["dtype"], stored["shape"])
    np.testing.assert_allclose(np.float64(x), np.float64(decoded(stored)), tolerance, tolerance)


def broken_calls(old, new):
    """How a call that suited the parameters `old` could fail with `new`, or mean something else."""
    by_name = {name: (kind, default) for name, kind, default in new}
    positions = [name for name, kind, _ in new if kind in POSITIONAL]
    for position, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            continue
        if name not in by_name:
            yield f"{name} is gone"
        elif kind in POSITIONAL and positions[position : position + 1] != [name]:
            yield f"{name} is no longer argument {position}"
        elif by_name[name][0] == "POSITIONAL_ONLY" != kind:
            yield f"{name} is no longer a keyword"
        elif default not in (None, by_name[name][1]):
            yield f"{name} defaults to {by_name[name][1]}, not {default}"
    old_names = {name for name, *_ in old}
    for name, (kind, default) in by_name.items():
        if name not in old_names and default is None and not kind.startswith("VAR_"):
            yield f"{name} is new and required"


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (lambda a, b=1, new=0, *, c=2: 0, None),
        (lambda a, b=1: 0, "c is gone"),
        (lambda a, new=0, b=1, *, c=2: 0, "b is no longer argument 1"),
        (lambda a, /, b=1, *, c=2: 0, "a is no longer a keyword"),
        (lambda a, b=1, *, c=3: 0, "c defaults to 3, not 2"),
        (lambda a, b=1, *, c=2, new: 0, "new is new and required"),
    ],
)
def test_a_breaking_change_to_a_signature_is_noticed(changed, complaint):
    old = released.parameters(lambda a, b=1, *, c=2: 0)
    assert next(broken_calls(old, released.parameters(changed)), None) == complaint


def test_every_name_is_still_there():
    assert RELEASE["names"].keys() - dict(released.public_objects()).keys() == set()


def test_every_signature_still_takes_the_same_calls():
    today = dict(released.public_objects())
    broken = [
        f"{name}: {how}"
        for name, old in RELEASE["names"].items()
        if old is not None
        for how in broken_calls(old, released.parameters(today[name]))
    ]
    assert broken == []


@pytest.mark.parametrize(
    "name", ["paged_attention", "shared_prefix_attention", "ragged_attention", "mla_attention"]
)
def test_each_operation_takes_every_option_with_the_same_default(name):
    """A signature cannot show this of the options that go through `**options`."""
    defaults = {
        option: ast.literal_eval(default)
        for option, _, default in RELEASE["names"]["paged_attention"]
        if default is not None
    }
    q, cache, batch = released.operands()
    if name == "ragged_attention":
        del defaults["layer"], defaults["q_scale"], defaults["output_scale"], defaults["out_dtype"]
        operation = functools.partial(jpa.ragged_attention, q, q, q, batch)
    elif name == "mla_attention":
        del defaults["scale"]
        latents = jpa.LatentCache.create(num_pages=3, page_size=2, latent_dim=4, rope_dim=4)
        operation = functools.partial(jpa.mla_attention, q, q, latents, batch, scale=1.0)
    else:
        prefix_len = [0] if name == "shared_prefix_attention" else []
        operation = functools.partial(getattr(jpa, name), q, cache, batch, *prefix_len)
    spelt_out, left_out = (
        jax.make_jaxpr(functools.partial(operation, **x))() for x in (defaults, {})
    )
    assert str(spelt_out) == str(left_out)


@pytest.mark.parametrize("name", RELEASE["options"])
def test_options_mean_the_same(name):
    assert_matches(released.attention_with(name), RELEASE["options"][name])


@pytest.mark.parametrize("command", RELEASE["flags"])
def test_the_command_takes_the_same_flags(command):
    then, today = RELEASE["flags"][command], released.command_flags()[command]
    for flag, old in then.items():
        assert today[flag] | {"choices": None} == old | {"choices": None}, flag
        if today[flag]["choices"] is not None:
            assert old["choices"] and set(old["choices"]) <= set(today[flag]["choices"]), flag
    assert [flag for flag in today.keys() - then.keys() if today[flag]["required"]] == []


@pytest.mark.parametrize("name", RELEASE["models"])
def test_saved_parameters_load_and_give_the_same_output(name):
    stored = RELEASE["models"][name]
    params = {path: decoded(x) for path, x in stored["parameters"].items()}
    then, today = (
        {path: (x.shape, x.dtype) for path, x in tree.items()}
        for tree in (params, released.abstract_parameters(name))
    )
    assert today == then
    assert_matches(released.model_output(name, params), stored["output"])


@pytest.mark.parametrize("name", RELEASE["caches"])
def test_a_write_gives_the_same_pages(name):
    stored = RELEASE["caches"][name]["pages"]
    for pages, old in zip(released.written_pages(name), stored, strict=True):
        assert_matches(pages, old, tolerance=0)


@pytest.mark.parametrize("name", RELEASE["caches"])
def test_saved_pages_load_and_give_the_same_attention(name):
    stored = RELEASE["caches"][name]
    pages = [decoded(x) for x in stored["pages"]]
    assert_matches(released.attention_over(name, pages), stored["output"])


@dataclasses.dataclass(frozen=True)
class SmallBlocksForDecode(jpa.backends.Backend):
    """The example in the release's docs/backends.md."""

    name = "small_blocks"
    supported_options = frozenset({"local_window_size", "sinks"})

    def unsupported(self, call):
        return None if call.is_causal else "it is causal only"

    def extend(self, call):
        return jpa.backends.XLA().extend(call)

    def decode(self, call):
        return jpa.backends.XLA(block_kv=64).decode(call)


@dataclasses.dataclass(frozen=True)
class Dense(SmallBlocksForDecode):
    """Does its own arithmetic on what those docs say a `Call` has. Its padding rows are NaN."""

    def extend(self, call):
        batch, (left, _) = call.batch, call.local_window_size
        k, v = jax.vmap(call.gather)(batch.seq_ids)
        distance = batch.positions[:, None, None] - jnp.arange(k.shape[1])
        scores = call.scale * jnp.einsum(
            "thd,tkd->thk", call.q, k[:, :, 0], precision=call.precision
        )
        scores = jnp.where((distance >= 0) & (distance <= left), scores, -jnp.inf)
        lse = jnp.logaddexp(jax.nn.logsumexp(scores, axis=-1), call.sinks)
        weights = jnp.exp(scores - lse[..., None])
        out = jnp.einsum("thk,tkd->thd", weights, v[:, :, 0], precision=call.precision)
        out = jnp.where(batch.token_mask[:, None, None], out, jnp.nan)
        return out.astype(call.result_dtype), lse if call.return_lse else None


@pytest.mark.parametrize(
    ("backend", "mode"), [(SmallBlocksForDecode(), "decode"), (Dense(), "mixed")], ids=repr
)
def test_a_backend_written_for_the_release_serves(backend, mode):
    q, cache, _ = released.operands()
    q_lens = [1, 1] if mode == "decode" else [3, 1]
    batch = jpa.Batch.create(q_lens, [3, 2], [[2, 0], [1]], page_size=2, max_tokens=5, mode=mode)

    def step(implementation):
        written = jpa.write_kv(cache, q[:, :1], q[:, 1:], batch, implementation=implementation)
        options = {"sliding_window": 2, "sinks": [0.5, -1], "return_lse": True}
        return jpa.paged_attention(q, written, batch, implementation=implementation, **options)

    for got, want in zip(step(backend), step("reference"), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"is_causal": False}, "it is causal only"), ({"logits_soft_cap": 5.0}, "logits_soft_cap")],
)
def test_a_backend_written_for_the_release_refuses(options, reason):
    with pytest.raises(NotImplementedError, match=reason):
        jpa.paged_attention(*released.operands(), implementation=SmallBlocksForDecode(), **options)
