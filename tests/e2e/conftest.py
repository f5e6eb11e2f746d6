import contextlib
import functools
import gc
import os
import shutil
import ssl

import pytest
import tinker
import torch
import transformers
from playwright.sync_api import expect, sync_playwright

import support.without_triton  # noqa: F401
from lib.server import Server
from support.chat_models import ChatDriver, ChatModel
from support.images import VISION_MODELS, write_vision_model
from support.models import write_model
from support.network import Network
from support.scripted_model import write_scripted_model
from support.stand_in import ASAN, STAND_IN

# The clients' default addresses are public hosts. Every client here is given ours, and any other gets a closed port.
os.environ |= dict.fromkeys(["TINKER_BASE_URL", "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"], "http://127.0.0.1:9")
os.environ["TINKER_TELEMETRY"] = "0"
torch.set_num_threads(1)
transformers.logging.disable_progress_bar()

# Each new HTTP client would parse every root certificate of the system again, even for plain HTTP.
ssl.create_default_context = functools.cache(ssl.create_default_context)

# Scanning the PCI bus is half of a small server's start in a virtual machine. Tests describe their GPUs in XML.
NO_PCI_SCAN = {"HWLOC_COMPONENTS": "-pci,-linux:pci,-linux:io"}

# These files start first, so that no worker is left with a slow one at the end while the others are idle.
SLOW_FILES = {"chaos", "cuda", "disk_faults", "gpu_check", "memory", "sampling", "scaling", "supervision", "training"}


def pytest_collection_modifyitems(items):
    items.sort(key=lambda test: test.path.stem.removeprefix("test_") not in SLOW_FILES)


def pytest_collection_finish():
    """Spares the garbage collector from searching the objects of PyTorch and transformers again and again."""
    gc.freeze()
    gc.set_threshold(50_000)  # new objects between collections; the default is 700


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A function from the name of a model in support/models.py or support/images.py to its folder."""

    @functools.cache
    def write(name="llama"):
        return (write_vision_model if name in VISION_MODELS else write_model)(tmp_path_factory.mktemp(name), name)

    return write


@pytest.fixture(scope="session")
def chat_driver():
    with ChatDriver() as driver:
        yield driver


@pytest.fixture(scope="session")
def chat_model(chat_driver, tmp_path_factory):
    """A function from the name of one of trl's templates, or from a template's source, to a ChatModel."""
    return functools.cache(
        lambda name=None, source=None: ChatModel(chat_driver, tmp_path_factory.mktemp("chat"), name, source)
    )


@pytest.fixture(scope="session")
def new_server(tmp_path_factory):
    cache = tmp_path_factory.mktemp("packed")

    def make(model, folder, *options, env=None, **how):
        env = env or {}
        if "HWLOC_XMLFILE" not in env:  # hwloc ignores that variable once its components are chosen
            env = NO_PCI_SCAN | env
        return Server(model, folder, "--cache-dir", cache, *options, env=env, **how)

    return make


@pytest.fixture(scope="module")
def shared(model, new_server, tmp_path_factory):
    """A function from a model's name and options to a running server, which the tests of one file share."""
    with contextlib.ExitStack() as servers:

        @functools.cache
        def get(name="llama", *options, ranks=2):
            quiet = ["--snapshot-interval", "1h", "--session-timeout", "1h"]
            return servers.enter_context(
                new_server(model(name), tmp_path_factory.mktemp("server"), *quiet, *options, ranks=ranks)
            )

        yield get


@pytest.fixture(scope="module")
def scripted(new_server, tmp_path_factory):
    """A running server of the model in support/scripted_model.py, which the tests of one file share."""
    folder = write_scripted_model(tmp_path_factory.mktemp("scripted"))
    with new_server(folder, tmp_path_factory.mktemp("server"), starter="alone") as server:
        yield server


@pytest.fixture
def private(model, new_server, tmp_path):
    """Makes a server that the test starts, stops or kills by itself. Whatever is left of it is killed afterwards."""
    servers = []

    def make(*options, model_folder=None, folder=None, **how):
        servers.append(
            new_server(model_folder or model(), folder or tmp_path / f"server{len(servers)}", *options, **how)
        )
        return servers[-1]

    yield make
    for server in servers:
        with contextlib.suppress(RuntimeError):  # it was never started
            server.kill()


@pytest.fixture
def on_stand_in(private):
    """Like `private`, for a server whose workers run on the stand-in for a GPU."""

    def make(*options, device="cuda", ranks=3, env=None, **how):
        options = ("--device", device, *options) if device else options
        room_for_nccl = {"STAND_IN_MEMORY": "4e9"} if ranks > 2 else {}
        return private(*options, ranks=ranks, binary=STAND_IN, env=ASAN | room_for_nccl | (env or {}), **how)

    return make


@pytest.fixture
def network(tmp_path):
    with contextlib.closing(Network(tmp_path / "network", 3)) as hosts:
        yield hosts


@pytest.fixture
def page(caplog):
    caplog.set_level("ERROR", "tinker")  # it takes Playwright's event loop for a sign of misuse
    expect.set_options(timeout=30_000)  # milliseconds
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--no-proxy-server"])
        page, errors = browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        browser.close()
    assert errors == []


@pytest.fixture(autouse=True)
def close_clients(monkeypatch):
    """Closes each test's clients, which would otherwise keep calling a port that another server may have by then."""
    clients, initialize = [], tinker.ServiceClient.__init__

    def remember(client, *arguments, **keywords):
        initialize(client, *arguments, **keywords)
        clients.append(client)

    monkeypatch.setattr(tinker.ServiceClient, "__init__", remember)
    monkeypatch.setattr(Server, "rest_client", lambda *arguments: Server.client(*arguments)._rest_client())
    yield
    for client in clients:
        for holder in filter(None, (client._session_holder, client._rest_holder)):
            holder.run_coroutine_threadsafe(holder.aclose()).result()
