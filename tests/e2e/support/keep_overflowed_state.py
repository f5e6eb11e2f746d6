"""Made tests/e2e/kept/overflowed.tar.xz, with a release of format 1, which took steps that overflow:

TINKERD_BINARY=OLD PYTHONPATH=scripts:tests/e2e python -m support.keep_overflowed_state ARCHIVE
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

from lib.server import Server
from support.data import datum, logprobs_of
from support.keep_state import DATA
from support.models import shape, write_model
from support.raw import Raw


def overflow(raw):
    """Makes a run with infinite moments, and leaves it with the gradient of DATA."""
    run = raw.create_run()
    for seq_id, data in [(1, DATA), (3, [datum([3, 1, 4], [1, 4, 1], weights=[1e25] * 3)]), (5, DATA)]:
        raw.train(run, seq_id, data)
        raw.gradient_norm(run, seq_id + 1)
    path = raw.result(raw.call("save_weights", model_id=run, seq_id=7, path="moments"))["path"]
    return {"run": run, "checkpoint": path, "logprobs": logprobs_of(raw.result(raw.train(run, 8, DATA)))[0].tolist()}


def diverge(raw):
    """Returns a checkpoint whose weights are not finite."""
    run = raw.create_run()
    raw.train(run, 1, DATA)
    raw.call("optim_step", model_id=run, seq_id=2, adam_params={"learning_rate": 1e38})
    return raw.result(raw.call("save_weights", model_id=run, seq_id=3, path="weights"))["path"]


def main(archive):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder / "model", "llama", **shape(8, 2, 1, 8, 16, 1))
        (folder / "model/tokenizer.json").unlink()
        server = Server(folder / "model", folder, "--served-name", "kept", "--cache-dir", folder / "cache")
        with server, Raw(server) as raw:
            raw.model = "kept"
            story = {"in a snapshot": overflow(raw), "diverged": diverge(raw)}
        with Raw(server.start()) as raw:
            raw.model = "kept"
            story["in the journal"] = overflow(raw)
        server.kill()
        (folder / "story.json").write_text(json.dumps(story))
        with tarfile.open(archive, "w:xz") as kept:
            for part in ("model", "state", "story.json"):
                kept.add(folder / part, part)


if __name__ == "__main__":
    main(sys.argv[1])
