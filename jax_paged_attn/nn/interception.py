"""Support for qwix, the LoRA and quantization library, with the private qwix names it needs.

qwix patches JAX's matmuls while one method of a model runs. It takes a matmul's module from the
nearest `self` on the stack, and its weight from that module's parameters, by identity or else by
shape. A weight that is sliced or rearranged first is not found, and so is not adapted.
"""

import functools
import importlib
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from flax import nnx

Function = TypeVar("Function", bound=Callable[..., Any])
_PATCHES = "qwix._src.interception"


def is_active() -> bool:
    """Whether qwix is intercepting this thread's matmuls."""
    if _PATCHES not in sys.modules:
        return False
    manager = sys.modules[_PATCHES].interception_manager
    active = manager.disable_interception()
    manager.enable_interception(active)
    return bool(active)


def has_rule(op: str) -> bool:
    """Whether a qwix rule covers `op` in the module whose method is running."""
    return is_active() and importlib.import_module("qwix.pallas").get_current_rule(op) is not None


def shielded(function: Function) -> Function:
    """Hides `function` from qwix. This is for matmuls that have no weight to adapt.

    qwix would mistake an operand for any parameter of the same shape. And its changes to a jitted
    function would stay in JAX's trace cache, and reach models that do not use qwix.
    """
    return sys.modules[_PATCHES].disable_interceptions(function) if is_active() else function


def keeps_adapters(method: Function) -> Function:
    """Runs a module's method under its qwix rules, whichever method qwix was applied to."""

    @functools.wraps(method)
    def adapted(self: nnx.Module, *args: Any, **options: Any) -> Any:
        if not hasattr(self, "qwix_path") or is_active():
            return method(self, *args, **options)
        if (provider := getattr(self, "_qwix_provider", None)) is not None:
            intercept = sys.modules["qwix._src.model"]._apply_interceptors
            return intercept(method, provider, lambda y: y)(self, *args, **options)
        if any(is_adapter(path[-1]) for path, _ in nnx.to_flat_state(nnx.state(self))):
            raise left_out(f"{type(self).__name__}.{method.__name__}")
        return method(self, *args, **options)

    return cast(Function, adapted)


def is_being_adapted(module: nnx.Module) -> bool:
    """Whether this is the one call in which qwix adds its parameters to `module`."""
    return getattr(module, "disable_quant_stats_update", False)


def lora_scale(model: nnx.Module, module: Any) -> float:
    """The factor on the product of `module`'s qwix adapters, which only `model`'s rules hold."""
    path = "/".join(map(str, module.qwix_path))
    for rule in getattr(getattr(model, "_qwix_provider", None), "_rules", ()):
        covers_matmul = not rule.op_names or "dot_general" in rule.op_names
        if covers_matmul and re.fullmatch(rule.module_path, path):
            return rule.alpha / rule.rank
    raise NotImplementedError(
        f"{path} has qwix adapters, but their alpha is unknown; apply qwix to the "
        f"{type(model).__name__} itself"
    )


def is_adapter(name: Any) -> bool:
    return str(name).endswith("_lora_a")


def left_out(name: str) -> ValueError:
    return ValueError(
        f"{name} would leave out its qwix adapters, which act only inside the methods that qwix "
        "was applied to; call it from one of those, or add its caller to qwix's methods="
    )
