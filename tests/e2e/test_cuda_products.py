"""The probe of cuBLAS's algorithms, against the faulty ones that tests/cuda/cublas.cc proposes."""

import re

import pytest

from support.data import random_data, random_tokens, same_bits, sequence_datum
from support.runs import Run, sample
from support.servers import assert_refuses
from support.stand_in import needs_cuda_toolkit

pytestmark = needs_cuda_toolkit


def choices_of(server):
    line = r"shapes: (?P<admitted>\d+) admitted, (?P<pinned>\d+) pinned, (?P<own>\d+) on our kernel; choices (\w+)"
    return re.search(line, server.log())


@pytest.mark.parametrize(
    ("proposals", "tier"), [("admitted", "admitted"), ("pinned", "pinned"), ("faulty", "own"), ("none", "own")]
)
def test_a_tokens_bits_do_not_depend_on_its_batch_whatever_cublas_proposes(on_stand_in, proposals, tier):
    """The sound algorithms refuse multiples of 7 rows, which the probe does not try."""
    with on_stand_in(ranks=2, env={"STAND_IN_CUBLAS": proposals}) as server:
        assert [name for name, count in choices_of(server).groupdict().items() if count != "0"] == [tier]
        run, prompt = Run(server).train(1), random_tokens(1, 21)
        samples = sample(run.sampler(), prompt, 7, max_tokens=4, seed=1, stop=[])
        data = [sequence_datum(prompt + each.tokens) for each in samples]
        scored = run.forward(data + random_data(2, [45]))[:-1]
        assert same_bits([row[len(prompt) - 1 :] for row in scored], [each.logprobs for each in samples])
        assert same_bits(run.forward(data[:1]), scored[:1])


def test_the_choice_is_the_same_after_a_restart_with_other_free_memory(on_stand_in):
    choices, results = set(), []
    for memory in (2**28, 2**29):
        with on_stand_in(ranks=2, env={"STAND_IN_MEMORY": str(memory)}) as server:
            choices.add(choices_of(server)[0])
            results.append(Run(server).forward(random_data(1, [150])))
    assert len(choices) == 1
    assert same_bits(*results)


def test_workers_that_are_offered_different_algorithms_are_refused(on_stand_in):
    script = '[ "$OMPI_COMM_WORLD_RANK" = 2 ] && export STAND_IN_CUBLAS=none; exec "$@"'
    server = on_stand_in(mpirun_arguments=["sh", "-c", script, "sh"])
    assert_refuses(server, r"rank 2 on \S+ has .* where rank 1 on \S+ has .*, so their results would differ")
