"""Noticing that a model was changed, quickly enough to do at every step."""

import itertools
import operator
import weakref
from typing import Any

from flax import nnx


class AttributeWatch:
    """Compares every attribute of every module by identity, and so errs towards a change.

    It does not look inside a `Variable`, and does not keep the model alive.
    """

    def __init__(self, model: nnx.Module) -> None:
        nodes = [node for _, node in nnx.iter_graph(model) if node is not model]
        self._modules = [node for node in nodes if isinstance(node, nnx.Pytree)]
        self._containers = [node for node in nodes if isinstance(node, list)]
        self._containers += [node.values() for node in nodes if isinstance(node, dict)]  # type: ignore[misc]
        self._seen = self._attributes(model)
        held = self._modules, self._containers, self._seen
        self._model = weakref.ref(model, lambda _: [parts.clear() for parts in held])

    @property
    def model(self) -> Any:
        """None once it is gone."""
        return self._model()

    def touched(self) -> bool:
        if (model := self.model) is None:
            return False
        now = self._attributes(model)
        return len(now) != len(self._seen) or any(map(operator.is_not, now, self._seen))

    def _attributes(self, model: nnx.Module) -> list[Any]:
        by_module = map(dict.values, map(vars, [model, *self._modules]))
        return list(itertools.chain(*by_module, *self._containers))


class EvalModes:
    """The modules that an engine has seen in evaluation mode, in which it keeps them.

    `model.train()` is meant for the trainer, and must not turn dropout on in its rollouts.
    """

    def __init__(self, model: nnx.Module, before: "EvalModes | None") -> None:
        earlier = before._flags if before else {}
        # By the module's id and the flag's name: its path, and the module, to keep the id taken.
        self._flags: dict[tuple[int, str], tuple[Any, Any]] = {
            (id(node), flag): (path, None if node is model else node)
            for path, node in nnx.iter_graph(model)
            for flag in ("deterministic", "use_running_average")
            if isinstance(node, nnx.Module)
            and (vars(node).get(flag) is True or (id(node), flag) in earlier)
        }

    def apply(self, copy: nnx.Module) -> None:
        nodes = dict(nnx.iter_graph(copy)) if self._flags else {}
        for (_, flag), (path, _) in self._flags.items():
            setattr(nodes[path], flag, True)
