"""A replica that is cut into pipeline stages computes what one without stages does."""

import pytest

from support.agreement import assert_sampler_agrees_with_trainer
from support.data import random_data, same_bits, tree_of_turns
from support.reference import assert_matches, pair
from support.runs import Run, draw
from support.servers import SMALL_MICRO_BATCHES, layout


def test_stages_of_split_ranks_match_pytorch_and_sample_as_they_train(private):
    with private(*layout(2, 2), *SMALL_MICRO_BATCHES, "--activation-memory", "1K", ranks=5) as server:
        assert_matches(*pair(server), random_data(1, [1, 2, 33, 150]) + tree_of_turns())
        assert_sampler_agrees_with_trainer(server)


@pytest.mark.parametrize("stage_size", [1, 2])
def test_the_number_of_stages_changes_no_bit(private, stage_size):
    outcomes = []
    for stages in (1, 2):
        with private(*layout(stages, stage_size), *SMALL_MICRO_BATCHES, ranks=1 + stages * stage_size) as server:
            run = Run(server).train(1)
            data = random_data(1, [1, 2, 33, 60, 150]) + tree_of_turns()
            run.backward(data)
            outcomes.append((run.forward(data), draw(run.sampler()), run.take_gradient()))
    assert same_bits(outcomes[0][0], outcomes[1][0])
    assert outcomes[0][1] == outcomes[1][1]
    assert same_bits(outcomes[0][2:], outcomes[1][2:])
