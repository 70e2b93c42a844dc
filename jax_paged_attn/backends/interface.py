"""The interface that every backend implements."""

import abc
from typing import Any, ClassVar

import jax
from jaxtyping import Array, Float

from jax_paged_attn.backends.call import Call
from jax_paged_attn.backends.target import Target
from jax_paged_attn.common import checks
from pallas_kernels.pages import PageFormat, Pair, scatter

Result = tuple[Float[Array, "T Hq Dv"], Float[Array, "T Hq"] | None]


class Backend(abc.ABC):
    """An implementation of `paged_attention`.

    `batch.mode` chooses among `mixed`, `decode` and `extend`; only `extend`, which takes any
    batch, is required. Each is traced under `jit` and returns `(out, lse)`, with `out` in
    `call.result_dtype`. `lse` may be None unless `call.return_lse`. Padding rows may hold anything.

    An instance is a static argument of `jit`, so make subclasses frozen dataclasses.
    """

    name: ClassVar[str] = "custom"
    # Those of `Call.options` that it applies. A call with any other is refused for it.
    supported_options: ClassVar[frozenset[str]] = frozenset()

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

    @property
    def _is_ours(self) -> bool:
        """Whether its attention is all this package's, and so knows about meshes."""
        methods = self.extend, self.decode, self.mixed
        return all(getattr(x, "__module__", "").startswith("jax_paged_attn.") for x in methods)

    def _settled(self, result: Any) -> Any:
        """A jitted operation's result, once it is safe to hand to the caller."""
        return result

    def _write(
        self, pools: Pair, rows: Pair, slots: jax.Array, form: PageFormat, target: Target
    ) -> Pair:
        return scatter(pools, rows, slots)
