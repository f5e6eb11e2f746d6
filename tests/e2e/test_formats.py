"""State directories of other releases."""

import json
import tarfile
from pathlib import Path

import pytest

from support.data import assert_close
from support.keep_state import carry_on
from support.raw import Raw
from support.runs import Run
from support.servers import assert_refuses
from support.state import check, contents, query

KEPT = sorted((Path(__file__).parent / "kept").glob("format-*.tar.xz"))


@pytest.mark.parametrize("archive", KEPT, ids=lambda archive: archive.name)
def test_a_kept_state_directory_opens_whole(private, tmp_path, archive):
    """support/keep_state.py made each of them, and recorded the answers that its release gave after a restart."""
    with tarfile.open(archive) as kept:
        kept.extractall(tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())
    server = private("--served-name", "kept", model_folder=tmp_path / "model", folder=tmp_path).start()
    assert server.key == expected["key"]
    with Raw(server) as raw:
        answers = carry_on(raw, expected["story"])
    for name, value in expected["answers"].items():
        assert_close(answers[name], value, 1e-4, name)
    assert server.stop() == 0
    assert check(server) == []


def test_a_newer_format_is_refused_untouched(private):
    with private() as server:
        Run(server).train(1)
    query(server, "PRAGMA user_version = 1000")
    before = contents(server)
    assert_refuses(server, "has format 1000.*use a newer tinkerd")
    for command in ("check", "recover"):
        assert "has format 1000" in server.ask(command).stderr
    assert contents(server) == before
