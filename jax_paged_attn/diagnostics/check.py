"""A backend compared with the reference, on this device."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jax_paged_attn.backends.interface import Backend
from jax_paged_attn.backends.selection import (
    BY_NAME,
    KERNELS_FOR,
    Implementation,
    named_backend,
    select,
)
from jax_paged_attn.backends.target import find_target
from jax_paged_attn.backends.xla import XLA
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.comparison.compare import compare
from jax_paged_attn.comparison.data import ANY_JUNK
from jax_paged_attn.diagnostics.cases import CASES, COMBINED_CASES, Case
from jax_paged_attn.diagnostics.gradients import compare_gradients, why_no_gradients

# A backend that lacks one of these skips the whole case, which would check nothing without it.
_OPTIONS_THAT_ARE_A_CASE = frozenset({"latent", "indices"})


class Finding(NamedTuple):
    case: str
    backend: str  # The one that ran it.
    error: float  # The worst error divided by its tolerance. Above 1, or NaN, is a mismatch.

    @property
    def passed(self) -> bool:
        return self.error <= 1


class Skipped(NamedTuple):
    """A case, or some of its options, that a backend does not take and so was not checked on."""

    case: str
    backend: str
    reason: str


class Run(NamedTuple):
    case: Case
    backend: Backend


def check(
    implementation: Implementation = None, *, on_skip: Callable[[Skipped], None] | None = None
) -> Iterator[Finding]:
    """Runs every kernel and option on awkward batches, with NaN wherever nothing may be read.

    Args:
        implementation: A backend or its name, which never falls back. With None, a case that this
            device's kernels refuse runs on `xla`, as the call itself would.
        on_skip: Called for each case that the backend refuses. By default one warning lists them.

    Yields:
        A finding for each case that ran.

    Raises:
        NotImplementedError: If the backend takes no case at all.
    """
    if on_skip is not None and not callable(on_skip):
        raise TypeError(f"on_skip must be a function, got {on_skip!r}")
    return _findings(named_backend(implementation), on_skip)


def _findings(
    implementation: Backend | None, on_skip: Callable[[Skipped], None] | None
) -> Iterator[Finding]:
    skipped: list[Skipped] = []
    for step in plan(implementation):
        outcome = run(*step) if isinstance(step, Run) else step
        if isinstance(outcome, Finding):
            yield outcome
        else:
            (on_skip or skipped.append)(outcome)
    if skipped:
        cases = "; ".join(f"{x.case} ({x.reason})" for x in skipped)
        warnings.warn(f"{skipped[0].backend} was not checked on: {cases}", stacklevel=2)


@standard_modes()
def plan(implementation: Implementation) -> list[Run | Skipped]:
    """For each case, which backends refuse it and which runs it. Nothing is compiled."""
    if (asked := named_backend(implementation)) is not None:
        candidates = [asked]
    else:
        kernels = KERNELS_FOR.get(find_target().platform)
        candidates = [BY_NAME["xla"]] if kernels is None else [kernels, BY_NAME["xla"]]
    first, *fallbacks = candidates
    # `XLA` itself has the same code for every case, so fewer and fuller cases cover it.
    cases = COMBINED_CASES if type(first) is XLA else CASES
    steps = [step for case in cases for step in _assign(case, candidates)]
    if any(isinstance(step, Run) and step.backend.name == first.name for step in steps):
        return steps
    reason = next(step.reason for step in steps if isinstance(step, Skipped))
    if not fallbacks:
        raise NotImplementedError(f"{first.name} cannot serve any case of the check: {reason}")
    return [Skipped("every case", first.name, reason), *plan(*fallbacks)]


def _assign(case: Case, candidates: list[Backend]) -> Iterator[Run | Skipped]:
    for backend in candidates:
        own = case
        lacking = sorted(set(case.options) - backend.supported_options)
        if lacking and _OPTIONS_THAT_ARE_A_CASE.isdisjoint(lacking):
            names = ", ".join(lacking)
            yield Skipped(case.name, backend.name, f"its supported_options lack {names}")
            own = dataclasses.replace(case.without(lacking), name=f"{case.name}, without {names}")
        if case.batch_invariant and _has_batch_invariant(backend):
            backend = dataclasses.replace(backend, batch_invariant=True)  # type: ignore[type-var]
        if reason := _refusal(backend, own):
            yield Skipped(own.name, backend.name, reason)
        else:
            yield Run(own, backend)
            return


@standard_modes()
def run(case: Case, backend: Backend) -> Finding | Skipped:
    try:
        if case.gradients:
            error = compare_gradients(backend, case)
        else:
            error = compare(backend, case.call(), case.lengths, ANY_JUNK, q_dtype=case.q_dtype)
    except NotImplementedError as refusal:
        if backend.capabilities.refuses_up_front:  # It accepted the call, so this is a fault.
            raise
        return Skipped(case.name, backend.name, str(refusal) or repr(refusal))
    return Finding(case.name, backend.name, error)


def _has_batch_invariant(backend: Backend) -> bool:
    return "batch_invariant" in getattr(backend, "__dataclass_fields__", ())


def _refusal(backend: Backend, case: Case) -> str | None:
    if case.batch_invariant and not _has_batch_invariant(backend):
        return "it has no batch_invariant setting"
    try:
        select(backend, case.call())
    except NotImplementedError as refusal:
        return str(refusal).removeprefix(f"{backend.name} cannot serve this call: ")
    return why_no_gradients(backend, case) if case.gradients else None
