"""Looks at and damages the state directory of a server that is not running."""

import contextlib
import sqlite3


def query(server, sql, *values):
    with contextlib.closing(sqlite3.connect(server.state / "tinkerd.db")) as database, database:
        return database.execute(sql, values).fetchall()


def contents(server):
    return {path: path.read_bytes() for path in server.state.rglob("*") if path.is_file()}


def flip_bit(content, offset):
    changed = bytearray(content)
    changed[offset] ^= 1
    return bytes(changed)


def check(server):
    """Runs `tinkerd check`, makes sure that it has changed nothing, and returns the problems that it found."""
    before = contents(server)
    result = server.ask("check")
    assert contents(server) == before
    problems = [line for line in result.stdout.splitlines() if line.startswith("problem: ")]
    assert result.returncode == (2 if problems else 0), result.stderr
    assert f"{len(problems)} problem(s)" in result.stdout
    return problems


def recover(server):
    result = server.ask("recover")
    assert result.returncode == 0, result.stderr
    return result.stdout


def checkpoints(server, key=None):
    """Returns the key's checkpoints by path."""
    listing = server.rest_client(key).list_user_checkpoints().result()
    return {checkpoint.tinker_path: checkpoint for checkpoint in listing.checkpoints}
