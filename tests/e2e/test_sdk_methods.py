"""Every public method of the installed SDK works, or is refused as docs/api.md says."""

import asyncio
import inspect
import re
from pathlib import Path

import pytest
import tinker
from tinker import types

from support.data import datum, random_data, same_bits
from support.runs import download

CLIENTS = [tinker.ServiceClient, tinker.TrainingClient, tinker.SamplingClient, tinker.RestClient, tinker.AdminClient]
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::tinker.ExperimentalWarning")


def documented(word):
    """Returns the methods whose status in the compatibility table of docs/api.md starts with `word`."""
    rows = re.findall(
        rf"^\| `(\w+Client)` \| (.*?) \| {word}", (Path(__file__).parents[2] / "docs/api.md").read_text(), re.M
    )
    return {f"{client}.{method}" for client, methods in rows for method in re.findall(r"`(\w+)`", methods)}


class Caller:
    """Calls SDK methods, waits for their results and records their names. It can prefer their _async variants."""

    def __init__(self, prefer_async):
        self.prefer_async, self.called = prefer_async, set()

    def __call__(self, client, name, *arguments, **keywords):
        name += "_async" * (self.prefer_async and hasattr(client, f"{name}_async"))
        self.called.add(f"{(client if inspect.isclass(client) else type(client)).__name__}.{name}")

        async def finish():
            result = await getattr(client, name)(*arguments, **keywords)
            return await result if inspect.isawaitable(result) else result

        result = asyncio.run(finish()) if name.endswith("_async") else getattr(client, name)(*arguments, **keywords)
        return result.result() if hasattr(result, "result") else result


def negated(logprobs):
    loss = -logprobs.sum()
    return loss, {"custom/negated:sum": loss}


def train_and_sample(call, server, service):
    assert call(service, "get_server_capabilities").supported_models[0].model_name == server.model
    training = call(service, "create_lora_training_client", server.model, rank=3, user_metadata={"kind": "tour"})
    data, prompt = random_data(1), tinker.ModelInput.from_ints([1, 2, 3])
    assert (
        call(training, "forward", data, "cross_entropy").metrics
        == call(training, "forward_backward", data, "cross_entropy").metrics
    )
    custom = call(
        training,
        "forward_backward_custom",
        [datum([1, 2], [2, 3])],
        lambda _, logprobs: (-logprobs[0].sum(), {"n": 1.0}),
    )
    assert custom.metrics["n"] == 1
    handle = call(service, "create_custom_loss", negated, {"logprobs": 1})
    traced = call(training, "forward_backward_custom", [datum([1, 2], [2, 3])], handle)
    assert traced.metrics["custom/negated:sum"] == pytest.approx(
        -traced.loss_fn_outputs[0]["logprobs"].to_numpy().sum()
    )
    assert call(training, "optim_step", tinker.AdamParams(learning_rate=0.01)).metrics["unclipped_grad_l2:mean"] > 0
    assert call(training, "get_info").lora_rank == 3
    paths = [
        call(training, f"save_{kind}", "one").path for kind in ("state", "weights_for_sampler", "weights_external")
    ]

    sampler = call(training, "save_weights_and_get_sampling_client")
    expected = call(sampler, "compute_logprobs", prompt)
    others = [
        call(training, "create_sampling_client", paths[1]),
        call(service, "create_sampling_client", model_path=paths[0]),
        call(tinker.SamplingClient, "create", service.holder, model_path=paths[2]),
        call(
            tinker.SamplingClient,
            "from_sampler_handle",
            call(sampler, "get_sampler_handle"),
        ),
    ]
    assert [call(other, "compute_logprobs", prompt) for other in others] == [expected] * 4
    assert len(call(sampler, "sample", prompt, 2, tinker.SamplingParams(max_tokens=2)).sequences) == 2
    assert call(sampler, "get_base_model") == server.model
    call(sampler, "on_queue_state_change", tinker.lib.api_future_impl.QueueState.ACTIVE, None)
    for client in (training, sampler):
        assert call(client, "get_tokenizer").decode(call(client, "get_tokenizer").encode("the fox")) == "the fox"
    for name in ("create_training_client_from_state", "create_training_client_from_state_with_optimizer"):
        assert (
            call(call(service, name, paths[0]), "forward", data, "cross_entropy").metrics
            == training.forward(data, "cross_entropy").result().metrics
        )
    for client in (service, training):
        assert call(client, "get_console_url")
    for client in (service, training, sampler):
        call(client, "get_telemetry")
    return training.model_id, paths, sampler


def manage(call, server, service, run, paths, sampler, folder):
    rest, session = call(service, "create_rest_client"), run.split(":")[0]
    call(rest, "get_telemetry")
    assert call(rest, "get_server_capabilities").supported_models[0].max_context_length == 640
    described = call(rest, "get_training_run", run)
    assert described == call(rest, "get_training_run_by_tinker_path", paths[0])
    assert (described.user_metadata, described.last_checkpoint.tinker_path) == ({"kind": "tour"}, paths[0])
    assert described in call(rest, "list_training_runs").training_runs
    assert call(rest, "get_weights_info_by_tinker_path", paths[0]).lora_rank == 3
    assert [each.tinker_path for each in call(rest, "list_user_checkpoints", limit=3).checkpoints] == paths[::-1]
    assert run in call(rest, "get_session", session).training_run_ids
    assert call(rest, "list_sessions").sessions[0] == session
    assert call(rest, "get_sampler", sampler._sampling_session_id).base_model == server.model
    call(rest, "assign_session_project", session, session)
    (found,) = call(rest, "search_sessions", types.SessionSearchRequest(project_ids=[session])).sessions
    assert (found.session_id, found.checkpoints_count) == (session, 3)
    assert len(call(rest, "search_checkpoints", types.CheckpointSearchRequest(project_ids=[session])).checkpoints) == 3

    call(rest, "publish_checkpoint_from_tinker_path", paths[0])
    call(rest, "publish_checkpoint_from_tinker_path", paths[1])
    call(rest, "unpublish_checkpoint_from_tinker_path", paths[1])
    call(rest, "set_checkpoint_ttl_from_tinker_path", paths[1], 3600)
    listed = call(rest, "list_checkpoints", run).checkpoints[::-1]
    assert [(each.public, each.expires_at is not None) for each in listed] == [
        (True, False),
        (False, True),
        (False, False),
    ]

    assert len(call(rest, "get_external_weights_urls", paths[2]).urls) == 2
    upload = call(rest, "external_weights_upload_start", server.model, tinker.LoraConfig(rank=3))
    for file in download(rest, paths[2], folder).iterdir():
        upload.urls[file.name].upload(file)
    copies = [
        call(rest, "external_weights_upload_finish", upload.upload_id).tinker_path,
        call(rest, "copy_weights", paths[0], "other"),
        call(service, "copy_weights", paths[1]),
    ]
    call(rest, "delete_checkpoint", run, "weights/one")
    call(rest, "delete_checkpoint_from_tinker_path", paths[1])
    assert len(rest.list_checkpoints(run).result().checkpoints) == 1
    prompt = tinker.ModelInput.from_ints([1, 2, 3])
    scores = [
        service.create_sampling_client(model_path=path).result().compute_logprobs(prompt).result()[1:]
        for path in copies
    ]
    assert same_bits(scores, [sampler.compute_logprobs(prompt).result()[1:]] * 3)


def be_refused(call, server, session):
    rest, admin = server.rest_client(), tinker.AdminClient(base_url=server.url, api_key=server.key)
    call(admin, "get_telemetry")
    before = set(call.called)
    day = "2026-01-01T00:00:00Z", "2026-01-02T00:00:00Z"
    hosted = [("get_audit_log",), ("get_billing_usage", *day), ("get_current_checkpoint_storage_usage",)]
    for client, method in [
        (rest, ("export_session_trace", session)),
        *((each, method) for each in (rest, admin) for method in hosted),
    ]:
        with pytest.raises(tinker.NotFoundError, match="only hosted Tinker"):
            call(client, *method)
    with pytest.raises((RuntimeError, tinker.NotFoundError), match=r"JWT|only hosted Tinker"):
        call(rest, "whoami")
    return call.called - before


def test_every_public_method_works_or_is_a_documented_refusal(private, tmp_path, monkeypatch):
    called, refused = set(), set()
    with private() as server:
        monkeypatch.setenv("TINKER_BASE_URL", server.url)  # for a sampler that is made from a handle
        monkeypatch.setenv("TINKER_API_KEY", server.key)
        for prefer_async in (False, True):
            call, service = Caller(prefer_async), server.client(project_id="ours")
            run, paths, sampler = train_and_sample(call, server, service)
            manage(call, server, service, run, paths, sampler, tmp_path / f"files{prefer_async}")
            refused |= be_refused(call, server, run.split(":")[0])
            call(service, "close", "success")
            called |= call.called

    def plain(names):
        return {name.removesuffix("_async") for name in names}

    public = {
        f"{client.__name__}.{name}"
        for client in CLIENTS
        for name, _ in inspect.getmembers(client, inspect.isroutine)
        if not name.startswith("_")
    }
    assert public - called == set()
    assert plain(refused) == documented("Refused")
    assert plain(public - refused) == documented("Works")
