"""Bad input is refused by name, changes nothing, and leaves the server and the client able to go on."""

import math

import pytest
import tinker

from support.data import datum, random_data, same_bits
from support.runs import Run, sample

IMAGE = tinker.ModelInput(
    chunks=[
        tinker.types.EncodedTextChunk(tokens=[1]),
        tinker.types.ImageChunk(data=b"png", format="png", expected_tokens=1),
    ]
)
GOOD = datum([1, 2], [2, 3], weights=[1, 1])
POLICY = {"logprobs": [-1, -1], "advantages": [1, 1]}


def assert_refused(server, data, loss, config, message):
    run, undisturbed = Run(server), Run(server)
    run.backward(random_data(1))
    with pytest.raises(tinker.RequestFailedError, match=message):
        run.backward(data, loss, config)
    run.backward(random_data(2))
    undisturbed.backward(random_data(1))
    undisturbed.backward(random_data(2))
    assert same_bits([run.take_gradient()], [undisturbed.take_gradient()])


BAD_DATUMS = {
    "model_input: token 317 at position 1 is outside the vocabulary": datum([1, 317], [2, 3], weights=[1, 1]),
    "model_input: token -1 at position 0": datum([-1, 2], [2, 3], weights=[1, 1]),
    "target_tokens: token 400 at position 1": datum([1, 2], [2, 400], weights=[1, 1]),
    "target_tokens: token -100 at position 0": datum([1, 2], [-100, 3], weights=[0, 1]),
    "target_tokens: token 4294967298 at position 1": datum([1, 2], [2, 2**32 + 2], weights=[1, 1]),
    "target_tokens: it has 3 positions, but model_input has 2": datum([1, 2], [2, 3, 4], weights=[1, 1]),
    "weights: it has 1 positions, but model_input has 2": datum([1, 2], [2, 3], weights=[1]),
    "weights: it has 2 values for each position": datum([1, 2], [2, 3], weights=[[1, 1], [1, 1]]),
    "weights is NaN at position 1": datum([1, 2], [2, 3], weights=[1, math.nan]),
    "weights is infinite at position 0": datum([1, 2], [2, 3], weights=[math.inf, 1]),
    "loss_fn_inputs lacks weights": datum([1, 2], [2, 3]),
    "mask: a datum takes": datum([1, 2], [2, 3], weights=[1, 1], mask=[1, 0]),
    "model_input is empty": datum([], [], weights=[]),
    "model_input has 641 tokens, more than the context length": datum([1] * 641, [1] * 641, weights=[1] * 641),
    "model_input: chunk 1: this model takes no images": tinker.Datum(
        model_input=IMAGE, loss_fn_inputs=GOOD.loss_fn_inputs
    ),
}


@pytest.mark.parametrize("cause", BAD_DATUMS)
def test_a_bad_datum_is_named_and_its_request_adds_nothing(shared, cause):
    assert_refused(shared(ranks=3), [GOOD, GOOD, BAD_DATUMS[cause], GOOD], "cross_entropy", None, f"datum 2: {cause}")


@pytest.mark.parametrize(
    ("loss", "config", "inputs", "message"),
    [
        ("hinge", None, POLICY, '"hinge" is not supported'),
        ("ppo", {"epsilon": 0.2}, POLICY, 'ppo has no setting "epsilon"'),
        ("cross_entropy", {"beta": 1}, {"weights": [1, 1]}, 'no setting "beta"'),
        ("ppo", {"clip_low_threshold": 2}, POLICY, "clip_low_threshold .* is above"),
        ("dro", {"beta": math.nan}, POLICY, "beta must be a number"),
        ("dro", {"beta": "high"}, POLICY, "beta must be a number"),
        ("ppo", None, {"logprobs": [-1, -1]}, "datum 0: loss_fn_inputs lacks advantages"),
        ("cispo", None, {**POLICY, "logprobs": [-1, math.nan]}, "datum 0: logprobs is NaN"),
    ],
)
def test_a_bad_loss_is_named(shared, loss, config, inputs, message):
    assert_refused(shared(ranks=3), [datum([1, 2], [2, 3], **inputs)], loss, config, message)


@pytest.mark.parametrize(
    ("setting", "value"),
    [("learning_rate", -1), ("beta1", 1), ("beta2", -0.1), ("eps", 0), ("weight_decay", -1), ("grad_clip_norm", -1)],
)
def test_a_bad_adam_setting_is_named_and_keeps_the_gradient(shared, setting, value):
    run = Run(shared(ranks=3))
    run.backward(random_data(1))
    with pytest.raises(tinker.RequestFailedError, match=setting):
        run.step(**{setting: value})
    run.step()
    assert same_bits(run.probe(), Run(shared(ranks=3)).train(1).probe())


def test_what_cannot_be_created_is_refused_by_name(shared):
    server = shared(ranks=3)
    service = server.client()
    attempts = {
        '"nobody/nothing" is not served': lambda: service.create_lora_training_client("nobody/nothing"),
        '"no/thing" is not served': lambda: service.create_sampling_client(base_model="no/thing"),
        "rank must be": lambda: service.create_lora_training_client(server.model, rank=0),
        "optimizer lion is not supported": lambda: service.create_lora_training_client(
            server.model, optimizer=tinker.types.optimizer.OptimizerConfigBase(type="lion")
        ),
        "no checkpoint": lambda: service.create_sampling_client(model_path="tinker://a/sampler_weights/b"),
    }
    for message, attempt in attempts.items():
        with pytest.raises(tinker.TinkerError, match=message):
            attempt().result()
    assert service.create_lora_training_client(f"{server.model}:peft:640").result().get_info().lora_rank == 32


@pytest.mark.parametrize(
    ("prompt", "count", "parameters", "message"),
    [
        ([1, 317], 1, {}, "prompt: token 317 at position 1"),
        ([1, 2**40], 1, {}, "position 1 is outside the vocabulary"),
        ([], 1, {}, "prompt is empty"),
        ([1] * 641, 1, {}, "641 tokens, more than the context length"),
        ([1] * 600, 1, {"max_tokens": 41}, "exceed the context length"),
        ([1], 1, {"max_tokens": 0}, "max_tokens"),
        ([1], 0, {}, "num_samples"),
        ([1], 10**6, {}, "num_samples"),
        ([1], 1, {"temperature": -1}, "temperature"),
        ([1], 1, {"top_p": 0}, "top_p"),
        ([1], 1, {"top_k": -2}, "top_k"),
        ([1], 1, {"stop": [999]}, "stop: token 999"),
        ([1], 1, {"stop": [""]}, "stop: string 0 is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_sample_request_is_named(shared, prompt, count, parameters, message):
    sampler = Run(shared(ranks=3)).sampler()
    with pytest.raises(tinker.RequestFailedError, match=message):
        sample(sampler, prompt, count, **parameters)
    assert len(sample(sampler, [1], max_tokens=2, stop=[])[0].tokens) == 2


def test_images_and_tables_that_are_too_wide_are_refused_by_name(shared):
    sampler, parameters = Run(shared(ranks=3)).sampler(), tinker.SamplingParams(max_tokens=1)
    with pytest.raises(tinker.RequestFailedError, match="prompt: chunk 1: this model takes no images"):
        sampler.sample(IMAGE, 1, parameters).result()
    for option in ("topk_prompt_logprobs", "topk_sample_logprobs", "prompt_alt_tokens_k"):
        with pytest.raises(tinker.RequestFailedError, match=option):
            sampler.sample(GOOD.model_input, 1, parameters, **{option: 2000}).result()


def test_an_adapter_that_has_diverged_fails_its_samples_and_nobody_elses(shared):
    server = shared(ranks=3)
    diverged, healthy = Run(server), Run(server).sampler()
    diverged.backward(random_data(1))
    diverged.step(learning_rate=5e18, eps=1e-12, weight_decay=8)
    sampler = diverged.sampler()
    expected = sample(healthy, [1, 2], seed=0, max_tokens=50, stop=[])[0].logprobs
    for parameters in ({}, {"top_k": 5, "top_p": 0.5}, {"temperature": 0}):
        with pytest.raises(tinker.RequestFailedError, match="not finite"):
            sample(sampler, [1, 2] * 20, 8, **parameters)
    assert sample(healthy, [1, 2], seed=0, max_tokens=50, stop=[])[0].logprobs == expected
