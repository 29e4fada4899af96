"""Trip counts, disassemblies and their pairing, on small shaders. Nothing here needs the lab's drivers."""

import random
from collections import Counter
from pathlib import Path

import pytest

from lab import LabError, isa, spirv
from lab.__main__ import main
from lab.counts import Dispatch, count_report
from lab.driver import Pipeline
from lab.gpus import GPUS
from lab.machine_code import MachineLoop, read_loops
from lab.matching import match_loops
from lab.shader import read_shader
from lab.trips import Launch, SourceLoop, count_trips

SAMPLES = Path(__file__).with_name("samples")
HEAD = """#version 450
#extension GL_EXT_control_flow_attributes : require
layout(local_size_x = 64) in;
layout(constant_id = 3) const int BOUND = 1;
layout(push_constant) uniform Push { int a, b; };
layout(binding = 0) buffer Data { float data[]; };
layout(binding = 1) uniform Sizes { ivec4 sizes[2]; };
void work() { data[gl_GlobalInvocationID.x] *= 3.0; }
"""


@pytest.fixture
def loops(spirv_of):
    def count(body, push=(0, 0), workgroups=1, subgroup_size=16, uniforms=(), constants=None):
        code = spirv_of(HEAD + "void main() { int id = int(gl_GlobalInvocationID.x);\n" + body + "\n}")
        shader = read_shader(spirv.preserving_nan_and_infinity(spirv.specialized(code, constants or {})))
        return list(count_trips(shader, Launch((workgroups, 1, 1), push, uniforms), subgroup_size).walk())[1:]

    return count


def iterations(loops):
    return [loop.iterations for loop in loops]


def test_bounds_come_from_push_constants_uniforms_and_specialization(loops):
    body = """
        for (int i = 0; i < a; ++i) for (int j = 0; j < sizes[1].y; j += 2) work();
        for (int i = 0; i < BOUND * 2; ++i) work();"""
    found = loops(body, push=(3, 0), workgroups=5, uniforms=(0, 0, 0, 0, 0, 7, 0, 0), constants={3: 11})
    assert iterations(found) == [20 * 3, 20 * 3 * 4, 20 * 22]
    assert [loop.is_constant for loop in found] == [False, False, True]


def test_a_subgroup_loops_for_as_long_as_any_invocation_does(loops):
    body = "for (int i = id; i < a; i += 64) work();"
    assert iterations(loops(body, push=(64 + 17, 0))) == [4 + 2]
    assert iterations(loops(body, push=(64 + 17, 0), subgroup_size=128)) == [2]


def test_subgroups_that_return_or_branch_past_a_loop_do_not_run_it(loops):
    body = """
        if (id >= a) return;
        for (int i = 0; i < 10; ++i) work();
        if (id < 16) { for (int i = 0; i < b; ++i) work(); }"""
    assert iterations(loops(body, push=(70, 5), workgroups=2)) == [5 * 10, 5]


def test_an_inner_bound_may_follow_the_outer_counter(loops):
    """As where sums widen after each run of products, and the last run is short."""
    body = """
        int k = 0;
        while (k < a) {
          int end = min(k + 8, a);
          do { work(); } while (++k < end);
        }
        for (int i = 0; i < k; i += 10) work();"""
    assert iterations(loops(body, push=(21, 0), subgroup_size=64)) == [3, 21, 3]


def test_a_large_grid_is_sampled(loops):
    (loop,) = loops("for (int i = 0; i < int(gl_WorkGroupID.x % 8u); ++i) work();", workgroups=4096, subgroup_size=64)
    assert loop.iterations == pytest.approx(4096 * 3.5, rel=0.03)


def test_integer_arithmetic_agrees_with_python(loops):
    body = """
        uint high, low;
        umulExtended(uint(id + a), 1431655766u, high, low);
        ivec2 pair = ivec2(id, b).yx + ivec2(1, 2);
        int n = int(high) + (id - a) / b + (((id - a) >> 1) & 3) + clamp(pair.y - pair.x, 0, 5);
        n += id % 3 == 0 ? 40 : 45;
        for (int i = 0; i < n; ++i) work();"""
    generator = random.Random(0)
    for a, b in ((generator.randrange(40), generator.randrange(1, 9)) for _ in range(4)):
        trips = [
            (i + a) // 3 + int((i - a) / b) + ((i - a) >> 1 & 3) + min(max(i + 1 - b, 0), 5) + (45 if i % 3 else 40)
            for i in range(64)
        ]
        assert iterations(loops(body, push=(a, b), subgroup_size=1)) == [sum(trips)]


def test_a_loop_that_a_tensor_steers_is_marked(loops):
    body = """
        for (int i = 0; i < int(data[0]); ++i) work();
        for (int i = 0; i < a; ++i) if (data[i] > 0.0) work();
        while (true) { work(); if (data[1] > 0.0) break; }
        if (data[2] > 0.0) return;
        for (int i = 0; i < a; ++i) work();"""
    steered, plain, broken, guarded = loops(body, push=(6, 0), subgroup_size=64)
    assert (steered.depends_on_data, steered.iterations) == (True, 1)
    assert (plain.depends_on_data, plain.iterations) == (False, 6)
    assert (broken.depends_on_data, broken.is_constant, broken.iterations) == (True, False, 1)
    assert guarded.iterations == 6


def test_a_branch_that_unrolling_removes_counts_by_its_share(loops):
    (loop,) = loops("[[unroll]] for (int i = 0; i < 8; ++i) if (i < 2) work();")
    assert (loop.asks_to_unroll, loop.trips * loop.multiplications) == (True, 2)


def test_a_divided_counter_is_not_taken_for_constant(loops):
    found = loops("for (int i = 16; i > 0; i /= 2) work(); for (int i = 0; i < 16; i += 2) work();")
    assert [(loop.trips, loop.is_constant) for loop in found] == [(5, False), (8, True)]


def source(entries, trips, multiplications, *inner, **flags):
    return SourceLoop(entries, entries * trips, multiplications, 0, inner, **flags)


def machine(multiplications, *inner):
    return MachineLoop((), Counter(fp32=multiplications), inner)


def paired(written, compiled):
    found = match_loops(written, compiled)
    return [found.get(loop) for loop in compiled.walk()][1:]


def test_of_two_nested_loops_the_multiplications_tell_which_was_unrolled():
    written = source(1, 1, 0, source(1, 3, 0, source(3, 5, 16, is_constant=True), is_constant=True))
    assert paired(written, machine(0, machine(80))) == [3]
    assert paired(written, machine(0, machine(16), machine(16), machine(16))) == pytest.approx([5, 5, 5])
    assert paired(written, machine(0, machine(0, machine(16)))) == [3, 15]


def test_of_sibling_loops_they_tell_which_remain():
    written = source(1, 1, 0, *(source(1, n, 8 * n, is_constant=True) for n in (2, 5, 9)))
    assert paired(written, machine(32, machine(40), machine(72))) == [5, 9]
    assert paired(written, machine(200, machine(16), machine(72))) == [2, 9]


def test_loops_that_the_compiler_made_up_take_no_source_loop():
    written = source(1, 1, 0, source(1, 96, 0, source(96, 4, 16, is_constant=True), is_constant=True))
    assert paired(written, machine(0, machine(64, machine(0), machine(0)))) == [96, None, None]


@pytest.mark.parametrize("name", ["adreno750", "mali-g610", "apple-m1", "nvidia-ada", "amd-rdna3"])
def test_each_instruction_set_is_read(spirv_of, name):
    gpu = GPUS[name]
    report = (SAMPLES / f"{name}.txt").read_text()
    top, taps, depth, rounds = read_loops(gpu.instruction_set, report).walk()
    assert (top.inner, taps.inner) == ((taps, rounds), (depth,))
    assert [loop.multiplications for loop in (top, taps, depth, rounds)] == [0, 0, 8, 4]
    assert [loop.loads for loop in (top, taps, depth, rounds)] == [0, 0, 1, 0]

    pipeline = Pipeline(spirv_of((SAMPLES / "nested.comp").read_text()), (), 12)
    counts = count_report(gpu, Dispatch("step", "kernel", pipeline, Launch((2, 1, 1), (3, 5, 7))), report)
    lanes = 2 * max(64, counts.subgroup_size)
    runs = {top: 1, taps: 3, depth: 15, rounds: 7}
    assert counts.instructions == lanes * sum(loop.counts["instructions"] * n for loop, n in runs.items())
    assert counts.multiplications == lanes * (15 * 8 + 7 * 4)
    assert (counts.hot_loop.multiply_adds, counts.invocations, counts.spills, counts.doubt) == (8, 128, 0, "")
    assert counts.registers > 0


def test_adrenos_preamble_labels_and_nops_are_not_counted_but_repeats_are():
    code = "shps #l3\nmul.f r0.x, c0.x, c0.y\nshpe\nl3:\n(rpt3)mad.f16 hr0.x, hr1.x, hr2.x, hr0.x\n(rpt2)nop\nend\n"
    assert read_loops(isa.ADRENO, f"=== IR3 Assembly\n{code}").counts == {"instructions": 5, "fp16": 4}


def test_a_disassembly_that_cannot_be_read_is_an_error(spirv_of):
    report = (SAMPLES / "mali-g610.txt").read_text().replace("=== Assembly", "=== Renamed")
    pipeline = Pipeline(spirv_of((SAMPLES / "nested.comp").read_text()), (), 12)
    with pytest.raises(LabError, match="format may have changed"):
        count_report(GPUS["mali-g610"], Dispatch("step", "kernel", pipeline, Launch((1, 1, 1), (1, 1, 1))), report)


def test_the_command_names_what_is_wrong(capsys):
    assert main(["adreno750", __file__]) == 1
    assert "not an ExecuTorch program" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["adreno750,voodoo", __file__])
    assert "no GPU 'voodoo'" in capsys.readouterr().err
