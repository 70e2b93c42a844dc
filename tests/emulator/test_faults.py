"""The emulator's reports, on small programs of PTX. These need no compiler."""

import jax
import numpy as np
import pytest

from tests.emulator.fault import Fault
from tests.emulator.grid import Kernel
from tests.emulator.launch import Launch, TensorMap
from tests.emulator.memory import buffer_address

INPUT = np.arange(256, dtype=np.uint32)
# %r0 is the thread's number. %rd1, %rd2 and %rd3 are its own words of the input, the output and
# shared memory, %rd4 is an mbarrier's place, and %p0 is true for thread 0.
FRAME = """
.visible .entry k()
{
    .reg .pred %p<9>;
    .reg .b32 %r<99>;
    .reg .b64 %rd<9>;
    mov.u32 %r0, %tid.x;
    setp.eq.b32 %p0, %r0, 0;
    mul.wide.u32 %rd0, %r0, 4;
    add.s64 %rd1, k_param_0, %rd0;
    add.s64 %rd2, k_param_1, %rd0;
    add.s64 %rd3, __dynamic_shmem__0, %rd0;
    add.s64 %rd4, __dynamic_shmem__0, 4096;
    BODY
    ret;
$L__func_end0:
}
"""
DESCRIPTOR = 64  # Of the input, in boxes of 32 words.
NEW_MBARRIER = """
    @%p0 mbarrier.init.shared.b64 [%rd4], 1; fence.mbarrier_init.release.cluster; bar.sync 0;
"""
ARRIVE = "@%p0 mbarrier.arrive.shared.b64 _, [%rd4];"
WAIT = "mbarrier.try_wait.parity.shared.b64 %p1, [%rd4], {};".format
TMA = (
    "@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%rd4], {bytes};"
    "@%p0 cp.async.bulk.tensor.1d.shared::cta.global.mbarrier::complete_tx::bytes"
    " [%rd3+{to}], [k_param_2, {{{start}}}], [%rd4];"
).format
WGMMA = """
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16
        {%r1,%r2,%r3,%r4}, {%r5,%r6,%r7,%r8}, 0x4000000000000040, 1, 1, 1, 0;
    wgmma.commit_group.sync.aligned;
"""
WGMMA_WAIT = "wgmma.wait_group.sync.aligned {};".format


def run(body, threads=128, blocks=1):
    tensor = TensorMap(buffer_address(0), 4, shape=[1024], strides=[1], box=[128], swizzle=16)
    parameters = [buffer_address(0), buffer_address(1), DESCRIPTOR]
    launch = Launch((blocks, 1, 1), threads, 4104, parameters, {DESCRIPTOR: tensor})
    out_type = jax.ShapeDtypeStruct((threads,), np.uint32)
    return Kernel(FRAME.replace("BODY", body), launch).run([INPUT], [out_type])[0]


def test_lanes_part_at_a_branch_and_meet_again():
    """Each thread adds up the numbers below its own."""
    body = """
        mov.b32 %r1, 0; mov.b32 %r2, 0;
    AGAIN:
        setp.ge.s32 %p1, %r1, %r0; @%p1 bra DONE;
        add.s32 %r2, %r2, %r1; add.s32 %r1, %r1, 1; bra.uni AGAIN;
    DONE:
        bar.sync 0; st.global.b32 [%rd2], %r2;
    """
    assert run(body).tolist() == [sum(range(n)) for n in range(128)]


def test_a_barrier_passes_values_between_warpgroups():
    body = """
        st.shared.b32 [%rd3], %r0; bar.sync 0;
        xor.b64 %rd5, %rd3, 512; ld.shared.b32 %r1, [%rd5]; st.global.b32 [%rd2], %r1;
    """
    assert run(body, threads=256).tolist() == [n ^ 128 for n in range(256)]
    with pytest.raises(Fault, match=r"race: .* by warp \d is not ordered after .* by warp \d"):
        run(body.replace("bar.sync 0;", "bar.sync 1, 128;"), threads=256)


def test_tma_lands_its_box_and_unwritten_memory_is_poison():
    copy = NEW_MBARRIER + TMA(bytes=128, to=0, start=64) + WAIT(0)
    out = run(copy + "ld.shared.b32 %r1, [%rd3]; st.global.b32 [%rd2], %r1;")
    assert out.tolist() == [*range(64, 96), *[2**32 - 1] * 96]


def test_a_wait_returns_only_the_groups_that_it_covers():
    first_of_two = WGMMA + WGMMA.replace("%r", "%r1") + WGMMA_WAIT(1)
    run(first_of_two + "mov.b32 %r9, %r1;" + WGMMA_WAIT(0))
    with pytest.raises(Fault, match="the accumulator %r11 is read before the wait"):
        run(first_of_two + "mov.b32 %r9, %r11;" + WGMMA_WAIT(0))


FAULTS = {
    "out of bounds: bytes 516 to 1024 of operand 0": "ld.global.b32 %r1, [%rd1+516];",
    "out of bounds: bytes -4 to 504 of operand 1": "st.global.b32 [%rd2+-4], %r0;",
    "out of bounds: an address in no operand": "ld.global.b32 %r1, [%rd0];",
    "out of bounds: .* of shared memory": "ld.shared.b32 %r1, [%rd3+3600];",
    "out of bounds: a TMA box": NEW_MBARRIER + TMA(bytes=128, to=0, start=228),
    "a store to operand 0, an input": "st.global.b32 [%rd1], %r0;",
    "misaligned access of 8 bytes to operand 0": "ld.global.v2.b32 {%r1, %r2}, [%rd1];",
    "misaligned access of 16 bytes to shared": (
        "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [%rd3];"
    ),
    "misaligned TMA copy": NEW_MBARRIER + TMA(bytes=128, to=64, start=0),
    "race: a write .* by warp 0 is not ordered after a read by warp 1": (
        "ld.shared.b32 %r1, [%rd3]; st.shared.b32 [%rd3+4], %r0;"
    ),
    "race: a write .* after a write by warp 1": (
        "st.shared.b32 [%rd3], %r0; st.shared.b32 [%rd3+4], %r0;"
    ),
    "race: two warps store to one word": "st.shared.b32 [%rd4], %r0;",
    "race: a read .* by a TMA load or an mbarrier": NEW_MBARRIER + "ld.shared.b32 %r1, [%rd4];",
    "race: an mbarrier may complete again": NEW_MBARRIER + ARRIVE + WAIT(0) + ARRIVE + WAIT(1),
    "wait 1 saw phase 2": NEW_MBARRIER + ARRIVE + ARRIVE + WAIT(1),
    "too many arrivals": NEW_MBARRIER + "mbarrier.arrive.shared.b64 _, [%rd4];",
    "deadlock: mbarrier.try_wait": NEW_MBARRIER + TMA(bytes=256, to=0, start=0) + WAIT(0),
    "deadlock: bar.sync": "bar.sync 1, 256;",
    "ends with an mbarrier's phase unawaited": NEW_MBARRIER + TMA(bytes=128, to=0, start=0),
    "only some of the warpgroup's lanes": "@!%p0 bar.sync 0;",
    "the accumulator %r1 is read before": WGMMA + "add.f32 %r9, %r1, %r1;" + WGMMA_WAIT(0),
    "%r5 is overwritten before": WGMMA + "mov.b32 %r5, 0;" + WGMMA_WAIT(0),
    "a write .* after a read by warp .'s wgmma": WGMMA + "st.shared.b32 [%rd3], %r0;",
    "ends with a wgmma in flight": WGMMA,
    "no wgmma.fence": WGMMA + WGMMA_WAIT(0) + WGMMA.replace("wgmma.fence.sync.aligned;", ""),
    "race: another warp": "st.global.b32 [k_param_1], %r0;",
    r"race: another warp .*\(ld": "st.global.b32 [%rd2], %r0; ld.global.b32 %r1, [k_param_1];",
    r"only some of a warp's lanes .*cp.async.wait": "@%p0 cp.async.wait_group 0;",
    r"only some of a warp's lanes .*cp.async.commit": "@%p0 cp.async.commit_group;",
    r"only some of a warp's lanes .*fence.proxy": "@%p0 fence.proxy.async;",
    r"only some of a warp's lanes .*bra.uni": "@%p0 bra.uni END; END:",
    "a warp's first lane": "@!%p0 cp.async.bulk.wait_group 0;",
}


@pytest.mark.parametrize("report", FAULTS)
def test_it_reports(report):
    with pytest.raises(Fault, match=report):
        run(FAULTS[report])


def test_two_thread_blocks_may_not_store_the_same_bytes():
    with pytest.raises(Fault, match=r"or thread block .* of block \(1, 0, 0\)"):
        run("st.global.b32 [%rd2], %r0;", blocks=2)


def test_warpgroups_cannot_take_more_registers_than_were_given_up():
    body = """
        setp.lt.u32 %p1, %r0, 256;
        @%p1 setmaxnreg.inc.sync.aligned.u32 {}; @!%p1 setmaxnreg.dec.sync.aligned.u32 40;
    """
    run(body.format(232), threads=384)
    with pytest.raises(Fault, match=r"deadlock: setmaxnreg\.inc"):
        run(body.format(240), threads=384)


def test_warpgroups_must_agree_on_a_barriers_size():
    body = "setp.lt.u32 %p1, %r0, 128; @%p1 bar.sync 1, 256; @!%p1 bar.sync 1, 384;"
    with pytest.raises(Fault, match="disagree on the size"):
        run(body, threads=256)


@pytest.mark.parametrize(
    "unknown",
    ["ret; atom.add.u32 %r1, [%rd2], 1;", "add.sat.s32 %r1, %r0, 1;", "mov.u32 %r1, %clock;"],
)
def test_what_it_does_not_know_is_an_error(unknown):
    with pytest.raises(NotImplementedError, match="the emulator does not know"):
        run(unknown)
