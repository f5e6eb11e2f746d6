"""Makes an archive for tests/e2e/kept/: a tiny model, and the state directory that a crashed server left.

Run it once for each new format, and never again for an old one:
    PYTHONPATH=scripts:tests/e2e python -m support.keep_state tests/e2e/kept/format-N.tar.xz
With a name that ends in -images.tar.xz, the model takes images, and the journal has some.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from tinker import types

from lib.server import Server
from support.data import logprobs_of, sequence_datum
from support.images import Images, with_input, write_vision_model
from support.models import shape, write_model
from support.raw import Raw
from support.rollouts import Rollout

DATA = [sequence_datum([3, 1, 4, 1, 5, 9, 2, 6])]
PROMPT = [3, 1, 4]
SAMPLE = {
    "seq_id": 0,
    "num_samples": 1,
    "prompt": {"chunks": [{"tokens": PROMPT}]},
    "sampling_params": {"max_tokens": 4, "seed": 1, "stop": []},
}
DIMUON = {"type": "dimuon", "learning_rate": 0.02}


def step_with_dimuon(raw, run, seq_id):
    raw.train(run, seq_id, DATA)
    assert "error" not in raw.result(raw.call("optim_step", model_id=run, seq_id=seq_id + 1, optimizer_params=DIMUON))


def train_on_a_stale_sample(raw, run, seq_id):
    """Leaves a pending gradient of stable_reinforce, for a sample from before the run's last step."""
    publish = raw.call("save_weights_for_sampler", model_id=run, seq_id=seq_id, sampling_session_seq_id=seq_id)
    request = {"sampling_session_id": raw.result(publish)["sampling_session_id"], "record_stability_info": True}
    future = raw.call("asample", **request, **SAMPLE)
    [sampled] = raw.result({"request_id": future["request_id"]}, types.SampleResponse).sequences
    step_with_dimuon(raw, run, seq_id + 1)
    rollout = Rollout(PROMPT, sampled.tokens, sampled.logprobs, *future["sample_sequence_ids"])
    assert raw.result(raw.train(run, seq_id + 3, [rollout.datum()], "stable_reinforce")).metrics["loss:sum"] != 0


def begin(raw, server):
    """Leaves a snapshot, later journal entries, a pending gradient, an unread result, a checkpoint and two samplers.
    A second run, with Dimuon, also has a snapshot, later steps and a pending gradient."""
    run, dimuon = raw.create_run(), raw.create_run(optimizer_config={"type": "dimuon", "version": 1})
    handles = {"run": run, "dimuon": dimuon, "samplers": []}
    for seq_id in (10, 20):
        step_with_dimuon(raw, dimuon, seq_id)
        raw.train(run, seq_id, DATA)
        raw.step(run, seq_id + 1)
        publish = raw.call("save_weights_for_sampler", model_id=run, seq_id=seq_id + 2, sampling_session_seq_id=seq_id)
        handles["samplers"].append(raw.result(publish)["sampling_session_id"])
        if seq_id == 10:
            server.stop()
            server.start()
    handles["checkpoint"] = raw.result(raw.call("save_weights", model_id=run, seq_id=30, path="kept"))["path"]
    handles["unread"] = raw.train(run, 31, DATA)
    raw.result(raw.train(run, 32, DATA))
    train_on_a_stale_sample(raw, dimuon, 30)
    return handles


def write_model_for_images(folder):
    sizes = shape(8, 2, 1, 8, 48, 1, head_dim=8, layer_types=["full_attention"])
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "patch_size": 4, "num_position_embeddings": 9}
    processor = {"size": {"shortest_edge": 256, "longest_edge": 512}}
    write_vision_model(folder, vision=vision, processor=processor, tokens={"image_token_id": 47}, **sizes)


def train_on_images(raw, run, folder):
    """Adds to the pending gradient, with a PNG that is there twice and a JPEG."""
    images, text = Images(folder), types.EncodedTextChunk(tokens=[3, 1])
    png, jpeg = images.random(1, 7, 19), images.random(2, 30, 21, "jpeg")
    inputs = [types.ModelInput(chunks=chunks) for chunks in ([text, png, text], [jpeg, text, png, text])]
    data = [with_input(each, [5] * each.length, weights=[1] * each.length) for each in inputs]
    assert raw.result(raw.train(run, 33, data)).metrics["loss:sum"] != 0


def carry_on(raw, handles):
    run = handles["run"]
    answers = {"unread": logprobs_of(raw.result(handles["unread"]))[0].tolist(), "norm": raw.gradient_norm(run, 40)}
    answers["trained"] = logprobs_of(raw.result(raw.train(run, 41, DATA)))[0].tolist()
    raw.result(raw.call("load_weights", model_id=run, seq_id=42, path=handles["checkpoint"], optimizer=True))
    raw.train(run, 43, DATA)
    raw.step(run, 44)
    answers["resumed"] = logprobs_of(raw.result(raw.train(run, 45, DATA)))[0].tolist()
    for index, sampler in enumerate(handles["samplers"]):
        future = raw.call("asample", sampling_session_id=sampler, **SAMPLE)
        answers[f"sampler {index}"] = raw.result(future, types.SampleResponse).sequences[0].logprobs
    if "dimuon" in handles:  # since format 3
        step_with_dimuon(raw, handles["dimuon"], 40)
        answers["dimuon"] = logprobs_of(raw.result(raw.train(handles["dimuon"], 42, DATA)))[0].tolist()
    return answers


def main(archive):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        has_images = archive.endswith("-images.tar.xz")
        if has_images:
            write_model_for_images(folder / "model")
        else:
            write_model(folder / "model", "llama", **shape(8, 2, 1, 8, 48, 1))
        (folder / "model/tokenizer.json").unlink()
        server = Server(folder / "model", folder, "--served-name", "kept", "--cache-dir", folder / "cache")
        with server, Raw(server) as raw:
            raw.model = "kept"
            handles = begin(raw, server)
            if has_images:
                train_on_images(raw, handles["run"], folder / "model")
            server.kill()
            shutil.copytree(server.state, folder / "crashed")
            server.start()
            expected = {"key": server.key, "story": handles, "answers": carry_on(raw, handles)}
        (folder / "expected.json").write_text(json.dumps(expected))
        with tarfile.open(archive, "w:xz") as kept:
            for source, target in {"model": "model", "crashed": "state", "expected.json": "expected.json"}.items():
                kept.add(folder / source, target)


if __name__ == "__main__":
    main(sys.argv[1])
