"""Every option of attention, declared once.

A declaration is a key of one of the `TypedDict`s below: its type, which editors and mypy read, and
an `Option`, which says how it is checked and what shape it has. The operations' and layers'
keywords, the fields of `Call`, the names in `supported_options` and the sharding of an array over
a mesh all follow from it. docs/architecture.md has the recipe for adding one.
"""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_paged_attn.batch import Batch
from jax_paged_attn.common import checks, compat
from jax_paged_attn.common.keywords import Keyword, declared_in, did_you_mean
from jax_paged_attn.common.limits import MAX_KV_LEN
from pallas_kernels import mods
from pallas_kernels.variant import At, Window

Axis = Literal["rows", "heads", "keys", "top_k"]
PerHead = ArrayLike | Sequence[float] | None


class Sizes(NamedTuple):
    """What an option is checked against."""

    heads: int  # Query heads.
    batch: Batch | None  # None while a layer is being built.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Option(Keyword):
    """An option is off while it has its `default`, and is then not checked.

    Attributes:
        check: `check(name, value, sizes)` returns what a backend gets, or raises an error that
            names the option. It is None where an operation makes the value itself.
        axes: Of an array, which may be traced. Its "heads" are sharded over a mesh.
        is_function: Whether it is a function, whose closed-over arrays may be traced. An option
            that is neither an array nor a function is static.
        by_position: Whether it reads positions, and so cannot go with a batch's own `positions=`.
        needs: Another option, without which it means nothing.
        stored_as: Another option, of which it is a second spelling. `check` converts it.
        needs_support: Whether a backend must list it in `supported_options` to be given it.
    """

    check: Callable[[str, Any, Sizes], Any] | None = None
    axes: tuple[Axis, ...] | None = None
    is_function: bool = False
    by_position: bool = False
    needs: str | None = None
    stored_as: str | None = None
    needs_support: bool = True

    @property
    def is_static(self) -> bool:
        return self.axes is None and not self.is_function


# The checks that the declarations name.


def _flag(name: str, value: Any, _: Sizes) -> bool:
    return checks.flag(name, value)


def _positive(name: str, value: Any, _: Sizes) -> float:
    if isinstance(value, numbers.Real) and value <= 0:
        raise ValueError(f"{name} must be positive, got {value}; None switches it off")
    return checks.positive_number(name, value)


def _per_head(name: str, value: Any, sizes: Sizes) -> Any:
    return checks.per_head(name, value, sizes.heads)


def _logit_per_head(name: str, value: Any, sizes: Sizes) -> Any:
    return checks.per_head(name, value, sizes.heads, allow=-np.inf)


def _scales(name: str, value: Any, sizes: Sizes) -> Any:
    return checks.scales(name, value, sizes.heads)


def _stored_dtype(name: str, value: Any, _: Sizes) -> jnp.dtype:
    return checks.stored_dtype(name, value)


def _precision(name: str, value: Any, _: Sizes) -> lax.Precision:
    try:
        return lax.Precision(value)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a lax.Precision or its name, got {value!r}") from None


def _sliding_window(name: str, value: Any, sizes: Sizes) -> Window | None:
    return _window(name, _at_least(name, value, 1) - 1, sizes)


def _window(name: str, value: Any, _: Sizes) -> Window | None:
    """As `(left, right)`, or None if neither side is bounded."""
    sides = value if isinstance(value, tuple | list) else [value] * 2
    if len(sides) != 2:
        raise ValueError(f"{name} must be (left, right), got {value!r}")
    left, right = (
        None if side is None or _at_least(name, side, 0) >= MAX_KV_LEN else int(side)
        for side in sides
    )
    return None if left is right is None else (left, right)


def _at_least(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, numbers.Integral) and int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}; None switches it off")
    return checks.integer(name, value, minimum)


def _mask(name: str, mask: Any, sizes: Sizes) -> Any:
    assert sizes.batch is not None
    tokens = sizes.batch.max_tokens
    if not isinstance(mask, jax.Array | jax.ShapeDtypeStruct):
        mask = checks.as_array(name, mask, "booleans")
    if mask.dtype != bool:
        raise TypeError(f"{name} must hold booleans, got {mask.dtype}; numbers go in bias")
    if mask.ndim != 2 or mask.shape[0] != tokens:
        raise ValueError(f"{name} must have shape [tokens={tokens}, keys], got {list(mask.shape)}")
    check_width(name, mask.shape[1], sizes.batch)
    return mask


def _bias(name: str, bias: Any, sizes: Sizes) -> Any:
    assert sizes.batch is not None
    heads = 1 if getattr(bias, "shape", ())[1:2] == (1,) else sizes.heads
    checks.float_array(name, bias, tokens=sizes.batch.max_tokens, heads=heads, keys=None)
    check_width(name, bias.shape[2], sizes.batch)
    return bias


def _score_mod(name: str, mod: Any, sizes: Sizes) -> Any:
    return _mod(name, mod, sizes, takes_scores=True)


def _mod(name: str, mod: Any, sizes: Sizes, *, takes_scores: bool = False) -> Any:
    """For a call, as a `Partial` whose leaves are the traced arrays that it closes over."""
    if not callable(mod):
        raise TypeError(f"{name} must be a function, got {mod!r}")
    if sizes.batch is None:
        return mod
    traced = mods.trace(mod, takes_scores=takes_scores)
    results, block = traced.out_avals, traced.in_avals[0].shape
    kind, wanted = (jnp.number, "scores") if takes_scores else (jnp.bool_, "booleans")
    if len(results) != 1 or not jnp.issubdtype(results[0].dtype, kind):
        raise TypeError(f"{name} must return one array of {wanted}, got {results}")
    if results[0].shape not in ((), block):
        raise ValueError(f"{name} must be elementwise, but made {results[0].shape} of {block}")
    if checks.is_concrete(traced.consts):
        return jax.tree_util.Partial(mod)
    with compat.without_vma_checks():  # It will run with them off too.
        return mods.with_arrays_as_leaves(mod, takes_scores=takes_scores)


# The declarations.


class LayerOptions(TypedDict, total=False):
    """The options that do not depend on the batch, so that a layer can be built with them."""

    is_causal: Annotated[
        bool,
        Option(
            "Whether a query sees only the keys up to its own position.",
            default=True,
            check=_flag,
            needs_support=False,
        ),
    ]
    sliding_window: Annotated[
        int | None,
        Option(
            "`W` means `local_window_size=(W - 1, W - 1)`: `W` keys, when causal.",
            check=_sliding_window,
            by_position=True,
            stored_as="local_window_size",
        ),
    ]
    local_window_size: Annotated[
        Window | list[int] | list[int | None] | int | None,
        Option(
            "How many keys a query sees to its left and to its right. Pages behind the window are "
            "never read, and may be -1 in the table.",
            check=_window,
            by_position=True,
        ),
    ]
    logits_soft_cap: Annotated[
        float | None, Option("Scores become `cap * tanh(score / cap)`.", check=_positive)
    ]
    alibi_slopes: Annotated[
        PerHead,
        Option(
            "`[Hq]`. Scores fall by a head's slope times the distance to the key.",
            check=_per_head,
            axes=("heads",),
            by_position=True,
        ),
    ]
    sqrt_alibi: Annotated[
        bool,
        Option(
            "Whether ALiBi takes the square root of the distance.",
            default=False,
            check=_flag,
            needs="alibi_slopes",
        ),
    ]
    score_mod: Annotated[
        Callable[[jax.Array, At], jax.Array] | None,
        Option(
            "`score_mod(scores, at)` changes the scores, last of all. It is elementwise, and reads "
            "`at.seq`, `at.head`, `at.q_pos` and `at.kv_pos`. A new function compiles anew.",
            check=_score_mod,
            is_function=True,
            by_position=True,
        ),
    ]
    mask_mod: Annotated[
        Callable[[At], jax.Array] | None,
        Option(
            "`mask_mod(at)` is true for the keys that are seen.",
            check=_mod,
            is_function=True,
            by_position=True,
        ),
    ]


class Options(LayerOptions, total=False):
    """The options of any call, with a cache or without."""

    sinks: Annotated[
        PerHead,
        Option(
            "`[Hq]`. A logit that joins each softmax's normaliser, and has no value.",
            check=_logit_per_head,
            axes=("heads",),
        ),
    ]
    mask: Annotated[
        ArrayLike | Sequence[Sequence[bool]] | None,
        Option(
            "`bool[T, keys]`: which keys each row sees, by position. It must cover the longest "
            "sequence; under `jit`, keys past its end are hidden.",
            check=_mask,
            axes=("rows", "keys"),
        ),
    ]
    bias: Annotated[
        jax.Array | np.ndarray | None,
        Option(
            "`[T, Hq or 1, keys]`, added to the scores after the cap. Its width is as `mask`'s.",
            check=_bias,
            axes=("rows", "heads", "keys"),
        ),
    ]
    precision: Annotated[
        lax.Precision | str | None,
        Option(
            'Of float32 matmuls; `"highest"` by default.', check=_precision, needs_support=False
        ),
    ]


class CacheOptions(Options, total=False):
    """The options of a call over a cache."""

    q_scale: Annotated[
        PerHead,
        Option(
            "A scalar or `[Hq]` that `q` is multiplied by. `q` may be 8-bit, as a cache may.",
            check=_scales,
            axes=("heads",),
        ),
    ]
    output_scale: Annotated[
        PerHead | Literal["per_token"],
        Option(
            'A scalar or `[Hq]` that the output is divided by. With `"per_token"` each token takes '
            "the scale that fits it into an 8-bit `out_dtype`, and the output is the pair "
            "`(values, f32[T] scales)`.",
            check=_scales,
            axes=("heads",),
        ),
    ]
    out_dtype: Annotated[
        DTypeLike | None,
        Option(
            "What the output is rounded and saturated to; it may be 8-bit. By default `q`'s dtype; "
            "for an 8-bit `q`, the cache's, or bfloat16 if that is 8-bit too.",
            check=_stored_dtype,
            needs_support=False,  # The rounding is done after the backend.
        ),
    ]


class _SetByOperations(TypedDict, total=False):
    """Fields of `Call` that one operation, or dispatch, fills in."""

    dropout_rate: Annotated[float | None, Option("From `ragged_attention`.")]
    dropout_seeds: Annotated[
        jax.Array | None, Option("From its `dropout_rng`.", axes=("heads",), needs_support=False)
    ]
    indices: Annotated[
        jax.Array | None,
        Option("From `mla_attention`: the only positions a row sees.", axes=("rows", "top_k")),
    ]
    head_ids: Annotated[
        jax.Array | None,
        Option(
            "What mods see as `at.head`, where a device has a shard of the heads.",
            axes=("heads",),
            needs_support=False,
        ),
    ]


def _options_in(typed_dict: type) -> dict[str, Option]:
    return {name: option for name, (_, option) in declared_in(typed_dict).items()}


KEYWORDS = _options_in(CacheOptions)
CACHE_ONLY = frozenset(KEYWORDS) - frozenset(_options_in(Options))
# What a `Call` and a layer hold: every option but the second spellings.
FIELDS = {
    name: option
    for name, option in (KEYWORDS | _options_in(_SetByOperations)).items()
    if option.stored_as is None
}
LAYER_FIELDS = {name: FIELDS[name] for name in _options_in(LayerOptions) if name in FIELDS}
# Arguments that go beside the options, and so are worth suggesting for a misspelt one.
_OTHER_ARGUMENTS = "scale", "return_lse", "layer", "implementation"


def check_options(sizes: Sizes, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are on, as fields of a `Call`."""
    fields, spelt_as = {}, dict[str, str]()
    for name, value in given.items():
        if (option := KEYWORDS.get(name)) is None:
            hint = did_you_mean(name, (*KEYWORDS, *_OTHER_ARGUMENTS))
            raise TypeError(f"{name} is not an option of attention{hint}")
        if value is option.default or option.check is None:
            continue
        field = option.stored_as or name
        if (other := spelt_as.setdefault(field, name)) != name:
            raise ValueError(f"give {other if name == field else name} or {field}, not both")
        if (checked := option.check(name, value, sizes)) is not option.default:
            fields[field] = checked
    if sizes.batch is None:  # A layer's call may still add what is missing.
        return fields
    for name in (spelt_as[field] for field in fields):
        option = KEYWORDS[name]
        if option.needs is not None and option.needs not in fields:
            raise ValueError(f"{name} needs {option.needs}")
        if option.by_position and sizes.batch._custom_positions:
            raise ValueError(
                f"{name} goes by the order of the rows, but the batch has positions=; "
                "use mask or bias"
            )
    return fields


def check_layer_options(heads: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """A layer's attributes. Arrays become tuples: part of its definition, and not of its state."""
    fields = check_options(Sizes(heads, None), given)
    for name in [name for name in fields if FIELDS[name].axes is not None]:
        if not checks.is_concrete(fields[name]):
            raise TypeError(f"{name} is traced, but a layer's are static: make them outside jit")
        fields[name] = tuple(fields[name].tolist())
    return {name: option.default for name, option in LAYER_FIELDS.items()} | fields


def overridden(own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A layer's `own` keywords under those `given` to a call, in either spelling."""
    respelt = {KEYWORDS[name].stored_as for name in given if name in KEYWORDS}
    return {name: value for name, value in own.items() if name not in respelt} | dict(given)


def having_axis(axis: Axis) -> dict[str, int]:
    """The array options that have this axis, and where in their shape it is."""
    return {
        name: option.axes.index(axis)
        for name, option in FIELDS.items()
        if option.axes is not None and axis in option.axes
    }


def check_dropout_rate(rate: Any) -> float | None:
    """None for a rate of 0."""
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real):
        raise TypeError(f"dropout_rate must be a Python number, got {rate!r}")
    if not 0 <= float(rate) < 1:
        raise ValueError(f"dropout_rate must be at least 0 and below 1, got {rate}")
    return float(rate) or None


def check_width(name: str, width: int, batch: Batch) -> None:
    """An array with an entry for each key position covers the longest sequence with queries."""
    longest = 1
    if checks.is_concrete(batch.cu_q_lens, batch.kv_lens):
        active = np.diff(np.asarray(batch.cu_q_lens)) > 0
        longest = np.asarray(batch.kv_lens)[active].max(initial=0)
    if width < max(longest, 1):
        raise ValueError(f"{name} covers {width} keys, but the batch needs {max(longest, 1)}")
