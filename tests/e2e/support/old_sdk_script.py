"""Runs under an older SDK, and prints the server's answers as JSON.

usage: old_sdk_script.py MODEL
"""

import io
import json
import sys
import tarfile
import urllib.request

import tinker
from tinker import types

service = tinker.ServiceClient()
training = service.create_lora_training_client(sys.argv[1], rank=5, seed=1)
prompt = types.ModelInput.from_ints([3, 1, 4, 1])
data = [
    types.Datum(model_input=prompt, loss_fn_inputs={"target_tokens": [1, 4, 1, 5], "weights": [0.0, 1.0, 1.0, 0.5]})
]


def logprobs(client):
    return client.forward(data, "cross_entropy").result().loss_fn_outputs[0]["logprobs"].tolist()


answers = {"loss": training.forward_backward(data, "cross_entropy").result().metrics["loss:sum"]}
training.optim_step(types.AdamParams(learning_rate=0.01)).result()
answers["logprobs"], path = logprobs(training), training.save_state("old").result().path
answers["resumed"] = logprobs(service.create_training_client_from_state_with_optimizer(path))
try:
    training.forward_backward(data, "ppo").result()
except Exception as error:
    answers["error"] = str(error)

sampler = training.save_weights_and_get_sampling_client()
result = sampler.sample(prompt, 2, types.SamplingParams(max_tokens=3, seed=1), True, 2).result()
answers["samples"] = [[each.tokens, each.logprobs, each.stop_reason] for each in result.sequences]
answers["prompt"], answers["top"] = result.prompt_logprobs, result.topk_prompt_logprobs

rest, named = service.create_rest_client(), training.save_weights_for_sampler("old").result().path
answers["listed"] = [each.checkpoint_id for each in rest.list_checkpoints(training.model_id).result().checkpoints]
with urllib.request.urlopen(rest.get_checkpoint_archive_url_from_tinker_path(named).result().url) as response:
    content = response.read()
with tarfile.open(fileobj=io.BytesIO(content)) as archive:
    answers["archive"] = archive.getnames()
print(json.dumps(answers))
