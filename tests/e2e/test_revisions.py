"""The state directory keeps the commit of a hub model, and --revision chooses one."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import tinker

from support.data import assert_close, same_bits
from support.hub import COMMIT, NAME, Hub
from support.keep_state import carry_on
from support.models import write_model
from support.raw import Raw
from support.runs import Run
from support.servers import assert_refuses

NEWER = "beef" + "1" * 36
OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("newer"), "llama", seed=1)


@pytest.fixture
def hub(model, newer):
    with Hub(model()) as running:
        running.commits[NEWER] = newer
        running.references |= {"v1": COMMIT, "refs/pr/2": NEWER}
        yield running


@pytest.fixture
def serve(private, hub, tmp_path):
    """Makes servers that share one state directory and one cache of the hub."""

    def make(*options, name=NAME, env=None, starter="alone", **how):
        env = hub.environment(tmp_path / "hf") | (env or {})
        return private(*options, model_folder=name, folder=tmp_path, env=env, starter=starter, **how)

    return make


def cache_snapshot(tmp_path, commit, folder, *files):
    """Does what another program does when it loads the model's newest commit, or only some files of that."""
    root = tmp_path / "hf/hub/models--lab--model"
    for kind in (f"snapshots/{commit}", "refs"):
        (root / kind).mkdir(parents=True, exist_ok=True)
    for file in files or [path.name for path in folder.iterdir()]:
        shutil.copy(folder / file, root / "snapshots" / commit)
    (root / "refs/main").write_text(commit)


def commit_of(server):
    with server:
        return server.log().split(f"model {NAME}: commit ")[1].split()[0]


def test_a_restart_keeps_its_commit_when_main_has_moved(serve, hub, newer, tmp_path):
    with serve() as server:
        run = Run(server).train(1)
        expected = run.probe()
    hub.references["main"] = NEWER
    cache_snapshot(tmp_path, NEWER, newer, "config.json", "tokenizer.json")  # as the SDK's get_tokenizer() does
    hub.requests.clear()
    for server in (serve(), serve(env=OFFLINE, starter="launch", ranks=3)):
        with server:
            assert same_bits(run.probe(), expected)
            info = run.client.get_info().model_data
            assert (info.model_name, info.tokenizer_id) == (NAME, NAME)
    assert hub.requests == []

    shutil.rmtree(tmp_path / "hf")
    assert_refuses(serve(env=OFFLINE), f"revision {COMMIT} of {NAME} cannot be had.*HF_HUB_OFFLINE")
    with serve():
        assert same_bits(run.probe(), expected)


def test_revision_chooses_a_commit_and_the_old_ones_runs_wait_for_it(serve, hub):
    with serve("--revision", "v1") as server:
        run = Run(server).train(1)
        expected = run.probe()
    hub.references["v1"] = NEWER
    assert commit_of(serve("--revision", "v1")) == COMMIT
    with serve("--revision", "refs/pr/2", starter="launch") as server:
        assert f"need --revision {COMMIT}" in server.log()
        with pytest.raises(tinker.BadRequestError, match="other weights"):
            run.probe()
    assert commit_of(serve()) == NEWER
    with serve("--revision", COMMIT, env=OFFLINE):
        assert same_bits(run.probe(), expected)
    assert commit_of(serve("--revision", "refs/pr/2", env=OFFLINE)) == NEWER


def test_asking_for_main_updates_the_model(serve, hub):
    assert commit_of(serve()) == COMMIT
    hub.references["main"] = NEWER
    assert commit_of(serve("--revision", "main")) == NEWER


def test_a_bad_revision_is_named_and_leaves_the_pin(serve, model, tmp_path):
    assert commit_of(serve()) == COMMIT
    pins = tmp_path / "state/revisions.json"
    before = pins.read_text()
    assert_refuses(serve("--revision", "v9"), f"revision v9 of {NAME} cannot be had.*does not exist")
    assert_refuses(serve("--revision", "0" * 40), "revision 0{40} of .*does not exist")
    assert_refuses(serve("--revision", "v1", env=OFFLINE), "has no revision v1.*HF_HUB_OFFLINE")
    assert_refuses(serve("--revision", "../x"), "not the name of a branch")
    assert_refuses(serve("--revision", "v1", name=model()), "is a folder, and --revision applies only")
    assert pins.read_text() == before
    pins.write_text(before.replace(COMMIT, "../.."))
    assert_refuses(serve(), "give --revision.*revisions.json is damaged")


def test_each_group_has_its_own_revision(serve, shared, model, tmp_path):
    groups = [
        {"name": "old"},
        {"name": "new", "revision": "refs/pr/2", "served_name": "new"},
        {"name": "folder", "model": str(model("qwen3"))},
    ]
    (tmp_path / "tinkerd.json").write_text(json.dumps({"revision": "v1", "groups": groups}))
    with serve("--config", tmp_path / "tinkerd.json", starter="mpirun", ranks=4) as server:
        new = Run(server, server.client().create_lora_training_client("new", rank=5).result())
        assert same_bits(Run(server).probe(), Run(shared()).probe())
        assert not same_bits(new.probe(), Run(shared()).probe())
        assert new.client.get_info().model_data.tokenizer_id == NAME
    pins = json.loads((server.state / "revisions.json").read_text())["pins"]
    assert {pin["group"]: pin["commit"] for pin in pins} == {"old": COMMIT, "new": NEWER}


def test_a_directory_of_format_1_gets_the_cached_commit_that_its_runs_were_trained_on(serve, newer, tmp_path):
    with tarfile.open(Path(__file__).parent / "kept/format-1.tar.xz") as kept:
        kept.extractall(tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())
    cache_snapshot(tmp_path, COMMIT, tmp_path / "model")
    cache_snapshot(tmp_path, NEWER, newer)
    with serve("--served-name", "kept", env=OFFLINE) as server, Raw(server) as raw:
        assert_close(carry_on(raw, expected["story"])["resumed"], expected["answers"]["resumed"], 1e-4, "logprobs")
    assert commit_of(server) == COMMIT
