"""A job that cannot start ends promptly, with one message."""

import socket
import subprocess

import pytest

from lib.server import BINARY
from support.runs import Run
from support.servers import assert_refuses


@pytest.mark.parametrize("starter", ["mpirun", "launch"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--colour"], "--colour is not an option"),
        (["--threads", "many"], "--threads many: it must be a whole number"),
        (["--kv-cache-memory", "3 apples"], "it must be a size"),
        (["--device", "tpu"], "it must be auto, cpu or cuda"),
        (["--kernels", "sse"], "cannot run the sse kernels"),
        (["--model", "/no/such/folder"], "neither a folder nor a model name"),
        (["--state-dir", "/proc/tinkerd"], "state directory .* cannot be used"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_bad_option_is_named(private, starter, options, message):
    assert_refuses(private(*options, ranks=3, starter=starter), message)


def test_listing_the_keys_of_a_state_directory_that_is_not_there_says_so(private):
    listed = private().ask("key", "list")
    assert (listed.returncode, listed.stdout) == (0, "")
    assert "there is no state directory" in listed.stderr


@pytest.mark.parametrize("command", ["status", "stop"])
def test_asking_the_server_of_a_state_directory_that_is_not_there_says_so(private, command):
    asked = private().ask(command)
    assert asked.returncode != 0
    assert "there is no state directory" in asked.stderr


def test_asking_a_server_that_has_stopped_says_so(private):
    with private() as server:
        pass
    asked = server.ask("status")
    assert asked.returncode != 0
    assert "it is stopped" in asked.stderr


def test_a_key_that_makes_a_new_state_directory_says_so(private):
    server = private()
    first, second, repeated = (server.ask("key", "add", name) for name in ("team-a", "team-b", "team-a"))
    assert first.stdout.startswith("tml-")
    assert f"made a new state directory, {server.state}" in first.stderr
    assert (second.returncode, second.stderr) == (0, "")
    assert repeated.returncode != 0
    assert "choose another name" in repeated.stderr


def test_a_taken_port_is_named(private):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_refuses(private("--port", port, ranks=3), f"port {port} .*already in use")


@pytest.mark.parametrize("starter", ["mpirun", "launch"])
def test_a_state_directory_serves_one_server_at_a_time(private, starter):
    with private() as first:
        assert_refuses(private("--state-dir", first.state, ranks=3, starter=starter), "in use by another tinkerd")
        assert Run(first).probe()


def test_copies_that_mpi_did_not_join_do_not_serve(private):
    assert_refuses(private(starter="alone", env={"PMI_SIZE": "3"}), "3 copies .* srun --mpi=pmix")


def test_without_mpirun_it_needs_no_temporary_directory_that_another_process_could_remove(private, tmp_path):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    private(starter="alone", env={"TMPDIR": str(temporary)}).start()
    assert not list(temporary.glob("ompi.*"))


@pytest.mark.parametrize("words", [[], ["launch"], ["stop"]], ids=str)
def test_help_and_version_start_nothing(private, tmp_path, words):
    def output(flag):
        return subprocess.run(
            [BINARY, *words, flag], env=private().env, cwd=tmp_path, capture_output=True, text=True, check=True
        ).stdout

    assert "--state-dir DIR" in output("--help")
    assert output("--version").startswith("tinkerd 0.")
    assert not (tmp_path / "tinkerd-state").exists()
