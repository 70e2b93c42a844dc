"""Noticing a mod that changes after its call, before a backward pass or a served step traces it."""

from collections.abc import Mapping
from typing import Any

import jax
from jax.tree_util import Partial

from jax_paged_attn.common.modes import standard_modes
from pallas_kernels import mods

CURE = "bind a loop's variable where the mod is made, as in lambda at, w=w: ..."


class ModWatch:
    """Takes the mods by their options' names. One with arrays as leaves is a jaxpr, and fixed."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._mods = {
            name: mod
            for name, mod in given.items()
            if mod is not None and not (isinstance(mod, Partial) and jax.tree.leaves(mod))
        }
        self._at_the_call = self._fingerprints()

    def changed(self) -> str | None:
        """The name of one that no longer computes what it did."""
        now = self._fingerprints()
        return next((name for name in now if now[name] != self._at_the_call[name]), None)

    @standard_modes()
    def _fingerprints(self) -> dict[str, tuple[Any, ...]]:
        return {
            name: mods.fingerprint(mod, takes_scores=name == "score_mod")
            for name, mod in self._mods.items()
        }
