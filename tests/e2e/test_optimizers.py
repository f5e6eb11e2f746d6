"""A run has one optimizer, which the API, the journal and checkpoints all name. These tests are of that, and not of the
optimizers' arithmetic."""

import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
import tinker
from tinker.types.optimizer import OptimizerConfigBase, OptimParamsBase

from lib.server import BINARY
from support.data import random_data, same_bits
from support.exports import export, upload
from support.raw import Raw
from support.runs import HEADER, PROPORTIONAL_ADAM, Run, adapter_files, draw, hash_of, read_checkpoint
from support.servers import HEAD, QUICK_RESTARTS, SMALL_MICRO_BATCHES, WORKER, layout, scale_to
from support.stand_in import ROOT
from support.state import check, checkpoints, query, recover

DIMUON = tinker.DimuonOptimizerConfig()
CONFIGS = {"adamw": {"type": "adamw"}, "dimuon": {"type": "dimuon", "version": 1}}


class DimuonRun(Run):
    def __init__(self, server, client=None, **settings):
        super().__init__(server, client, optimizer=DIMUON, **settings)

    def step(self, **settings):
        return self.client.optim_step(tinker.DimuonParams(**{"learning_rate": 0.02, **settings})).result()


RUNS = {"adamw": Run, "dimuon": DimuonRun}
OTHER = {"adamw": "dimuon", "dimuon": "adamw"}


def config_of(info):
    return info.optimizer_config.model_dump()


def copy_of(server, path):
    return server.client(project_id="copies").copy_weights(path).result()


def same_state(one, other):
    one, other = one.checkpoint(), other.checkpoint()
    return (one.steps, one.optimizer) == (other.steps, other.optimizer) and same_bits(one.arrays, other.arrays)


@pytest.mark.parametrize(("name", "arrays"), [("adamw", 3), ("dimuon", 2)])
def test_a_run_and_its_checkpoints_name_their_optimizer(shared, name, arrays):
    server = shared()
    run, rest = RUNS[name](server).train(1), server.rest_client()
    path, file = run.save()
    saved = read_checkpoint(file)
    assert (saved.optimizer, len(saved.arrays), saved.steps) == (name, arrays, 1)
    assert config_of(run.client.get_info()) == CONFIGS[name]
    for each in (path, copy_of(server, path)):
        assert config_of(rest.get_weights_info_by_tinker_path(each).result()) == CONFIGS[name]
    assert {each["id"]: each["optimizer"] for each in server.status()["runs"]}[run.client.model_id] == name


def test_a_run_that_resumes_with_its_state_keeps_the_optimizer_and_goes_on_to_the_same_bits(shared):
    run = DimuonRun(shared()).train(1, 2)
    resumed = DimuonRun.resume(shared(), copy_of(shared(), run.save()[0]), optimizer=True)
    assert config_of(resumed.client.get_info()) == CONFIGS["dimuon"]
    assert same_state(resumed.train(3), run.train(3))


@pytest.mark.parametrize("name", RUNS)
def test_the_weights_alone_start_a_run_with_the_other_optimizer(shared, name):
    source = RUNS[OTHER[name]](shared()).train(1)
    path, file = source.save()
    client = shared().client().create_training_client_from_state(path, optimizer=DIMUON if name == "dimuon" else None)
    run = RUNS[name](shared(), client.result())
    fresh = run.checkpoint()
    assert (fresh.optimizer, fresh.steps) == (name, 0)
    assert same_bits(fresh.weights, read_checkpoint(file).weights)
    assert not fresh.arrays[1:].any()
    assert not same_bits(run.train(2).probe(), source.probe())


def test_the_weights_of_a_dimuon_run_are_sampled_downloaded_and_uploaded(shared, tmp_path):
    server = shared()
    run = DimuonRun(server).train(1, 2)
    path = run.client.save_weights_for_sampler("sampled").result().path
    assert draw(server.client().create_sampling_client(model_path=path).result()) == draw(run.sampler())
    uploaded = upload(server, export(run, tmp_path / "adapter"), rank=5)
    again = DimuonRun(server, server.client().create_training_client_from_state(uploaded, optimizer=DIMUON).result())
    assert same_bits(again.probe(), run.probe())


@pytest.mark.parametrize("name", RUNS)
def test_the_state_of_another_optimizer_is_refused_by_name_and_the_run_is_unchanged(shared, name):
    """Older SDKs load a checkpoint into a run that exists already."""
    other = OTHER[name]
    source = RUNS[other](shared()).train(1)
    path, _ = source.save()
    run, expected = (RUNS[name](shared()).train(2) for _ in range(2))
    for each in (run, expected):
        each.backward(random_data(3))
    with Raw(shared()) as raw:

        def load(**fields):
            return raw.result(raw.call("load_weights", model_id=run.client.model_id, path=path, **fields))

        assert f"state of the optimizer {other}, and this run uses {name}" in load(optimizer=True)["error"]
        error = load(optimizer=False, optimizer_config=CONFIGS[other])["error"]
        assert re.search(f"asks for {other}.*this run, which is {name}", error)
        for each in (run, expected):
            each.step()
        assert same_state(run, expected)

        assert "error" not in load(optimizer=False, optimizer_config=CONFIGS[name])
        assert same_bits(run.probe(), source.probe())
        assert not run.checkpoint().arrays[1:].any()

        session = raw.call("create_session", tags=[])["session_id"]
        new_run = {"session_id": session, "model_seq_id": 0, "path": path, "optimizer": True}
        refused = raw.post("load_weights", json=new_run | {"optimizer_config": CONFIGS[name]})
        assert refused.status_code == 400
        assert re.search(f"asks for {name}.*state that is loaded, which is {other}", refused.text)
        assert "error" not in raw.result(raw.call("load_weights", **new_run, optimizer_config=CONFIGS[other]))


BAD_STEPS = {
    "adamw": {
        "parameters of the optimizer dimuon, and this run was created with adamw": tinker.DimuonParams(learning_rate=1),
        "optimizer lion is not supported: this server has adamw, dimuon": OptimParamsBase(type="lion"),
    },
    "dimuon": {
        "parameters of the optimizer adamw, and this run was created with dimuon": tinker.AdamParams(),
        "learning_rate is (missing|required)": OptimParamsBase(type="dimuon"),
        "learning_rate must be": OptimParamsBase(type="dimuon", learning_rate=-1),
        "beta1 must be": OptimParamsBase(type="dimuon", learning_rate=1, beta1=1),
        "grad_clip_norm must be a finite number": OptimParamsBase(type="dimuon", learning_rate=1, grad_clip_norm="1"),
        "dimuon has no setting weight_decay": OptimParamsBase(type="dimuon", learning_rate=1, weight_decay=0.1),
    },
}


@pytest.mark.parametrize("name", RUNS)
def test_bad_parameters_are_refused_by_name_and_the_gradient_is_kept(shared, name):
    run = RUNS[name](shared())
    run.backward(random_data(1))
    for message, parameters in BAD_STEPS[name].items():
        with pytest.raises(tinker.RequestFailedError, match=message):
            run.client.optim_step(parameters).result()
    run.step()
    assert same_state(run, RUNS[name](shared()).train(1))


def test_a_step_may_have_both_kinds_of_parameters_if_they_agree(shared):
    adamw = {"type": "adamw"}
    run = Run(shared(), optimizer=OptimizerConfigBase(**adamw, version=1))
    with Raw(shared()) as raw:

        def step(typed):
            both = {"adam_params": PROPORTIONAL_ADAM, "optimizer_params": typed}
            return raw.result(raw.call("optim_step", model_id=run.client.model_id, **both))

        for seed, typed in enumerate([adamw, adamw | PROPORTIONAL_ADAM | {"beta1": 0.9}], 1):
            run.backward(random_data(seed))
            assert "differ in eps" in step(adamw | {"eps": 1})["error"]
            assert "differ in weight_decay" in step(adamw | {"weight_decay": 0.1})["error"]
            assert "adamw has no setting amsgrad" in step(adamw | {"amsgrad": True})["error"]
            assert "cannot go with the optimizer_params of dimuon" in step({"type": "dimuon"})["error"]
            assert "error" not in step(typed)
    assert same_state(run, Run(shared()).train(1, 2))


def test_settings_that_are_left_out_have_the_defaults_of_the_sdk(shared):
    given, left_out = DimuonRun(shared()).train(1, 2), DimuonRun(shared())
    for seed in (1, 2):
        left_out.backward(random_data(seed))
        left_out.client.optim_step(OptimParamsBase(type="dimuon", learning_rate=0.02)).result()
    assert same_state(left_out, given)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"type": "dimuon", "version": 2}, "version 2 of the optimizer dimuon is not supported"),
        ({"type": "adamw", "version": 2}, "version 2 of the optimizer adamw is not supported"),
        ({"type": "dimuon", "nesterov": True}, "dimuon has no setting nesterov"),
        ({"type": "adamw", "amsgrad": True}, "adamw has no setting amsgrad"),
    ],
)
def test_an_unknown_version_or_variant_is_refused_by_name(shared, config, message):
    with pytest.raises(tinker.BadRequestError, match=message):
        Run(shared(), optimizer=OptimizerConfigBase(**config))


@pytest.mark.parametrize(
    ("interval", "stages", "stage_size"),
    [
        pytest.param("1h", 1, 1, id="from the journal"),
        pytest.param("0.001s", 1, 1, id="from snapshots", marks=pytest.mark.long),
        pytest.param("0.001s", 2, 2, id="split across ranks", marks=pytest.mark.long),
    ],
)
def test_a_dimuon_run_survives_a_kill_of_the_head_and_of_a_worker(shared, private, interval, stages, stage_size):
    split, ranks = layout(stages, stage_size) if stages > 1 else (), 1 + stages * stage_size
    server = private(*QUICK_RESTARTS, *split, "--snapshot-interval", interval, ranks=ranks, starter="launch").start()
    run = DimuonRun(server).train(1, 2)
    for starts, (seed, victim) in enumerate([(3, HEAD), (4, WORKER)], 2):
        run.backward(random_data(seed))
        server.rank_processes()[victim].kill()
        server.await_log("ready at", count=starts)
        run.step()
    undisturbed = shared("llama", *split, ranks=ranks) if split else shared()
    assert same_bits(run.probe(), DimuonRun(undisturbed).train(1, 2, 3, 4).probe())


def test_runs_with_different_optimizers_evict_each_other_and_lose_nothing(shared, private):
    with private("--adapter-memory", "1K", starter="alone") as server:
        runs = {name: make(server) for name, make in RUNS.items()}
        for seed in (1, 2, 3):
            for run in runs.values():
                run.train(seed)
        assert server.log().count("another run needs the room") >= 5
        for name, run in runs.items():
            assert same_bits(run.probe(), RUNS[name](shared()).train(1, 2, 3).probe())


def test_a_replica_that_wakes_gets_the_momentum(shared, private):
    """Each request is one micro-batch, so the number of replicas changes no bit."""
    server = private(*SMALL_MICRO_BATCHES, "--snapshot-interval", "1h", ranks=3).start()
    run, expected = DimuonRun(server), DimuonRun(shared())
    for seed, replicas in enumerate([1, 1, 2, 2, 2, 2, 1]):
        for each in (run, expected):
            each.backward(random_data(seed, [40]))
        scale_to(server, replicas)
        for each in (run, expected):
            each.step()
    assert same_state(run, expected)


def test_a_lost_database_gives_back_the_checkpoint_and_the_snapshot_with_their_optimizer(shared, private):
    server = private(starter="alone").start()
    run = DimuonRun(server).train(1)
    saved = run.client.save_state("saved").result().path
    run.train(2)
    assert server.stop() == 0
    (server.state / "tinkerd.db").write_bytes(b"")
    recover(server)
    assert check(server) == []
    [snapshot] = set(checkpoints(server.start())) - {saved}
    expected = DimuonRun(shared()).train(1, 2, 3).probe()
    assert same_bits(DimuonRun.resume(server, saved, optimizer=True).train(2, 3).probe(), expected)
    assert same_bits(DimuonRun.resume(server, snapshot, optimizer=True).train(3).probe(), expected)


def test_a_file_that_does_not_fit_its_optimizer_is_refused_and_the_server_carries_on(private):
    server = private(starter="alone").start()
    adamw, dimuon = Run(server).train(1), DimuonRun(server).train(1)
    saved = {"number 200, which this tinkerd does not know": (200, *dimuon.save()), "not fit": (0, *dimuon.save())}
    expected = adamw.probe()
    assert server.stop() == 0
    for optimizer, _, file in saved.values():
        content = file.read_bytes()
        header = content[:55] + bytes([optimizer])
        file.write_bytes(header + hash_of(header) + content[HEADER.size :])
    snapshots = [
        server.state / "adapters" / name for (name,) in query(server, "SELECT snapshot FROM runs ORDER BY number")
    ]
    assert adapter_files(server) >= set(snapshots)
    shutil.copy(*snapshots)
    server.start()
    for message, (_, path, _) in saved.items():
        with pytest.raises(tinker.RequestFailedError, match=message):
            Run.resume(server, path, optimizer=True)
    with pytest.raises(tinker.RequestFailedError, match=r"not this run's snapshot.*optimizer adamw"):
        dimuon.probe()
    assert same_bits(adamw.probe(), expected)


def test_the_migration_to_format_3_does_not_hide_damage_to_a_run(private, tmp_path):
    with tarfile.open(Path(__file__).parent / "kept/format-2.tar.xz") as kept:
        kept.extractall(tmp_path)
    server = private("--served-name", "kept", model_folder=tmp_path / "model", folder=tmp_path, starter="alone")
    query(server, "UPDATE runs SET seed = seed + 1")
    run = json.loads((tmp_path / "expected.json").read_text())["story"]["run"]
    with Raw(server.start()) as raw:
        assert "do not match their checksum" in raw.result(raw.step(run, 40))["error"]


def test_the_plan_counts_only_the_state_that_the_optimizer_has():
    def plan(name):
        command = [BINARY, "plan", "--model", "Qwen3-8B", "--gpu-memory", "80G", "--optimizer", name, "--json"]
        return subprocess.run(
            command, cwd=ROOT / "tests/cuda/trace/models", capture_output=True, text=True, check=False
        )

    reports = {name: json.loads(plan(name).stdout) for name in RUNS}
    parameters = 32 * sum(reports["adamw"]["replicas"][0]["lora_parameters_per_rank"].values())
    adamw, dimuon = (reports[name]["memory"][0] for name in RUNS)
    assert [adamw["optimizer"], dimuon["optimizer"]] == list(RUNS)
    assert [adamw["host"]["snapshot"], dimuon["host"]["snapshot"]] == [12 * parameters, 8 * parameters]
    assert 14 * parameters < dimuon["parts"]["run"] < adamw["parts"]["run"]
    assert dimuon["sampler"] == adamw["sampler"]
    assert "optimizer lion is not supported" in plan("lion").stderr
