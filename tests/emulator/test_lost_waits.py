"""Each kind of wait and fence is taken out of the real kernels, and the emulator must notice."""

import copy
import functools
import re

import numpy as np
import pytest

from tests.backends.test_conformance import LONG, conforms
from tests.conftest import make_backend
from tests.emulator.backend import recording_launches
from tests.emulator.fault import Fault
from tests.emulator.instructions import decode

pytestmark = [pytest.mark.slow, pytest.mark.gpu_compiler]

# An opcode's start, and what is reported without it.
HOPPER = {
    "bar.sync": "race",
    "fence.mbarrier_init": "no fence.mbarrier_init",
    "fence.proxy.async": "no proxy fence",
    "mbarrier.arrive": "deadlock|too many bytes",
    "mbarrier.try_wait": "race|too many arrivals",
    "setmaxnreg.dec": "deadlock: .*setmaxnreg.inc",
    "wgmma.fence": "no wgmma.fence",
    "wgmma.commit_group": "accumulator .* is read before",
    "wgmma.wait_group": "accumulator .* is read before",
}
AMPERE = {
    "bar.sync": "race",
    "cp.async.commit_group": "race: .* cp_async",
    "cp.async.wait_group": "race: .* cp_async",
}
KINDS = {"sm_90a": HOPPER, "sm_89": AMPERE}


@functools.cache
def launches(chip):
    """Prefill and decode, each with a tile that is longer than the ring and ends in stale keys."""
    with recording_launches() as recorded:
        conforms(make_backend(f"emulated-{chip}"), LONG, [(70, 700), (1, 1000)])
    assert len(recorded) == 3
    return recorded[:2]  # The merge has no shared memory.


def without(kernel, is_lost):
    def replaced(instruction, execute):
        if not is_lost(instruction):
            return instruction, execute
        if "try_wait" in instruction.opcode:  # It succeeds at once.
            return instruction._replace(operands=(instruction.operands[0], "1")), decode("mov.pred")
        return instruction, lambda *_: None

    changed = copy.copy(kernel)
    changed.steps = [replaced(*step) for step in kernel.steps]
    return changed


@pytest.mark.parametrize(("chip", "kind"), [(chip, kind) for chip in KINDS for kind in KINDS[chip]])
def test_a_lost_kind_is_reported(chip, kind):
    having = [x for x in launches(chip) if any(i.opcode.startswith(kind) for i, _ in x[0].steps)]
    assert having
    for kernel, *operands in having:
        with pytest.raises(Fault, match=KINDS[chip][kind]):
            without(kernel, lambda x: x.opcode.startswith(kind)).run(*operands)


@pytest.mark.parametrize("chip", KINDS)
def test_those_are_all_the_kinds(chip):
    opcodes = {x.opcode for kernel, *_ in launches(chip) for x, _ in kernel.steps}
    ordering = {x for x in opcodes if re.search(r"^bar|wait|fence|commit|arrive", x)}
    assert {x for x in ordering if not x.startswith(tuple(KINDS[chip]))} == set()


@pytest.mark.parametrize("chip", KINDS)
def test_each_wait_and_proxy_fence_in_the_source_is_needed(chip):
    """So the waits for Q, for a block, for a free slot and for a turn are each checked alone."""
    for kernel, *operands in launches(chip):
        places = {
            (x.opcode, x.source) for x, _ in kernel.steps if re.search("wait|proxy", x.opcode)
        }
        assert places
        for place in places:
            with pytest.raises(Fault):
                without(kernel, lambda x, at=place: (x.opcode, x.source) == at).run(*operands)
                print("nothing was reported without", place)


def test_the_order_of_the_warpgroups_changes_no_bit():
    kernel, *operands = launches("sm_90a")[0]
    assert kernel.launch.threads == 3 * 128
    first, *others = (kernel.run(*operands, seed=seed) for seed in range(4))
    for other in others:
        for x, y in zip(first, other, strict=True):
            np.testing.assert_array_equal(x.view(np.uint8), y.view(np.uint8))
