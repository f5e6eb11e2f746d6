"""The examples' JSONL files, as people save them."""

import pytest

from chat import read_chats

LINE = '{"messages": [{"role": "user", "content": "caf\u00e9\u2028?"}, {"role": "assistant", "content": "oui"}]}'


@pytest.mark.parametrize(
    "content",
    [
        f"{LINE}\n{LINE}".encode(),
        f"{LINE}\r\n\r\n{LINE} \r\n\t\r\n".encode("utf-8-sig"),
        f"{LINE}\r{LINE}\r".encode(),
        f"{LINE}\r\n{LINE}\r\n".encode("utf-16"),
        f"{LINE}\n".encode("utf-8-sig") * 2,
    ],
    ids=["clean", "Windows", "CR", "UTF-16", "concatenated"],
)
def test_it_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "chats").write_bytes(content)
    chat = [{"role": "user", "content": "caf\u00e9\u2028?"}, {"role": "assistant", "content": "oui"}]
    assert read_chats(tmp_path / "chats") == [chat, chat]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"messages": [', "column 15"),
        (b"[]", 'it needs "messages"'),
        (LINE.replace("user", "guest").encode(), 'message 1 needs a "role"'),
        (LINE.replace("assistant", "user").encode(), "the assistant must have the last"),
        (b'{"messages": "caf\xe9"}', "can't decode byte 0xe9"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "chats").write_bytes(f"{LINE}\n\n".encode() + line)
    with pytest.raises(SystemExit, match=f"chats, line 3.*{message}"):
        read_chats(tmp_path / "chats")
