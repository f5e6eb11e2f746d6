"""scripts/gpu-check, with toy shapes: on the CPU from its archive, and on the stand-in for a GPU."""

import json
import os
import re
import shutil
import subprocess
import tarfile

import pytest

from lib.server import BINARY
from support.stand_in import ASAN, ROOT, STAND_IN, needs_cuda_toolkit

ON_CPU = ("--toy", "--device", "cpu")


def gpu_check(folder, *words, root=ROOT, **env):
    command = [root / "scripts/gpu-check", *map(str, words)]
    return subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True, check=False)


def report_in(folder):
    return (folder / "gpu-check-report.md").read_text()


def verdicts_in(folder):
    return dict(re.findall(r"^## (\S+): (.*) in \d+ s$", report_in(folder), re.MULTILINE))


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("archive") / "gpu-check.tar.gz"
    result = gpu_check(path.parent, "--pack", GPU_CHECK_ARCHIVE=str(path))
    assert result.returncode == 0, result.stdout + result.stderr
    return path


@pytest.mark.long
def test_every_phase_that_a_cpu_can_run_passes_from_the_archive(archive, tmp_path):
    assert archive.stat().st_size < 50e6
    result = gpu_check(tmp_path, *ON_CPU, "--gpus", 2, GPU_CHECK_ARCHIVE=str(archive))
    assert result.returncode == 0, result.stdout + result.stderr
    phases = [line.split()[0] for line in gpu_check(tmp_path, "--list").stdout.splitlines()]
    assert verdicts_in(tmp_path) == {name: "not run" if name.endswith("check") else "passed" for name in phases}
    for phase, unit in (("train-8b", "tokens/s"), ("decode-8b", "ms a step")):
        assert re.search(rf"\| {phase} .* {unit} .* {unit} .*\dx ", report_in(tmp_path))
    assert "tml-" not in report_in(tmp_path)


def test_an_archive_of_other_sources_is_never_used(archive, tmp_path):
    """The copy of the tree stands for a node on which nothing can be built."""
    tree = tmp_path / "tree"
    shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns("build", ".*", "autom4te.cache", "tests"))
    (tree / "scripts/lib/setup.sh").write_text(f"PYTHONPATH={tree}/scripts\nexport PYTHONPATH\nbuild() {{ exit 1; }}\n")
    assert gpu_check(tmp_path, *ON_CPU, "selftest", root=tree, GPU_CHECK_ARCHIVE=str(archive)).returncode == 0
    with tarfile.open(archive) as packed:
        assert json.load(packed.extractfile("./origin.json"))["sources"] in report_in(tmp_path)

    with (tree / "kernels/cuda/rows.cu").open("a") as source:
        source.write("/* changed */\n")
    result = gpu_check(tmp_path, *ON_CPU, "selftest", root=tree, GPU_CHECK_ARCHIVE=str(archive))
    assert result.returncode == 1
    assert "was not built from the sources in this tree, and it cannot be built here" in result.stderr


def test_a_phase_is_stopped_at_its_limit_and_the_report_keeps_the_others(tmp_path):
    assert gpu_check(tmp_path, *ON_CPU, "--binary", BINARY, "selftest").returncode == 0
    assert gpu_check(tmp_path, *ON_CPU, "--binary", BINARY, "--time-limit", 0.05, "decode").returncode == 1
    assert verdicts_in(tmp_path) == {"selftest": "passed", "decode-8b": "FAILED"}
    assert "it was stopped at the limit of 0.05 s" in report_in(tmp_path)


def test_a_file_that_is_not_a_report_is_left_alone(tmp_path):
    (tmp_path / "notes.md").write_text("mine\n")
    result = gpu_check(tmp_path, "--report", "notes.md")
    assert (result.returncode, (tmp_path / "notes.md").read_text()) == (1, "mine\n")
    assert "is not a report of this check" in result.stderr


@pytest.mark.parametrize(
    ("output", "status", "verdict"),
    [
        ("ERROR SUMMARY: 0 errors", 0, "passed"),
        ("ERROR SUMMARY: 3 errors", 1, "FAILED"),
        ("COMPUTE-SANITIZER", 0, "FAILED"),
        ("Error: Device not supported", 1, "not run"),
    ],
)
def test_only_a_clean_summary_from_the_sanitizer_passes(tmp_path, output, status, verdict):
    (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\necho '========= {output}'\nexit {status}\n")
    (tmp_path / "compute-sanitizer").chmod(0o755)
    result = gpu_check(tmp_path, "--toy", "--binary", BINARY, "memcheck", PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert result.returncode == (verdict != "passed")
    assert verdicts_in(tmp_path) == {"memcheck": verdict}


@needs_cuda_toolkit
def test_without_a_gpu_a_phase_fails_with_the_servers_message(tmp_path):
    assert gpu_check(tmp_path, "--toy", "--binary", BINARY, "train-8b", CUDA_VISIBLE_DEVICES="").returncode == 1
    assert re.search("FAILED: tinkerd did not start.*CUDA finds no GPU", report_in(tmp_path), re.DOTALL)


@needs_cuda_toolkit
def test_the_cuda_module_passes_on_the_stand_in(tmp_path):
    result = gpu_check(tmp_path, "--toy", "--binary", STAND_IN, "values-9b", "sampler-30b", **ASAN)
    assert result.returncode == 0, result.stdout + result.stderr
    assert verdicts_in(tmp_path) == {"values-9b": "passed", "sampler-30b": "passed"}
