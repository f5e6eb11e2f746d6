"""A run belongs to its base model's settings and weights, and to nothing else about the model's files."""

import contextlib
import ctypes
import json
import mmap
import os
import shutil
import sqlite3
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tinker

from support.data import assert_close, logprobs_of, random_data, same_bits
from support.edits import config_with, edit_json, flip_bit, overwrite, tensors_with
from support.keep_state import carry_on
from support.models import LLAMA3_ROPE, RECIPES, write_model
from support.quantized import FP8, INT4, MXFP4, quantize, twin_of
from support.raw import Raw, training_message
from support.runs import Run
from support.servers import assert_refuses, replica_states
from support.waiting import wait_for

DATA = random_data(999, [40])
PARKS = ("--min-replicas", 0)
MATRIX = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model(), tmp_path / "model")


@pytest.fixture
def serve(private, folder, tmp_path):
    """Makes servers that share one state directory, and a cache that no other test uses."""

    def make(*options, model_folder=folder, starter="alone", **how):
        options = ("--cache-dir", tmp_path / "cache", *options)
        return private(*options, model_folder=model_folder, folder=tmp_path, starter=starter, **how)

    return make


def query(server, sql, *values):
    """The server must not be running."""
    with contextlib.closing(sqlite3.connect(server.state / "tinkerd.db")) as database, database:
        return database.execute(sql, values).fetchall()


def fingerprint(server):
    """Starts and stops the server, and returns the fingerprint that it gives a new run."""
    with server, Raw(server) as raw:
        raw.create_run()
    return query(server, "SELECT fingerprint FROM runs ORDER BY number")[-1][0]


def park(server, *states):
    assert server.ask("scale", states.count("active")).returncode == 0
    wait_for(lambda: replica_states(server) == list(states), f"the replicas to be {states}")


def change_head_rows(tensors):
    tensors["model.embed_tokens.weight"][20:120] *= 2
    return tensors


EDITS = {
    "rope_theta": config_with(rope_parameters=LLAMA3_ROPE | {"rope_theta": 501.0}),
    "rope's factor": config_with(rope_parameters=LLAMA3_ROPE | {"factor": 4.0}),
    "rms_norm_eps": config_with(rms_norm_eps=1e-3),
    "mlp_bias": config_with(mlp_bias=False),
    "100 rows of the head": tensors_with(change_head_rows),
    "one bit, in place": lambda folder: flip_bit(folder, MATRIX),
}


def test_a_step_fails_if_a_part_of_it_was_refused_while_the_model_was_edited(serve, model, folder):
    with serve() as server:
        run = Run(server)
        run.backward(random_data(1))
    next(iter(EDITS.values()))(folder)
    with server, pytest.raises(tinker.BadRequestError, match="other weights or other settings"):
        run.backward(random_data(2))
    shutil.copytree(model(), folder, dirs_exist_ok=True)
    with server, pytest.raises(tinker.RequestFailedError, match="gradient was discarded"):
        run.step()


def test_a_run_is_held_back_while_its_model_is_edited(serve, model, folder):
    with serve() as server:
        run = Run(server).train(1)
        path, expected = run.save()[0], run.probe()
    for name, edit in EDITS.items():
        edit(folder)
        with server:
            assert "cannot go on" in server.log(), name
            for ask in (run.probe, lambda: Run.resume(server, path, optimizer=True)):
                with pytest.raises(tinker.BadRequestError, match="other weights or other settings"):
                    ask()
        shutil.copytree(model(), folder, dirs_exist_ok=True)
    with server:
        assert same_bits(run.probe(), expected)


def test_every_kind_of_tensor_counts(serve, tmp_path):
    folder = write_model(tmp_path / "experts", "qwen3_5_moe", multimodal=True)
    server = serve(model_folder=folder)
    seen = [fingerprint(server)]
    for tensor in ("mlp.experts.down_proj", "linear_attn.conv1d.weight", "linear_attn.dt_bias", "mlp.gate.weight"):
        flip_bit(folder, f"model.language_model.layers.3.{tensor}", 0.9)
        seen.append(fingerprint(server))
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize(
    ("scheme", "suffixes"),
    [(FP8((24, 32)), ["", "_scale_inv"]), (MXFP4(), ["_blocks", "_scales"]), (INT4(), ["_packed", "_scale"])],
)
def test_every_quantized_value_and_scale_counts_however_many_ranks_hash_them(serve, folder, tmp_path, scheme, suffixes):
    quantize(folder, scheme)
    seen = [fingerprint(serve("--random-weights", model_folder=each)) for each in (folder, twin_of(folder))]
    seen.append(fingerprint(serve()))
    for suffix in suffixes:
        flip_bit(folder, MATRIX + suffix, 0)
        seen.append(fingerprint(serve()))
    assert len(set(seen)) == len(seen)
    shutil.rmtree(tmp_path / "cache")
    assert fingerprint(serve("--ranks-per-replica", 3, starter="mpirun", ranks=4)) == seen[-1]


def test_an_edit_through_a_mapping_that_was_written_before_the_start_is_noticed(serve, folder):
    """The kernel updates a file's times at the first write to a page, and then not until the page is written back."""
    content = np.memmap(folder / "model.safetensors", mode="r+")
    content[-2000] ^= 1
    server = serve()
    before = fingerprint(server)
    content[-2000] ^= 1
    assert fingerprint(server) != before


def test_a_copy_that_computes_the_same_is_the_same_model_however_many_ranks_hash_it(serve, folder, tmp_path):
    expected = fingerprint(serve())
    copy = tmp_path / "copy"
    copy.mkdir()
    config = json.loads((folder / "config.json").read_text())
    config |= {"dtype": "float32", "transformers_version": "9", "eos_token_id": 7, "max_position_embeddings": 600}
    (copy / "config.json").write_text(json.dumps(dict(reversed(config.items()))))
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    files = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        safetensors.torch.save_file({name: tensors[name].float() for name in files if files[name] == file}, copy / file)
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    server = serve("--ranks-per-replica", 2, model_folder=copy, starter="mpirun", ranks=5)
    assert fingerprint(server) == expected
    assert server.log().count("hashing the weights") == 1
    assert "on 4 rank(s)" in server.log()


def share_read(path, action):
    """Returns the share of a file's pages that the action brings into the page cache."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    action()
    content = np.memmap(path, mode="r")
    pages = (ctypes.c_ubyte * -(-content.size // mmap.PAGESIZE))()
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(content.ctypes.data), ctypes.c_size_t(content.size), pages) == 0
    return np.mean(np.frombuffer(pages, np.uint8) & 1)


def test_a_restart_on_an_unchanged_model_does_not_read_its_weights(serve, model, tmp_path):
    folder = shutil.copytree(model("wide"), tmp_path / "wide")
    server, weights = serve(model_folder=folder), folder / "model.safetensors"
    assert share_read(weights, lambda: server.start().stop()) == 1
    assert share_read(weights, lambda: server.start().stop()) < 0.25  # the header, and what the kernel reads ahead
    assert share_read(packed_file(tmp_path), lambda: server.start().stop()) < 0.25
    assert "hashing" not in server.log()


def test_a_damaged_record_of_the_fingerprint_is_not_believed(serve, tmp_path):
    server = serve()
    expected = fingerprint(server)
    (record,) = (tmp_path / "cache").glob("*.fingerprint")
    overwrite(record, 3, b"0" if record.read_bytes()[3:4] != b"0" else b"1")
    assert fingerprint(server) == expected


def test_without_a_cache_a_wake_does_not_hash_again(serve, tmp_path):
    expected = fingerprint(serve())
    (tmp_path / "file").touch()
    with serve(*PARKS, "--cache-dir", tmp_path / "file") as server:
        park(server, "parked")
        Run(server).probe()
        assert server.log().count("hashing the weights") == 1
    assert query(server, "SELECT DISTINCT fingerprint FROM runs") == [(expected,)]


@pytest.mark.parametrize(
    ("edit", "cause"), [("rope_theta", "settings of config.json"), ("100 rows of the head", "weights")]
)
def test_a_parked_replica_does_not_wake_as_another_model(serve, model, folder, edit, cause):
    with serve(*PARKS) as server, Raw(server) as raw:
        run = raw.create_run()
        expected = logprobs_of(raw.result(raw.train(run, 1, DATA)))
        raw.result(raw.call("optim_step", model_id=run, seq_id=2, adam_params={"learning_rate": 0}))
        park(server, "parked")
        EDITS[edit](folder)
        future = raw.train(run, 3, DATA)
        server.await_log("cannot wake", timeout=20)
        assert f"the {cause} in {folder} have changed" in raw.poll(future).json()["queue_state_reason"]
        shutil.copytree(model(), folder, dirs_exist_ok=True)
        assert same_bits(logprobs_of(raw.result(future)), expected)


def packed_file(tmp_path):
    return max((tmp_path / "cache").iterdir(), key=lambda path: path.stat().st_size)


def zero_page(where):
    return lambda path: overwrite(path, int((path.stat().st_size - 4096) * where), bytes(4096))


DAMAGE = [zero_page(0), zero_page(0.6), zero_page(1), lambda path: os.truncate(path, 8192)]


def test_a_damaged_packed_file_is_rebuilt_at_a_start_a_wake_and_the_next_request(serve, tmp_path):
    server = serve(*PARKS).start()
    run = Run(server).train(1)
    expected, path = run.probe(), packed_file(tmp_path)
    content = path.read_bytes()

    def check(damage, before, after):
        before()
        damage(path)
        after()
        assert same_bits(run.probe(), expected)
        assert path.read_bytes() == content

    for damage in DAMAGE:
        check(damage, server.stop, server.start)
        check(damage, lambda: park(server, "parked"), lambda: None)
        check(damage, lambda: None, lambda: None)
        assert server.log().count("is damaged; packing the weights again") == 3
        assert "hashing" not in server.log()


def two_groups(tmp_path, first, second):
    groups = [{"name": "first", **first}, {"name": "second", **second}]
    (tmp_path / "tinkerd.json").write_text(json.dumps({"groups": groups}, default=str))
    return "--config", tmp_path / "tinkerd.json"


@pytest.mark.parametrize("change", [{"rms_norm_eps": 0.1}, {"eos_token_id": 7}], ids=str)
def test_two_groups_with_different_settings_may_not_share_a_name(serve, folder, model, tmp_path, change):
    edit_json(folder / "config.json", **change)
    config = two_groups(tmp_path, {"served_name": "ours"}, {"model": model(), "served_name": "ours"})
    assert_refuses(serve(*config, starter="mpirun", ranks=3), "under the name ours, or different settings")


@pytest.fixture
def format_1(tmp_path):
    """Unpacks the kept directory of format 1 and its model, and returns what it should answer."""
    with tarfile.open(Path(__file__).parent / "kept/format-1.tar.xz") as kept:
        kept.extractall(tmp_path / "kept")
    (tmp_path / "kept/state").rename(tmp_path / "state")
    return json.loads((tmp_path / "kept/expected.json").read_text())


def test_runs_of_format_1_find_their_model_and_then_notice_edits(serve, model, format_1, tmp_path):
    kept, story = tmp_path / "kept/model", format_1["story"]
    edited = shutil.copytree(kept, tmp_path / "edited")  # it has the same format 1 fingerprint
    edit_json(edited / "config.json", rms_norm_eps=0.1)
    serve("--served-name", "kept", model_folder=model()).start().stop()

    config = two_groups(tmp_path, {"model": edited}, {"model": kept, "served_name": "kept"})
    with serve(*config, model_folder=edited, starter="mpirun", ranks=3) as server, Raw(server) as raw:
        answers = carry_on(raw, story)
        load = raw.call("load_weights", model_id=raw.create_run(), seq_id=1, path=story["checkpoint"], optimizer=True)
        assert "another base model" in raw.result(load)["error"]
    for name, value in format_1["answers"].items():
        assert_close(answers[name], value, 1e-4, name)

    with serve("--served-name", "kept", model_folder=edited) as server, Raw(server) as raw:
        response = raw.send_training(training_message(story["run"], 50, DATA).SerializeToString())
        assert response.status_code == 400
        assert "other settings" in response.text


# State directories hold these numbers, so they may never change. Each pair is format 1's fingerprint and today's.
RANDOM_WEIGHTS = {
    "llama": (3174365990438421719, -5731529549669267681),
    "qwen3_moe": (-8077495787335830650, -2177983991299859283),
    "qwen3_5_moe": (7355856258432080851, -5127618448090824673),
}
KEPT_MODEL = 5613999536858774950


@pytest.mark.parametrize("family", RANDOM_WEIGHTS)
def test_fingerprints_stay_as_they_were_released(serve, tmp_path, family):
    config_class, settings, _ = RECIPES[family]
    config_class(**settings).save_pretrained(tmp_path / "config")
    server, (old, new) = serve("--random-weights", model_folder=tmp_path / "config"), RANDOM_WEIGHTS[family]
    assert fingerprint(server) == new
    query(server, "UPDATE runs SET fingerprint = ?", old)
    server.start().stop()
    assert query(server, "SELECT fingerprint FROM runs") == [(new,)]


def test_the_fingerprint_of_stored_weights_stays_as_it_was_released(serve, format_1, tmp_path):
    assert fingerprint(serve(model_folder=tmp_path / "kept/model")) == KEPT_MODEL
