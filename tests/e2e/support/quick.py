"""A pytest plugin for --quick, which CI uses to leave out long tests. Without that option, every test runs.

With --quick, a test marked `long` is skipped. A test marked `long("kernels", "tests/cuda")` is skipped only if it has
passed before while those files and folders, the test's own file and COMMON_INPUTS had their present content.
"""

import functools
import hashlib
import importlib.metadata
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
STAMPS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tinkerd/passed/tests"
COMMON_INPUTS = ("configure.ac", "Makefile.am", "scripts/lib", "tests/e2e/conftest.py", "tests/e2e/support")
STAMP = pytest.StashKey[Path]()


@functools.cache
def content_hash(name):
    path = ROOT / name
    files = sorted(each for each in path.rglob("*") if each.is_file()) if path.is_dir() else [path]
    contents = [(str(each.relative_to(ROOT)), each.read_bytes()) for each in files if each.suffix != ".pyc"]
    return hashlib.sha256(repr(contents).encode()).hexdigest()


@functools.cache
def python_packages():
    return sorted(f"{each.name} {each.version}" for each in importlib.metadata.distributions())


def stamp_of(test, inputs):
    """The file that exists once the test has passed with these inputs."""
    key = [test.nodeid, python_packages(), *map(content_hash, (test.path, *COMMON_INPUTS, *inputs))]
    return STAMPS / hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out long tests, unless their inputs have changed")


def pytest_collection_modifyitems(config, items):
    for test in items if config.getoption("--quick") else []:
        marker = test.get_closest_marker("long")
        if marker and not marker.args:
            test.add_marker(pytest.mark.skip(f"{test.name} is long: scripts/check-release runs it"))
        elif marker:
            test.stash[STAMP] = stamp_of(test, marker.args)
            if test.stash[STAMP].exists():
                test.add_marker(pytest.mark.skip(f"{test.name} has passed before, and its inputs are unchanged"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if stamp := item.stash.get(STAMP, None):
        if report.failed:
            stamp.unlink(missing_ok=True)  # a teardown can fail after the test has passed
        elif report.passed and report.when == "call":
            STAMPS.mkdir(parents=True, exist_ok=True)
            stamp.touch()
    return report
