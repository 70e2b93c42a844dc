"""The readers behind `benchmarks.gpu_counts`, on listings small enough to count by eye."""

import pytest

from benchmarks import gpu_counts, sass
from benchmarks.gpu_launches import launches
from benchmarks.sass_loops import matmul_trips, steady_trip
from tests.support import absent_chips

MMA = "HMMA.16816.F32.BF16 R0, R4, R8, R0"


def assemble(source):
    """Statements end in `;`, and a label is `.L_name:`."""
    lines = [line.strip() for line in source.replace(":", ":;").split(";") if line.strip()]
    return sass.parse(
        "\n".join(x if x[0] == "." else f"  /*{16 * i:04x}*/  {x} ;" for i, x in enumerate(lines))
    )


def bases(code):
    return " ".join(instruction.base for instruction in code)


def test_a_steady_trip_refills_but_skips_the_mask_and_the_retry():
    trip = steady_trip(
        assemble(f"""
            MOV R0, RZ;
            .L_head: SYNCS.TRYWAIT P0; @!P0 BRA `(.L_retry);
            .L_ready: {MMA};
            @P1 BRA `(.L_unmasked); ISETP P2; FSEL R0;
            .L_unmasked: @P2 FMUL R0;
            BRA.U !UP0, `(.L_full); LDG R1; UTMALDG.3D;
            .L_full: @P3 BRA `(.L_head);
            EXIT;
            .L_retry: SYNCS.TRYWAIT P0; @!P0 BRA `(.L_retry); BRA `(.L_ready);
        """)
    )
    assert bases(trip.path) == "SYNCS BRA HMMA BRA FMUL BRA LDG UTMALDG BRA"
    assert len(trip.loop) == 9 + 2 + 3 and trip.flops == 2 * 16 * 8 * 16
    kinds = {"sync": 1, "other": 4, "matmul": 1, "float": 1, "global": 1, "copy": 1}
    assert sass.count_kinds(trip.path) == kinds


def test_the_steady_loop_is_the_unmasked_one_inside_the_loop_over_tiles():
    """The unmasked loop is unrolled, so it is the longer one, but shorter for each matmul."""
    code = assemble(f"""
        .L_tile: {MMA};
        .L_masked: {MMA}; FSEL R0; FSEL R1; @P0 BRA `(.L_masked);
        .L_unmasked: {MMA}; FADD R0; {MMA}; FADD R0; @P0 BRA `(.L_unmasked);
        .L_store: STG R0; @P0 BRA `(.L_store);
        @P1 BRA `(.L_tile);
        EXIT;
    """)
    assert [len(trip.path) for trip in matmul_trips(code)] == [4, 5]
    assert bases(steady_trip(code).path) == "HMMA FADD HMMA FADD BRA"
    assert steady_trip(assemble(f"{MMA}; .L_a: STG R0; @P0 BRA `(.L_a); EXIT;")) is None


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (f".L_a: {MMA}; BRX R2; @P0 BRA `(.L_a);", "indirect branch"),
        (f"@P0 BRA `(.L_b); .L_a: {MMA}; .L_b: NOP; @P0 BRA `(.L_a); EXIT;", "second entry"),
    ],
)
def test_code_that_the_rule_cannot_follow_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        steady_trip(assemble(source))


@pytest.mark.parametrize(
    ("registers", "shared_bytes", "blocks"),
    [(128, 50176, 2), (128, 50177, 1), (128, 0, 4), (129, 0, 3)],
)
def test_blocks_that_fit_an_l4(registers, shared_bytes, blocks):
    kernel = sass.Kernel("k", [], 128, registers, 0, shared_bytes, [])
    assert kernel.blocks_that_fit("sm_89") == blocks


def test_launches_are_the_entrys_fusions_calls_and_copies():
    hlo = """HloModule m
%inner (p: f32[2]) -> f32[2] {
  ROOT %n = f32[2]{0} negate(%p)
}

ENTRY %main (x: f32[2]) -> f32[2] {
  %x = f32[2]{0} parameter(0)
  %loop_fusion.3 = f32[2]{0} fusion(%x), kind=kLoop, calls=%inner
  %c.1 = (f32[2]{0}, s32[]) custom-call(%x), metadata={op_name="jit(f)/paged_decode/mpmd_map"}
  %part = f32[2]{0} get-tuple-element(%c.1), index=0
  ROOT %copy.2 = f32[2]{0} copy(%part)
}"""
    want = ["loop_fusion -> f32[2]", "paged_decode -> (f32[2], s32[])", "copy -> f32[2]"]
    assert launches(hlo) == want
    with pytest.raises(ValueError, match="cannot count"):
        launches(hlo.replace(" copy(", " while("))


@pytest.mark.slow
@pytest.mark.gpu_compiler
@pytest.mark.cases(exhaustive="sm_80|attention_mgpu")
@pytest.mark.parametrize("only", ["decode, page 64", "attention_mgpu", "sm_80 prefill"])
def test_a_real_kernels_trip_has_an_exponential_for_each_score(only, capsys):
    absent_chips.require("sm_90a")
    assert gpu_counts.main(["--only", only]) == 0
    headings, _, cells = (x.split(" | ") for x in capsys.readouterr().out.strip().splitlines())
    row = dict(zip(headings, cells, strict=True))
    for_each_lane = int(row["Scores"]) // 32
    assert 0 < for_each_lane <= int(row["Exp"]) < 1.25 * for_each_lane
    assert int(row["Exp"]) < int(row["Instructions"]) <= int(row["With every branch"])
