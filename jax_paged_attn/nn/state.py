"""Converts a model's state between its layout without a mesh and its layout on its mesh."""

from typing import Any

import jax
import numpy as np
from flax import nnx

from jax_paged_attn.common import checks
from jax_paged_attn.nn.parallel import placements
from jax_paged_attn.nn.placement import Placement
from jax_paged_attn.sharding.transfers import put, to_host


def gather_state(model: nnx.Module) -> nnx.State:
    """The state that the same model has without a mesh, with its parameters as NumPy arrays.

    It is the form to save, since it suits any mesh or none. On several hosts, all must call it.
    """
    _check_model(model)
    placed, state = placements(model), nnx.state(nnx.clone(model))
    for path, variable in nnx.to_flat_state(state):
        if isinstance(variable, nnx.Param):
            variable.set_value(whole(variable[...], placed.get(path)))
    return state


def whole(param: jax.Array, placement: Placement | None) -> np.ndarray:
    """A parameter on the host, as it is without a mesh."""
    x = to_host(param)
    return x if placement is None or x.shape == placement.plain_shape else placement.plain(x)


def place_state(model: nnx.Module, state: nnx.State) -> nnx.State:
    """The inverse of `gather_state`, for all or part of a state. Pass it to `nnx.update`.

    The model may be an abstract one, from `nnx.eval_shape`.
    """
    _check_model(model)
    checks.instance("state", state, nnx.State)
    placed, own = placements(model), dict(nnx.to_flat_state(nnx.state(model)))
    result: list[Any] = []
    for path, variable in nnx.to_flat_state(state):
        name, value = ".".join(map(str, path)), variable[...]
        if path not in own:
            raise ValueError(f"state has {name}, which the model lacks")
        now, placement = own[path].get_value(), placed.get(path)
        if placement and placement.parts and value.ndim == now.ndim - 1:
            value = placement.arranged(to_host(value))
        if value.shape != now.shape:
            raise ValueError(
                f"state has {name} as {list(variable[...].shape)}, which does not give the model's "
                f"{list(now.shape)}"
            )
        sharding = now.sharding
        # An adapter that was added to a sharded model is on no device in particular.
        if placed and not (isinstance(now, jax.Array) and now.committed):
            mesh, spec = next(iter(placed.values())).mesh_axis.mesh, []
            if placement:
                spec = [None] * (now.ndim - len(placement.shape)) + list(placement.spec)
            sharding = jax.NamedSharding(mesh, jax.P(*spec))
        result.append((path, variable.replace(put(value, sharding) if sharding else value)))
    return nnx.from_flat_state(result)


def _check_model(model: Any) -> None:
    """Refuses a state given as the model: it has no placements, so would come back unchanged."""
    if not any(isinstance(node, nnx.Module) for _, node in nnx.iter_graph(model)):
        raise TypeError(f"model must be an nnx.Module, got {type(model).__name__}")
