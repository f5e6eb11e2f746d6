"""The stand-in itself: its instructions against CuTe, its counts against known ones, and what it refuses."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lib.server import BINARY
from support.stand_in import ASAN, ROOT, STAND_IN, needs_cuda_toolkit

pytestmark = needs_cuda_toolkit

ITERATIONS = 3  # of the examples' main loops


def run_examples(*words, **env):
    command = [STAND_IN.with_name("examples"), *words]
    return subprocess.run(command, env=os.environ | ASAN | env, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    report = tmp_path_factory.mktemp("counts") / "report"
    run_examples(STAND_IN_COUNTS=str(report)).check_returncode()
    return {each["kernel"]: each for each in map(json.loads, report.read_text().splitlines())}


@pytest.mark.parametrize(
    ("item", "stride", "excess"),
    [
        ("unsigned short", 2, 0),  # two lanes share each word
        ("unsigned short", 128, 31),
        ("float", 0, 0),
        ("float", 4, 0),
        ("float", 8, 1),
        ("float", 128, 31),
        ("float", 132, 0),
        ("stand_in_vector2<float>", 8, 0),
        ("stand_in_vector2<float>", 16, 2),
        ("stand_in_vector4<unsigned int>", 16, 0),
        ("stand_in_vector4<unsigned int>", 32, 4),
        ("stand_in_vector4<unsigned int>", 144, 0),
    ],
)
def test_bank_conflicts_are_counted(counts, item, stride, excess):
    counted = counts[f"shared_access<{item}, {stride}>"]
    assert (counted["shared_instructions"], counted["bank_conflicts"]) == (2 * ITERATIONS, 2 * ITERATIONS * excess)


def test_bank_conflicts_of_cp_async_and_ldmatrix_are_counted_by_line(counts):
    assert counts["matrix_rows<144>"]["offenders"] == {}
    lines = (ROOT / "tests/cuda/programs/examples.cu").read_text().splitlines()
    found = {
        lines[int(place.removeprefix("examples.cu:")) - 1].split("(")[0].strip(): cost["bank_conflicts"]
        for place, cost in counts["matrix_rows<128>"]["offenders"].items()
    }
    assert found == {"cp_async": 4 * 7, "ldmatrix": 4 * 7}


@pytest.mark.parametrize(
    ("kernel", "excess"),
    [
        ("global_load<0, 0>", 0),
        ("global_load<1, 0>", 0),
        ("global_load<1, 1>", 1),
        ("global_load<2, 0>", 4),
        ("global_load<8, 0>", 28),
        ("vector_load", 0),
    ],
)
def test_uncoalesced_loads_are_counted(counts, kernel, excess):
    assert (counts[kernel]["global_loads"], counts[kernel]["excess_sectors"]) == (ITERATIONS, ITERATIONS * excess)


def test_bytes_are_counted_once_each_and_outside_main_loops_too(counts):
    assert counts["global_load<0, 0>"]["bytes"] == {"declared": 512, "read": 4 * ITERATIONS, "written": 128}
    assert counts["vector_load"]["bytes"] == {"declared": 896, "read": 256 * ITERATIONS, "written": 128}
    assert counts["late_copies"]["bytes"] == {"declared": 36, "read": 4, "written": 32}
    assert counts["outside_main_loop"]["bytes"] == {"declared": 768, "read": 384, "written": 384}
    assert counts["outside_main_loop"]["global_loads"] == 0


def test_shuffles_copies_and_graphs_behave_as_cuda_says():
    printed = dict(line.split(":") for line in run_examples().stdout.splitlines())
    printed = {title: [int(word) for word in words.split()] for title, words in printed.items()}
    assert printed["shuffles"] == [
        (lane - 1 if lane % 8 >= 1 else lane)
        + 100 * (lane + 2 if lane % 8 < 6 else lane)
        + 10000 * (lane // 16 * 16 + 3)
        for lane in range(32)
    ]
    assert printed["copies"] == [0x01010101, 0, 0, 0, -1, -1, -1, -1]
    assert printed["graph"] == [10]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("split-warp", "some lanes wait for their warp"),
        ("misaligned-vector", "misaligned address"),
        ("misaligned-source", "aligned to 16"),
        ("misaligned-destination", "not aligned to 16"),
        ("past-global-memory", "not all in allocated device memory"),
        ("past-shared-memory", "outside the block's shared memory"),
        ("captured-allocation", "allocating is not allowed while a graph"),
        ("captured-wait", "waiting is not allowed while a graph"),
        ("captured-upload", "from the host is not allowed while a graph"),
    ],
)
def test_a_mistake_is_refused(mistake, message):
    result = run_examples(mistake)
    assert result.returncode != 0
    assert message in result.stderr


@pytest.fixture(scope="module")
def cute(tmp_path_factory):
    """Maps each fragment's name to an array [lane, value] of the offsets that CuTe gives."""
    headers = next(Path(f"{sys.prefix}-cutlass").glob("lib/*/site-packages/cutlass_library/source/include"))
    toolkit = re.findall(r"^CUDA_CPPFLAGS =(.*)", BINARY.with_name("Makefile").read_text(), re.MULTILINE)[0].split()
    toolkit += [f"-I{folder}/cccl" for folder in toolkit if folder.endswith("include")]  # from CUDA 13 on
    program = tmp_path_factory.mktemp("cute") / "layouts"
    source = ROOT / "tests/cuda/programs/cute_layouts.cc"
    subprocess.run(["clang++", "-std=c++17", "-w", f"-I{headers}", *toolkit, source, "-o", program], check=True)
    return {name: np.array(offsets) for name, offsets in json.loads(subprocess.check_output([program])).items()}


def run_instructions(**operands):
    """The types are those of tests/cuda/programs/fragments.cu."""
    lanes = np.zeros(32, [("a", "u2", 8), ("b", "u2", 4), ("sums", "f4", 4), ("row", "u1", 16)])
    for name, values in operands.items():
        lanes[name] = values
    output = subprocess.check_output([STAND_IN.with_name("fragments")], input=lanes.tobytes())
    return np.frombuffer(output, [("sums", "f4", 4), ("plain", "u1", 16), ("transposed", "u1", 16)])


def test_mma_has_cutes_layouts(cute):
    """CuTe's offsets are column-major in A [M, K], B [N, K] and C [M, N]. Small integers make the sums exact."""
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-99, 100, shape).astype(np.float32) for shape in [(16, 16), (8, 16), (16, 8)])
    a_bits, b_bits = (each.ravel("F").view(np.uint32) >> 16 for each in (a, b))
    results = run_instructions(a=a_bits[cute["a"]], b=b_bits[cute["b"]], sums=c.ravel("F")[cute["c"]])
    assert np.array_equal(results["sums"], (a @ b.T + c).ravel("F")[cute["c"]])


@pytest.mark.parametrize("kind", ["plain", "transposed"])
def test_ldmatrix_has_cutes_layouts(cute, kind):
    """CuTe's offsets are those of bits."""
    items = np.random.default_rng(0).choice(1 << 16, 4 * 8 * 8, replace=False).astype(np.uint16)
    bits = np.unpackbits(items.view(np.uint8), bitorder="little")
    results = run_instructions(row=np.packbits(bits[cute[f"{kind}_source"]], axis=1, bitorder="little"))
    assert np.array_equal(results[kind], np.packbits(bits[cute[kind]], axis=1, bitorder="little"))
