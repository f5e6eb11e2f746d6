"""The parsers under libFuzzer, ASan and UBSan, from seeds made here.

TINKERD_FUZZ_SECONDS runs each for that long, instead of for a fixed number of inputs.
"""

import json
import os
import subprocess

import pytest
import safetensors.torch
import torch

from lib.server import BINARY
from support import image_files
from support.chat_api import ANTHROPIC_TOOLS, OPENAI_TOOLS, user
from support.data import random_data
from support.models import FAMILIES, NEWER_FAMILIES
from support.quantized import FP8, INT4, MXFP4
from support.raw import training_message
from support.rollouts import Rollout
from support.template_cases import fuzzing_seeds

SECONDS = int(os.environ.get("TINKERD_FUZZ_SECONDS", 0))
RUNS = {"image": 3000, "reply": 4000, "tokenizer": 3000}  # for targets whose inputs take longer


def bodies(model):
    sparse = {
        "data": [5, 6],
        "dtype": "int64",
        "shape": [2, 3],
        "sparse_crow_indices": [0, 1, 2],
        "sparse_col_indices": [2, 0],
    }
    inputs = {"target_tokens": sparse, "weights": {"data": [0.5] * 6, "dtype": "float32", "shape": [2, 3]}}
    datum = {"model_input": {"chunks": [{"tokens": [1, 2]}]}, "loss_fn_inputs": inputs}
    parameters = {"max_tokens": 3, "seed": 2**70, "stop": ["a"], "temperature": 0.5, "top_k": 2, "top_p": 0.9}
    parameters |= {"min_p": 0.1, "repetition_penalty": 1.1, "presence_penalty": 1, "logit_bias": {"2": -1, "1": 5.5}}
    yield training_message("run", 1, random_data(1, [2, 9], prefix=range(9))).SerializeToString()
    spanned = training_message("run", 1, [Rollout([1, 2], [3, 4], [-1, -1], "start:session:sample:0:0:0").datum()])
    spanned.loss_fn, spanned.loss_fn_config_v2["kl_estimator"].text = "stable_reinforce", "k3"
    yield spanned.SerializeToString()
    yield {
        "model_id": "run",
        "forward_backward_input": {"data": [datum], "loss_fn": "cross_entropy", "loss_fn_config": {}},
    }
    yield {
        "prompt": {"chunks": [{"tokens": [1, 2, 3]}]},
        "sampling_params": parameters,
        "target_prompt_logprobs": sparse,
    }
    call = {"id": "a", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": 1}'}}
    chat = {"model": "m", "max_tokens": 1, "seed": 1, "logit_bias": {"1": 2}}
    said = [
        {"role": "assistant", "reasoning": "r", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "t"}]},
    ]
    yield chat | {"messages": said, "tools": OPENAI_TOOLS, "tool_choice": call, "stop": ["a"], "stop_token_ids": [1]}
    yield chat | {"prompt": [[1], "a"], "echo": True, "logprobs": 1}
    blocks = [{"type": "thinking", "thinking": "r"}, {"type": "tool_use", "id": "a", "name": "f", "input": {}}]
    said = [
        {"role": "assistant", "content": blocks},
        *user([{"type": "tool_result", "tool_use_id": "a", "is_error": True}]),
    ]
    yield chat | {
        "messages": said,
        "system": "s",
        "tools": ANTHROPIC_TOOLS,
        "tool_choice": {"type": "any"},
        "thinking": {"type": "adaptive"},
    }
    url = {"url": "data:image/png;name=a;base64,iVBORw0K", "detail": "auto"}
    parts = [{"type": "image_url", "image_url": each} for each in (url, "data:image;base64,/9j/")]
    yield chat | {"messages": user([*parts, {"type": "text", "text": "t"}])}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": "/9j/"}}
    yield chat | {"messages": user([{"type": "tool_result", "tool_use_id": "a", "content": [image]}, image])}
    yield {"display_name": "a b", "statuses": [{"type": "client_finished"}], "text": '"{\\"h100\\": 0.5}"'}
    yield {"text": "age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p"}


def configs(model):
    yield from [(model(name) / "config.json").read_bytes() for name in FAMILIES + NEWER_FAMILIES]
    yield b"\0".join((model("vision") / name).read_bytes() for name in ("config.json", "preprocessor_config.json"))
    for scheme in (FP8(), MXFP4(), INT4()):
        quantization = scheme.config(["lm_head", "layers.*.mlp", r"re:^.*(?:[a-z]+|\d)\.(up|down)?_proj$"])
        yield json.loads((model("qwen3_moe") / "config.json").read_text()) | {"quantization_config": quantization}


def images(model):
    yield from image_files.fuzzing_seeds()


def replies(model):
    """Calls in the order of the syntaxes in text/chat/syntax.c, after the settings that tests/fuzz/reply.c reads."""
    arguments = '{"a": "\\u00e9\\n", "b": {"c": [-1.5e3, true, null]}}'
    whole = f'{{"name": "f", "arguments": {arguments}, "id": "x"}}'
    deepseek = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    calls = [
        "<tool_call>\n<function=f>\n<parameter=b>\n{'c': ['\\x41', None]}\n</parameter>\n</function>\n</tool_call>",
        f"<tool_call>f<arg_key>a</arg_key><arg_value>7</arg_value><arg_key>b</arg_key><arg_value>{arguments}"
        "</arg_value></tool_call>",
        deepseek.format(f"function<｜tool▁sep｜>f\n```json\n{arguments}\n```"),
        deepseek.format(f"f<｜tool▁sep｜>{arguments}"),
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{arguments}"
        "<|tool_call_end|><|tool_calls_section_end|>",
        f"[TOOL_CALLS] [{whole}, {whole}]",
        f"[TOOL_CALLS]f[CALL_ID]x[ARGS]{arguments}",
        f"<|channel|>analysis<|message|>a<|end|><|start|>assistant to=functions.f<|channel|>commentary<|message|>"
        f"{arguments}<|call|><|channel|>final<|message|>b",
        f"{whole}; {whole} a<|python_tag|>{whole}",
        f"<tool_call>\n{whole}\n</tool_call>",
    ]
    for index, call in enumerate(calls):
        is_harmony = "<|channel|>" in call
        for start in ("", "<think>\na\n</think>\n\nb\n"):
            yield bytes([index, not is_harmony, 0b01100101, 0, 0, 0]) + f"{start}{call}\n{call}".encode()


def templates(model):
    yield from fuzzing_seeds()


def tensors(model):
    yield safetensors.torch.save({"matrix": torch.ones(3, 4, dtype=torch.bfloat16), "vector": torch.ones(4)})


def tokenizers(model):
    """Each seed has the parts that tests/fuzz/tokenizer.c describes."""

    def seed(file, config=None):
        text = "<s>ab  b's 12\n<|x|> e\u0323\u0301 \ufb01\u4f60 x<y>abab"
        return "\0".join([file if isinstance(file, str) else json.dumps(file), json.dumps(config or {}), text]).encode()

    names = ["a", "b", "ab", "Ġ", "Ġb", "▁", "▁b", "<0x41>", "<unk>", "abab"]
    bpe = {
        "type": "BPE",
        "vocab": {name: id for id, name in enumerate(names)},
        "merges": [["a", "b"], "Ġ b", "▁ b", "ab ab"],
    }
    added = [
        {"content": "<s>", "special": True, "lstrip": True},
        {"content": "<|x|>", "rstrip": True},
        {"content": "x", "single_word": True},
    ]
    pattern = r"(?i:'s)|[^\r\n\x{41}&&[^\p{Han}]]{1,3}?b|\s+(?!\S)|(?<=a)(b|c)*$"
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "MergedWithNext", "invert": False}
    template = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {}}],
        "special_tokens": {"<s>": {"ids": [10]}},
    }
    byte_level = {
        "model": bpe | {"ignore_merges": True},
        "normalizer": {"normalizers": [{"type": "NFKC"}, {"type": "Lowercase"}, {"type": "Strip", "strip_left": True}]},
        "pre_tokenizer": {"pretokenizers": [split, {"type": "ByteLevel", "use_regex": False}]},
        "decoder": {"type": "ByteLevel"},
        "added_tokens": added,
    }
    replace = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    pieces = {
        "model": bpe | {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"},
        "normalizer": {"normalizers": [{"type": "Prepend", "prepend": "▁"}, replace]},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
        "post_processor": template,
        "decoder": {"decoders": [replace, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "added_tokens": added,
    }
    config = {"added_tokens_decoder": {"3": {"content": "<y>"}}, "eos_token": "</s>", "extra_special_tokens": ["b"]}
    yield seed(byte_level)
    yield seed(pieces)
    yield seed(pieces, config | {"tokenizer_class": "LlamaTokenizer", "model_max_length": 10**30})
    yield seed({"model": {"type": "Unigram", "vocab": [["▁a", -1.5]]}, "decoder": {"type": "Metaspace"}})
    yield seed("YQ== 0\nYg== 1\nYWI= 2\n", config | {"tokenizer_class": "TikTokenTokenizer"})


@pytest.mark.timeout(300 + SECONDS)
@pytest.mark.parametrize(
    ("target", "seeds"),
    [
        ("body", bodies),
        ("config", configs),
        ("image", images),
        ("reply", replies),
        ("safetensors", tensors),
        ("template", templates),
        ("tokenizer", tokenizers),
    ],
)
def test_no_input_harms_a_parser(model, tmp_path, target, seeds):
    (tmp_path / "corpus").mkdir()
    for index, seed in enumerate(seeds(model)):
        (tmp_path / f"corpus/{index}").write_bytes(seed if isinstance(seed, bytes) else json.dumps(seed).encode())
    limit = f"-max_total_time={SECONDS}" if SECONDS else f"-runs={RUNS.get(target, 20000)}"
    command = [BINARY.parents[1] / f"sanitized/fuzz-{target}", "-seed=1", limit, "-timeout=30", "corpus"]
    # libFuzzer limits its peak memory, which a direct child of this large process would inherit. timeout forks afresh.
    command = ["timeout", str(300 + SECONDS), *command]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", check=False)
    assert result.returncode == 0, result.stderr[-4000:]
    print(target, result.stderr.splitlines()[-1])
