"""A rank holds only its slices of an adapter, and steps, files and other replicas get the same as from a whole one."""

import numpy as np
import pytest
import tinker

from support.data import assert_close, datum, random_data, same_bits
from support.models import write_model
from support.rank_faults import inject
from support.reference import Reference
from support.runs import Run, draw
from support.servers import HEAD, SMALL_MICRO_BATCHES, layout, scale_to
from support.stand_in import needs_cuda_toolkit
from support.waiting import in_background, wait_for

MIB = 2**20
WINDOW_FLOATS = MIB // 2  # of a file, that the head moves at a time
LARGE_RANK = 201  # of LoRA; it makes the test models' adapters longer than one window
NO_SNAPSHOTS = ("--snapshot-interval", "1h")
CLIPPED = {"grad_clip_norm": 0.5, "eps": 0.01}
NORM = "unclipped_grad_l2:mean"


def for_all_replicas(seed):
    return random_data(seed, [40] * 4)


@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        ("qwen3_moe", [(1, 3, 1), (2, 2, 2), (1, 1, 1)]),
        pytest.param("qwen3_5_moe", [(1, 1, 1), (2, 3, 1), (4, 1, 1), (1, 2, 3)], marks=pytest.mark.long),
        pytest.param("llama", [(3, 2, 1), (1, 1, 5), (1, 4, 2)], marks=pytest.mark.long),
    ],
)
def test_a_checkpoint_moves_between_layouts_and_clipped_steps_go_on_as_pytorchs(
    private, model, tmp_path, family, layouts
):
    """A layout is the stages, the ranks of each, and the replicas. Some ranks hold the same key heads."""
    path = saved = initial = reference = None
    for seed, (stages, stage_size, replicas) in enumerate(layouts):
        options = (*layout(stages, stage_size), *SMALL_MICRO_BATCHES, *NO_SNAPSHOTS)
        ranks = 1 + stages * stage_size * replicas
        with private(*options, model_folder=model(family), folder=tmp_path / "server", ranks=ranks) as server:
            run = Run(server, rank=LARGE_RANK)
            if reference is None:
                initial = saved = run.checkpoint().arrays
                reference = Reference(server.model, initial[0], rank=LARGE_RANK)
                assert initial.shape[1] > WINDOW_FLOATS
            else:
                assert same_bits(run.checkpoint().arrays, initial)
                run = Run.resume(server, path, optimizer=True)
                assert same_bits(run.checkpoint().arrays, saved)
            for data in (for_all_replicas(seed), random_data(seed, [9])):
                run.backward(data)
                reference.backward(data)
                norm = reference.step(**CLIPPED)
                assert norm > CLIPPED["grad_clip_norm"]
                assert_close(run.step(**CLIPPED).metrics[NORM], norm, 1e-4, "norm", relative=True)
            path, saved = run.save()[0], run.checkpoint().arrays
            reference.assert_weights(saved[0])


@pytest.mark.long("model/lora")
def test_the_number_of_stages_changes_no_bit_of_a_clipped_step(private):
    outcomes = []
    for stages in (1, 3):
        with private(*layout(stages, 2), *SMALL_MICRO_BATCHES, ranks=1 + 2 * 2 * stages) as server:
            run, norms = Run(server), []
            for seed in range(3):
                run.backward(for_all_replicas(seed))
                norms.append(run.step(**CLIPPED).metrics[NORM])
            outcomes.append((norms, run.checkpoint().arrays.tobytes()))
    assert outcomes[0] == outcomes[1]


@pytest.fixture(scope="module")
def replicas(model, new_server, tmp_path_factory):
    """Three replicas of two ranks, and the control of their faults."""
    options = (*layout(1, 2), *SMALL_MICRO_BATCHES, *NO_SNAPSHOTS)
    server = new_server(model(), tmp_path_factory.mktemp("server"), *options, ranks=7)
    faults = inject(server)
    with server:
        yield server, faults


def assert_alike_on_every_replica(run, twin):
    """The step makes the logprobs depend on Adam's moments too."""
    for each in (run, twin):
        each.backward(random_data(7, [9]))
        each.step()
    data = for_all_replicas(8)
    assert same_bits(run.forward(data), [twin.forward([each])[0] for each in data])


def test_while_a_load_waits_for_the_disk_others_train_and_replicas_park_and_wake(replicas):
    server, faults = replicas
    scale_to(server, 2)
    twin, other = Run(server, rank=LARGE_RANK).train(1), Run(server)
    path = twin.save()[0]
    faults.stall(HEAD, "fread", thread="task")
    loaded = in_background(Run.resume, server, path, True)
    wait_for(lambda: faults.hits > 1, "the second window")
    draw(other.train(1).sampler())
    scale_to(server, 1)
    scale_to(server, 3)
    assert not loaded.done()
    faults.clear()
    assert_alike_on_every_replica(loaded.result(60), twin)


def test_a_replica_without_memory_for_a_load_gets_the_adapter_from_its_neighbour(replicas):
    server, faults = replicas
    scale_to(server, 3)
    twin = Run(server, rank=LARGE_RANK).train(1)
    path = twin.save()[0]
    faults.stall(2, "calloc")
    run = Run.resume(server, path, optimizer=True)
    assert faults.hits == 1
    faults.clear()
    assert_alike_on_every_replica(run, twin)


def test_after_a_load_of_a_damaged_file_the_next_reaches_every_replica(replicas):
    server, _ = replicas
    twin = Run(server).train(1)
    (damaged, file), (intact, _) = twin.save(), twin.save()
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    with pytest.raises(tinker.RequestFailedError, match="does not match its checksum"):
        Run.resume(server, damaged, optimizer=True)
    assert_alike_on_every_replica(Run.resume(server, intact, optimizer=True), twin)


def test_a_step_that_overflows_on_one_rank_is_discarded_by_all(private):
    """Only the last stage has parameters, and only one of its ranks has those of the target."""
    with private(*layout(2, 2), *NO_SNAPSHOTS, ranks=5) as server:
        run, twin = (Run(server, train_attn=False, train_mlp=False) for _ in range(2))
        run.backward([datum([5], [316], weights=[1e19])])
        with pytest.raises(tinker.RequestFailedError, match="would overflow Adam's moments"):
            run.step(beta2=0)
        run = Run.resume(server, run.train(1).save()[0], optimizer=True)
        assert same_bits(run.checkpoint().arrays, twin.train(1).checkpoint().arrays)


def test_one_of_four_ranks_holds_under_two_fifths_of_an_adapter_of_many_experts(private, tmp_path):
    folder = write_model(tmp_path / "model", "qwen3_moe", num_experts=32, moe_intermediate_size=64, mlp_only_layers=[])

    def take_step(lora_rank):
        run = Run(server, rank=lora_rank)
        run.backward(random_data(1, [4]))
        run.step()
        run.forward(random_data(1, [4]))  # the step's reply comes from one rank, but this one needs them all
        return run

    def resident():
        return np.array([server.rank_processes()[rank].memory_info().rss for rank in range(1, 5)])

    with private(*layout(1, 4), *SMALL_MICRO_BATCHES, *NO_SNAPSHOTS, model_folder=folder, ranks=5) as server:
        take_step(1)
        before = resident()
        run = take_step(256)
        growth = resident() - before
        shares = growth / (4 * run.checkpoint().weights.nbytes)  # with the gradient and two moments
    print(f"the ranks hold {shares.round(3)} of the adapter")
    assert shares.max() < 0.4
    assert shares.sum() > 1


@needs_cuda_toolkit
@pytest.mark.long("model/lora", "engine/worker", "collectives")
def test_split_replicas_of_gpus_step_load_and_wake_alike_whether_or_not_one_of_them_offloads(on_stand_in):
    """A worker sets 2 GiB aside for NCCL, and a 32nd of its GPU for CUDA. A small GPU has 10 MiB beside those."""
    small, large, outcomes = (2048 + 10) * MIB * 32 // 31, 4e9, []
    for first in (small, large):
        choose = f'STAND_IN_MEMORY=$([ "$OMPI_COMM_WORLD_RANK" -le 2 ] && echo {first} || echo {large}) exec "$@"'
        options = (*layout(1, 2), "--token-budget", 8, *NO_SNAPSHOTS)
        with on_stand_in(*options, ranks=5, mpirun_arguments=["sh", "-c", choose, "sh"]) as server:
            run, data = Run(server, rank=128), random_data(1, [8, 8])
            run.backward(data)
            run.step(**CLIPPED)
            run = Run.resume(server, run.save()[0], optimizer=True)
            run.backward(data)
            scale_to(server, 1)
            scale_to(server, 2)
            run.step(**CLIPPED)
            logprobs = run.forward(data)
            assert same_bits(logprobs, [run.forward([each])[0] for each in data])
            outcomes.append((run.checkpoint().arrays.tobytes(), draw(run.sampler(), max_tokens=2)))
            assert ("kept in host memory" in server.log()) == (first == small)
    assert outcomes[0] == outcomes[1]
