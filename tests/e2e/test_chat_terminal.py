"""tinkerd chat, with piped input and on a terminal."""

import signal
import subprocess

import pytest

from lib.server import BINARY
from support.chat_api import openai_client
from support.chat_models import write_chat_files
from support.hub import Hub
from support.models import write_model
from support.runs import Run
from support.scripted_model import ANSWER, ENDLESS_WORD, REASONING, recalled
from support.servers import samples_in_progress, write_certificate
from support.terminal import Terminal, chat, environment
from support.waiting import wait_for

SHOWN = ANSWER.replace("\x1b", "␛").replace("\x9b", "\ufffd").replace("\0", "␀")
ALT_ENTER = "\x1b\r"
CTRL_C, CTRL_D, CTRL_U, CTRL_W, UP, LEFT, HOME = "\x03", "\x04", "\x15", "\x17", "\x1b[A", "\x1b[D", "\x1b[H"


@pytest.fixture
def terminal(scripted):
    with Terminal([BINARY, "chat"], environment(scripted)) as terminal:
        terminal.expect("> ")
        yield terminal


def test_only_answers_go_to_standard_output_and_without_control_characters(scripted):
    status, output, notes = chat(scripted, "one\ntwo")
    assert (status, output) == (0, f"{SHOWN}\n" * 2)
    assert notes == f"Chatting with the base model {scripted.model} at {scripted.url}.\n" + f"{REASONING}\n" * 2


def test_a_conversation_with_a_checkpoint_gets_the_replies_that_the_openai_package_gets(private, tmp_path):
    folder = write_model(tmp_path / "model", "llama")
    write_chat_files(folder, "qwen2_5")
    with private(model_folder=folder, starter="alone") as server:
        path = Run(server).train(1).client.save_weights_for_sampler("tuned").result().path
        client = openai_client(server)
        messages, expected = [{"role": "system", "content": "Be brief, é"}], ""
        for question in ("the quick", "brown fox"):
            messages.append({"role": "user", "content": question})
            reply = client.chat.completions.create(
                model=path, messages=messages, temperature=0.7, max_tokens=30, seed=0
            )
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            expected += messages[-1]["content"]
        options = ("--system", "Be brief, é", "--temperature", 0.7, "--max-tokens", 30, "--seed", 0)
        status, output, _ = chat(server, "the quick\nbrown fox\n", path, *options)
    assert status == 0
    assert len(list(filter(str.isalnum, expected))) > 10
    assert list(filter(str.isalnum, output)) == list(filter(str.isalnum, expected))


def test_piped_lines_may_be_long_or_blank_or_commands_and_may_end_in_crlf(scripted):
    long = "é" * 200_000
    text = f"\ufeff/new\r\nforgotten\r\n /new \r\n\r\n  \n/new york\r\n{long}\r\nrecall\r\nnever sent\r\n"
    status, output, notes = chat(scripted, text, "--system", "rules")
    assert (status, output) == (2, f"{SHOWN}\n" * 3)
    answer = ("assistant", ANSWER)
    assert recalled(("system", "rules"), ("user", "/new york"), answer, ("user", long), answer) in notes
    assert chat(scripted, "one\n/quit\nrecall\n")[:2] == (0, f"{SHOWN}\n")
    assert chat(scripted, "recall\n/quit\n", "--one-message")[:2] == (0, f"{SHOWN}\n")


def test_it_says_when_a_reply_was_cut(scripted):
    status, output, notes = chat(scripted, "go on", scripted.model, "--max-tokens", 3)
    assert (status, output) == (0, ENDLESS_WORD * 3 + "\n")
    assert notes == "[the reply was cut at its limit of tokens: see --max-tokens]\n"


@pytest.mark.parametrize(
    ("text", "words", "variables", "message"),
    [
        (b"caf\xe9\n", [], {}, "not UTF-8 text: its byte 4 is 0xe9"),
        (b"a\0b\n", [], {}, "not UTF-8 text: its byte 2 is 0x00"),
        ("hi", ["no/model"], {}, "no/model"),
        ("hi", ["--temperature", "warm"], {}, "--temperature warm: it must be a number"),
        ("hi", ["--reasoning-effort", "utmost"], {}, "reasoning effort"),
        ("hi", [], {"TINKER_API_KEY": "tml-wrong"}, "key"),
        ("hi", [], {"TINKER_API_KEY": ""}, "TINKER_API_KEY is not set"),
        ("hi", [], {"TINKER_API_KEY": "tml-key\r"}, "TINKER_API_KEY must be printable"),
        ("hi", [], {"TINKER_BASE_URL": "127.0.0.1"}, "TINKER_BASE_URL must be an address"),
        ("hi", [], {"TINKER_BASE_URL": ""}, "no server is named"),
    ],
)
def test_a_mistake_is_named(scripted, tmp_path, text, words, variables, message):
    outcome = chat(scripted, text, *words, cwd=tmp_path, **variables)
    assert outcome[:2] == (2, "")
    assert message in outcome[2]


def test_the_option_wins_over_the_environment_and_that_over_the_default_directory(scripted, tmp_path):
    (tmp_path / "tinkerd-state").symlink_to(scripted.state)
    with Hub(tmp_path) as other:  # stands for any other HTTP server
        elsewhere = {"TINKER_BASE_URL": other.url + "/a/b", "TINKER_API_KEY": "tml-other"}
        assert chat(None, "hi", "--state-dir", scripted.state, **elsewhere)[0] == 0
        assert chat(None, "hi", cwd=tmp_path, TINKER_API_KEY="tml-other")[0] == 0
        assert other.requests == []
        status, _, notes = chat(None, "hi", cwd=tmp_path, **elsewhere)
        assert (status, "the HTTP status 404" in notes) == (1, True)
        assert [headers["X-API-Key"] for _, _, headers in other.requests] == ["tml-other"]


def test_a_proxy_is_used_but_not_for_loopback_or_the_administrators_key(scripted, tmp_path):
    with Hub(tmp_path) as proxy:
        assert chat(scripted, "hi", http_proxy=proxy.url)[0] == 0
        assert chat(None, "hi", "--state-dir", scripted.state, http_proxy=proxy.url)[0] == 0
        for name in ("http_proxy", "HTTP_PROXY"):
            chat(scripted, "hi", TINKER_BASE_URL="http://cluster.invalid", **{name: proxy.url})
        assert [path for _, path, _ in proxy.requests] == ["http://cluster.invalid/v1/models"] * 2


def test_tls_is_verified_and_a_servers_death_is_a_failure(scripted, private, tmp_path):
    certificate = write_certificate(tmp_path / "certificate.pem", tmp_path / "key.pem")
    tls = ("--tls-cert", certificate, "--tls-key", tmp_path / "key.pem")
    server = private(*tls, model_folder=scripted.model, starter="alone").start()
    status, _, notes = chat(server, "hi")
    assert (status, "is not trusted" in notes) == (1, True)
    assert chat(server, "hi", SSL_CERT_FILE=str(certificate))[0] == 0

    with Terminal([BINARY, "chat", "--state-dir", server.state], environment()) as terminal:
        terminal.expect("> ")
        terminal.type("go on\r")
        terminal.expect(ENDLESS_WORD)
        server.kill()
        terminal.expect("broke before the response was complete")
        status, _, notes = chat(None, "hi", "--state-dir", server.state)
        assert (status, "no server answers" in notes) == (1, True)
        server.start()
        terminal.type("recall\r")
        terminal.expect(recalled())


def test_it_ends_and_cancels_its_sample_when_its_output_is_closed(scripted):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([BINARY, "chat"], env=environment(scripted), text=True, **pipes) as process:
        print("go on", file=process.stdin, flush=True)
        assert process.stdout.read(len(ENDLESS_WORD)) == ENDLESS_WORD
        process.stdout.close()
        assert process.wait(timeout=30) == 1
        assert "cannot write the answer" in process.stderr.read()
    wait_for(lambda: samples_in_progress(scripted) == 0, "the cancellation", timeout=20)


def say(terminal, keys, answer):
    """Returns the output up to the next prompt."""
    terminal.type(keys)
    return terminal.expect(answer) + terminal.expect("> ")


def test_a_terminal_shows_reasoning_dim_and_an_error_leaves_the_conversation_as_it_was(terminal):
    assert f"\x1b[2m{REASONING}\x1b[0m\r\n\r\n{SHOWN}" in say(terminal, "hello\r", SHOWN)
    for keys in ("recall\r", UP + "\r"):
        say(terminal, keys, recalled(("user", "hello"), ("assistant", ANSWER)))
    terminal.type(CTRL_D)
    assert terminal.process.wait(timeout=30) == 0
    assert terminal.mode() == terminal.first_mode


def test_ctrl_c_stops_a_reply_and_cancels_its_sample_without_leaving(scripted, terminal):
    terminal.type("given up")
    terminal.expect("given up")
    say(terminal, CTRL_C, "[Ctrl-D leaves]")
    terminal.type("go on\r")
    terminal.expect(ENDLESS_WORD * 2)
    assert samples_in_progress(scripted) == 1
    say(terminal, CTRL_C, "[stopped]")
    wait_for(lambda: samples_in_progress(scripted) == 0, "the cancellation", timeout=20)
    terminal.type("recall\r")
    terminal.expect("recalled {user:go on:5;assistant:la,la:")


def test_a_long_paste_stays_one_message_and_keys_edit_whole_characters(terminal):
    line = "é" * 10_000
    say(terminal, f"\x1b[200~{line}\r\n{line}\r/quit\x1b[201~\r", SHOWN)
    say(terminal, f"junk{CTRL_U}b日本語 word{CTRL_W}\x7f{LEFT}\x7fé{HOME}a{ALT_ENTER}\r", SHOWN)
    answer = ("assistant", ANSWER)
    say(terminal, "recall\r", recalled(("user", f"{line}\n{line}\n/quit"), answer, ("user", "a?b日é語"), answer))


def test_the_terminal_gets_its_mode_back_when_a_signal_ends_the_chat(terminal):
    assert terminal.mode() != terminal.first_mode
    terminal.process.terminate()
    assert terminal.process.wait(timeout=30) == -signal.SIGTERM
    assert terminal.mode() == terminal.first_mode


def test_a_dumb_terminal_gets_no_escape_sequences(scripted):
    with Terminal([BINARY, "chat"], environment(scripted, TERM="dumb")) as terminal:
        assert "\x1b" not in terminal.expect("> ") + say(terminal, "x" * 5000 + "\n", SHOWN)


def test_a_line_that_the_terminal_has_cut_is_not_sent(scripted):
    with Terminal([BINARY, "chat", "--one-message"], environment(scripted)) as terminal:
        terminal.type("x" * 5000 + "\n" + CTRL_D)
        terminal.expect("the terminal cut a line")
