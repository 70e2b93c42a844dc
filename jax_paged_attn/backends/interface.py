"""`Backend`: all that dispatch knows of an implementation."""

import abc
import dataclasses
import warnings
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import jax

from jax_paged_attn.backends.call import Call, WriteCall
from jax_paged_attn.backends.gradients import (
    Gradients,
    MissingGradientError,
    Result,
    check_backward_arguments,
    differentiable_arrays,
    with_arrays,
)
from jax_paged_attn.backends.target import Target
from jax_paged_attn.common import checks
from pallas_kernels.pages import PageFormat, Pair, scatter

# From the pools, `(q, k, v)`, RoPE's `(cos, sin)` and the slots, to the rotated Q and the pools.
RopeWriter = Callable[[Pair, Any, Pair, jax.Array], tuple[jax.Array, Pair]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a backend promises of its `extend`, `decode` and `mixed`. Each may safely be left out.

    Attributes:
        zeroes_padding: Padding rows come back as 0, with an LSE of -inf. Otherwise dispatch makes
            them so, in one more pass over the output.
        no_collectives: It works on one device's arrays alone. Inside a user's `shard_map` it is
            then traced as if there were no mesh, so its loops and kernels need not say which axes
            their values vary over.
        refuses_up_front: `unsupported` gives every reason to refuse. `check_backend` then takes an
            error while tracing for a fault, and not for a case to skip.
    """

    zeroes_padding: bool = False
    no_collectives: bool = False
    refuses_up_front: bool = False

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            checks.flag(field.name, getattr(self, field.name))


class Backend(abc.ABC):
    """An implementation of attention and of the cache's write. Only `extend` is required.

    `batch.mode` chooses among `mixed`, `decode` and `extend`. Each is traced under `jit` and
    returns `(out, lse)`, with `out` in `call.result_dtype`. `lse` may be None unless
    `call.return_lse`. Padding rows may hold anything.

    An instance is a static argument of `jit`, so make subclasses frozen dataclasses.

    What a class says of a method holds only for that method. So a subclass that overrides
    `extend`, `decode` or `mixed` inherits neither `capabilities` nor `launch_key`; one that
    overrides `write` or `backward` does not inherit `why_scatter` or `why_xla_backward`; and one
    that overrides `extend` is differentiated by JAX, and falls back on its parent's `backward`,
    with a warning, only if JAX cannot. It may declare any of these again.

    Attributes:
        name: For messages, and its key in `explain`.
        supported_options: Those of `Call.options` that it applies. It is refused any other.
        capabilities: Its promises, which save dispatch some work.
        differentiable: Whether JAX may try to differentiate `paged_attention` on it. If not, a
            gradient is refused with a clear error.
    """

    name: ClassVar[str] = "custom"
    supported_options: ClassVar[frozenset[str]] = frozenset()
    capabilities: ClassVar[Capabilities] = Capabilities()
    differentiable: ClassVar[bool] = True

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        attention = "extend", "decode", "mixed"
        for claim, about, default in (
            ("capabilities", attention, Backend.capabilities),
            ("launch_key", attention, Backend.launch_key),
            ("why_xla_backward", ("backward",), _differentiates_in_its_own_way),
            ("_reads_packed", (*attention, "backward"), Backend._reads_packed),
            ("backward", ("extend",), _backward_after_override(cls.backward)),
            ("why_scatter", ("write",), _writes_in_its_own_way),
            ("_rope_writer", ("write",), Backend._rope_writer),
        ):
            # A default that is set needlessly would hide a claim further along a subclass's MRO.
            if getattr(cls, claim) is not default and _is_outdated(cls, claim, about):
                setattr(cls, claim, default)
        if not isinstance(cls.capabilities, property):
            checks.instance("capabilities", cls.capabilities, Capabilities)

    def unsupported(self, call: Call) -> str | None:
        """Why this backend cannot serve the call, or None if it can."""
        checks.instance("call", call, Call)
        return None

    @abc.abstractmethod
    def extend(self, call: Call) -> Result:
        """Attention for any batch, without setting one-query sequences apart."""

    def decode(self, call: Call) -> Result:
        """Attention for a batch in which no sequence has more than one query."""
        return self.extend(call)

    def mixed(self, call: Call) -> Result:
        """Attention for any batch, with each sequence on the kernel that suits it."""
        return self.extend(call)

    def backward(self, call: Call, result: Pair, cotangents: Pair) -> Gradients:
        """The gradients of `extend`, for `ragged_attention`. By default JAX differentiates it.

        Args:
            call: As `extend` was given it.
            result: Its `(out, lse)`. The LSE is always there.
            cotangents: Those of `out` and of `lse`.

        Returns:
            The gradient for `"q"`; for `"k"` and `"v"`, shaped as the pools of `call.raw_pages()`;
            and for each option in use that is a floating-point array, under its name. That for a
            `"score_mod"` is a list, for the floating-point leaves of `call.score_mod`.
        """
        check_backward_arguments(call, result, cotangents)

        def attend(arrays: Gradients) -> Result:
            changed = with_arrays(call, arrays).replace(return_lse=True, needs_backward=True)
            out, lse = self.extend(changed)
            return out, lse

        _, pull_back = jax.vjp(attend, differentiable_arrays(call))
        return pull_back(tuple(cotangents))[0]

    def why_xla_backward(self, call: Call) -> str | None:
        """For `explain`: why this call's gradients are left to XLA, or None if they are not."""
        checks.instance("call", call, Call)
        return "it has no backward kernels"

    def _reads_packed(self, call: Call) -> bool:
        """Whether both passes of this `ragged_attention` can do with `Call.first_keys`."""
        return False

    def write(self, call: WriteCall) -> Pair:
        """The two pools with each row in its slot. By default, by XLA's scatter."""
        checks.instance("call", call, WriteCall)
        return scatter(call.pools, call.rows, call.slots)

    def why_scatter(self, call: WriteCall) -> str | None:
        """For `explain`: why `write` takes XLA's scatter for this call, or None if it does not."""
        checks.instance("call", call, WriteCall)
        return "it has no write kernel"

    def _rope_writer(self, form: PageFormat, target: Target, rows: int) -> RopeWriter | None:
        """A kernel that applies RoPE to Q and K and then does as `write` does, if there is one."""
        return None

    def launch_key(self, call: Call) -> Hashable:
        """Equal for two calls with the same options only if they run the same kernels.

        An engine's warm-up checks one call for each key. By default each size of batch has its own.
        """
        checks.instance("call", call, Call)
        return call.q.shape[0], call.batch.max_seqs

    def synchronize(self, result: Any) -> Any:
        """Gets each operation's result outside its `jit`, and may wait for it before the caller."""
        return result


def has_own_backward(backend: Backend) -> bool:
    """Without one, JAX differentiates `extend` in place: no second pass, and forward mode works."""
    return type(backend).backward is not Backend.backward


def _is_outdated(cls: type, claim: str, about: tuple[str, ...]) -> bool:
    """Whether one of the methods was overridden after the claim about them was last made."""
    for ancestor in cls.__mro__:
        if claim in vars(ancestor):
            return False
        if any(method in vars(ancestor) for method in about):
            return True
    return False


def _backward_after_override(inherited: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """An override of `extend` may change the result, and then only its own derivative is right."""
    if inherited is Backend.backward:
        return inherited

    def backward(self: Backend, call: Call, result: Pair, cotangents: Pair) -> Gradients:
        try:
            return Backend.backward(self, call, result, cotangents)
        except MissingGradientError:
            raise
        except (ValueError, NotImplementedError):  # It has a kernel, a callback or a `while_loop`.
            warnings.warn(
                f"JAX cannot differentiate {type(self).__name__}.extend, so its parent's backward "
                "is used, which is right only if the override changes no result; define backward",
                stacklevel=2,
            )
            return inherited(self, call, result, cotangents)

    return backward


def _differentiates_in_its_own_way(self: Backend, call: Call) -> str | None:
    return None


def _writes_in_its_own_way(self: Backend, call: WriteCall) -> str | None:
    return None
