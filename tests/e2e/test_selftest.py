"""tinkerd selftest on the CPU."""

import re

from support.servers import selftest


def test_every_operation_and_collective_passes():
    result = selftest("cpu", "--quick", ranks=3)
    assert (result.returncode, result.stdout.count(" ok ")) == (0, 86), result.stdout + result.stderr


def test_one_check_can_be_asked_for_and_gives_its_rate():
    assert re.fullmatch(r".*\nnorm +ok .* GB/s\n", selftest("cpu", "norm", ranks=3).stdout)
    refusal = selftest("cpu", "nrom", ranks=3).stderr
    assert re.search("The checks are: linear, .*, collectives\n.*there is no check called nrom; choose one", refusal)
