"""Saving and resuming."""

import shutil
import time

import pytest
import tinker

from support.data import random_data, same_bits
from support.models import write_model
from support.raw import Raw
from support.runs import Run, adapter_files, sample


@pytest.mark.parametrize("ranks", [2, 3])
def test_resuming_with_the_optimizer_continues_exactly(shared, ranks):
    server = shared(ranks=ranks)
    run = Run(server, rank=3, train_unembed=False).train(1, 2, 3)
    path, _ = run.save()
    expected = run.train(4).checkpoint()
    resumed = Run.resume(server, path, optimizer=True).train(4).checkpoint()
    assert resumed.steps == expected.steps == 4
    assert same_bits(resumed.arrays, expected.arrays)
    assert not same_bits([Run.resume(server, path, optimizer=False).train(4).checkpoint().weights], [expected.weights])


def test_resuming_without_the_optimizer_starts_it_afresh(shared):
    run = Run(shared()).train(1, 2)
    fresh = Run.resume(shared(), run.save()[0], optimizer=False).checkpoint()
    assert same_bits([fresh.weights], [run.checkpoint().weights])
    assert fresh.steps == 0
    assert not fresh.arrays[1:].any()


def test_each_checkpoint_gives_its_own_logprobs_after_a_restart(private):
    server = private()
    with server:
        run = Run(server)
        saved = [(run.train(seed).save()[0], run.probe()) for seed in (1, 2)]
    with server:
        for path, logprobs in reversed(saved):
            assert same_bits(Run.resume(server, path, optimizer=False).probe(), logprobs)


def test_a_name_is_reused_only_with_overwrite(shared):
    run = Run(shared()).train(1)
    path = run.client.save_state("latest").result().path
    old_sampler = run.client.create_sampling_client(path).result()
    old, files = sample(run.sampler(), [1, 2], seed=0, max_tokens=9)[0].logprobs, len(adapter_files(shared()))
    run.train(2)
    with pytest.raises(tinker.RequestFailedError, match="exists already"):
        run.client.save_state("latest").result()
    for _ in range(3):
        assert run.client.save_state("latest", overwrite=True).result().path == path
    assert same_bits(Run.resume(shared(), path, optimizer=True).probe(), run.probe())
    assert sample(old_sampler, [1, 2], seed=0, max_tokens=9)[0].logprobs == old
    assert len(adapter_files(shared())) == files + 1, "a replaced file goes, unless a sampler needs it"


@pytest.mark.parametrize("name", ["a b", "é", "x" * 255, "a:b"])
def test_unusual_names_are_stored(shared, name):
    run = Run(shared()).train(1)
    assert same_bits(
        Run.resume(shared(), run.client.save_state(name).result().path, optimizer=True).probe(), run.probe()
    )


@pytest.mark.parametrize("name", ["../x", "..", "", "x" * 5000, "a\nb"], ids=lambda name: repr(name[:5]))
def test_unsafe_names_are_refused(shared, name):
    before = adapter_files(shared())
    with pytest.raises(tinker.RequestFailedError, match="name"):
        Run(shared()).client.save_state(name).result()
    assert adapter_files(shared()) == before


def test_a_checkpoint_expires(shared):
    path = Run(shared()).client.save_state("brief", ttl_seconds=1).result().path
    time.sleep(1.1)
    with pytest.raises(tinker.NotFoundError, match="no checkpoint"):
        Run.resume(shared(), path, optimizer=False)


def flip(offset):
    def damage(file):
        content = bytearray(file.read_bytes())
        content[offset] ^= 1
        file.write_bytes(content)

    return damage


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (flip(3), "does not start like an adapter"),
        (flip(17), "newer tinkerd"),
        (flip(33), "header does not match its checksum"),
        (flip(200), "content does not match its checksum"),
        (flip(-100), "content does not match its checksum"),
        (lambda file: file.write_bytes(file.read_bytes()[:-500]), "cut short"),
        (lambda file: file.unlink(), "No such file"),
    ],
    ids=["magic", "format", "header", "weights", "moments", "truncated", "missing"],
)
def test_a_damaged_checkpoint_is_named_and_never_loaded(shared, damage, cause):
    path, file = Run(shared()).train(1).save()
    damage(file)
    message = f"{file.name}.*{cause}"
    with pytest.raises(tinker.RequestFailedError, match=message):
        Run.resume(shared(), path, optimizer=False)
    with pytest.raises(tinker.RequestFailedError, match=message):
        sample(shared().client().create_sampling_client(model_path=path).result(), [1], max_tokens=1)

    # A run that tries to load it in place keeps its weights, and even its gradient.
    with Raw(shared()) as raw:
        run = raw.create_run()
        raw.train(run, 1, random_data(1))
        assert cause in raw.result(raw.call("load_weights", model_id=run, seq_id=2, path=path, optimizer=True))["error"]
        assert raw.gradient_norm(run, 3) == norm_after(shared(), random_data(1))


def norm_after(server, data):
    run = Run(server)
    run.backward(data)
    return run.step().metrics["unclipped_grad_l2:mean"]


def test_loading_in_place_takes_only_a_checkpoint_of_the_same_shape(shared):
    source = Run(shared(), seed=7).train(1)
    cases = [
        (Run(shared(), rank=6).save()[0], "LoRA rank 6"),
        (Run(shared(), train_mlp=False).save()[0], "train_mlp"),
        (source.client.save_weights_for_sampler("weights").result().path, "no optimizer state"),
        ("tinker://nobody/weights/nothing", "no checkpoint"),
    ]
    with Raw(shared()) as raw:
        run = raw.create_run()
        for path, cause in cases:
            assert cause in raw.result(raw.call("load_weights", model_id=run, path=path, optimizer=True))["error"]
        assert "error" not in raw.result(raw.call("load_weights", model_id=run, path=source.save()[0], optimizer=True))
        assert raw.result(raw.train(run, 1, random_data(2))).metrics == source.backward(random_data(2)).metrics


def test_checkpoints_follow_the_weights_and_not_the_models_name(private, model, tmp_path):
    folder = tmp_path / "job"
    with private(folder=folder) as server:
        run = Run(server).train(1)
        path, logprobs = run.save()[0], run.probe()
    with private(folder=folder, model_folder=write_model(tmp_path / "other", "llama", seed=1)) as server:
        with pytest.raises(tinker.BadRequestError, match="other weights"):
            Run.resume(server, path, optimizer=True)
        with pytest.raises(tinker.BadRequestError, match="other weights"):
            run.probe()
    with private(folder=folder, model_folder=shutil.copytree(model(), tmp_path / "moved")) as server:
        assert same_bits(Run.resume(server, path, optimizer=True).probe(), logprobs)
        assert same_bits(run.probe(), logprobs)
