"""The CUDA kernels without a GPU: as nvcc builds them, and as the self-test runs them on the stand-in."""

import json
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from lib.mpi import LOCAL_MPI
from lib.server import BINARY
from support.servers import selftest
from support.stand_in import ASAN, ROOT, STAND_IN, check_stand_in, needs_cuda_toolkit

pytestmark = [
    needs_cuda_toolkit,
    pytest.mark.long("base", "collectives", "kernels", "launcher/selftest", "model/pass", "tests/cuda"),
]

SOURCES = sorted((ROOT / "kernels/cuda").rglob("*.cu*"))

# A launch's declared bytes may be off by this share of what it touches, and by the short lists that it may leave out.
BYTES_SHARE, SHORT_LISTS = 0.05, 1024


def run_check(name, **env):
    """Without mpirun and its daemon, which take longer to start than most checks take to run."""
    env = os.environ | LOCAL_MPI | ASAN | env
    command = [STAND_IN, "selftest", "--device", "cuda", "--quick", name]
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)


def in_parallel(function, items):
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return dict(zip(items, pool.map(function, items), strict=True))


@dataclass
class Check:
    result: subprocess.CompletedProcess
    seconds: float
    kernels: list  # the lines of the report that tests/cuda/stand_in.h describes


@pytest.fixture(scope="module")
def checks(tmp_path_factory):
    """Every check of the self-test, by name, run once with the counts on."""
    folder = tmp_path_factory.mktemp("counts")

    def run(name):
        report, start = folder / name, time.monotonic()
        report.touch()
        result = run_check(name, STAND_IN_COUNTS=str(report))
        return Check(result, time.monotonic() - start, [json.loads(line) for line in report.read_text().splitlines()])

    return in_parallel(run, re.findall(r"^(\S+) .* of the tolerance", selftest("cpu", "--quick").stdout, re.MULTILINE))


@pytest.fixture(scope="module")
def aligned(checks):
    """The counts of the checks whose shapes are aligned like a real model's."""
    return [each for name, check in checks.items() if name.endswith("-aligned") for each in check.kernels]


def test_no_kernel_spills_registers_or_has_a_stack_frame():
    compiled = [path.relative_to(ROOT) for path in SOURCES if path.suffix == ".cu"]
    usage = "".join((BINARY.parent / path).with_suffix(".usage").read_text() for path in compiled)
    frames = re.findall(r"properties for (\S+)\n *(\d+) bytes stack frame, (\d+) bytes spill stores", usage)
    assert len(frames) > 50
    assert [name for name, *sizes in frames if sizes != ["0", "0"]] == []
    assert "warning" not in usage


def test_every_operation_agrees_with_the_reference(checks):
    assert len(checks) >= 16
    assert [check.result.stdout for check in checks.values() if check.result.returncode != 0] == []
    assert all(check.result.stdout.count(" ok ") == 1 for check in checks.values())


def test_so_do_the_collectives_of_three_ranks():
    result = check_stand_in("collectives", ranks=3)
    assert (result.returncode, result.stdout.count(" ok ")) == (0, 1), result.stdout + result.stderr


def is_hot(kernel):
    return kernel["mma"] > 0 or kernel["kernel"].startswith("scan_forward")


def template_of(kernel):
    return kernel["kernel"].split("<")[0]


def test_every_hot_kernel_is_counted_in_a_main_loop(checks, aligned):
    hot = {template_of(each) for check in checks.values() for each in check.kernels if is_hot(each)}
    assert any(name.startswith("scan_forward") for name in hot)
    assert hot == {template_of(each) for each in aligned if is_hot(each)}
    idle = [each for each in aligned if is_hot(each) and each["shared_instructions"] + each["global_loads"] == 0]
    assert [each["kernel"] for each in idle] == []


def test_main_loops_have_no_bank_conflicts_and_no_uncoalesced_loads(aligned):
    assert {each["kernel"]: each["offenders"] for each in aligned if each["offenders"]} == {}


def test_kernels_declare_the_bytes_that_they_touch(aligned):
    def is_off(launch):
        touched = launch["read"] + launch["written"]
        return abs(launch["declared"] - touched) > BYTES_SHARE * touched + SHORT_LISTS

    assert {each["kernel"]: each["worst_launch"] for each in aligned if is_off(each["worst_launch"])} == {}


def is_noticed(name, skipped):
    result = run_check(name, STAND_IN_SKIP=skipped)
    return result.returncode != 0 and bool(re.search("FAILED|stand-in: |AddressSanitizer|runtime error", result.stdout))


def test_leaving_out_any_barrier_or_cp_async_wait_is_noticed(checks):
    """Each is left out of the checks that reach it, quickest first, until one of them fails.

    One that is only "for the memory model" follows an instruction that already makes the warp's lanes meet.
    """
    assert len({path.name for path in SOURCES}) == len(SOURCES), "STAND_IN_SKIP needs the files' names to differ"
    barriers = [
        f"{path.name}:{number}"
        for path in SOURCES
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if re.search(r"(__syncthreads|__syncwarp|cp_async_wait<.*>)\(\);(?! /\* for the memory model)", line)
    ]
    passing = [name for name, check in checks.items() if check.result.returncode == 0]
    passing.sort(key=lambda name: checks[name].seconds)

    def is_needed(barrier):
        reaching = [name for name in passing if any(barrier in each["barriers"] for each in checks[name].kernels)]
        return any(is_noticed(name, barrier) for name in reaching)

    assert len(barriers) > 10
    assert [barrier for barrier, needed in in_parallel(is_needed, barriers).items() if not needed] == []


@pytest.mark.parametrize("wait", ["cudaStreamSynchronize", "cudaEventSynchronize"])
def test_leaving_out_a_wait_of_the_host_is_noticed(wait):
    assert is_noticed("transfers", wait)
