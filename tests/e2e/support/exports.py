"""Helpers that download and upload adapters in PEFT's format."""

import tinker
import torch
import transformers
from tinker_cookbook import weights

from support.data import assert_close, random_data, same_bits
from support.runs import Run, download

DATA = random_data(999, [40])


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


def assert_gives_the_logprobs_of(model, run):
    with torch.no_grad():
        logits = model(torch.tensor([DATA[0].model_input.to_ints()])).logits[0]
    logprobs = logits.log_softmax(-1).gather(-1, DATA[0].loss_fn_inputs["target_tokens"].to_torch()[:, None])[:, 0]
    assert_close(logprobs, run.forward(DATA)[0], 1e-4, "logprobs")


def export(run, folder, **how):
    path = run.client.save_weights_external(folder.name, **how).result().path
    return download(run.server.rest_client(), path, folder)


def upload(server, folder, **lora):
    rest = server.rest_client()
    started = rest.external_weights_upload_start(server.model, tinker.LoraConfig(**lora)).result()
    for name, url in started.urls.items():
        url.upload(folder / name)
    paths = {rest.external_weights_upload_finish(started.upload_id).result().tinker_path for _ in range(2)}
    (path,) = paths
    return path


def assert_merges_and_uploads(server, folder):
    """Checks that a run's export gives the run's logprobs when the cookbook merges it, and its bits when uploaded."""
    run = Run(server).train(1, 2)
    adapter, merged = export(run, folder / "adapter"), folder / "merged"
    weights.build_hf_model(base_model=server.model, adapter_path=str(adapter), output_path=str(merged), dtype="float32")
    assert_gives_the_logprobs_of(load(merged), run)
    assert same_bits(Run.resume(server, upload(server, adapter, rank=5), optimizer=False).probe(), run.probe())
