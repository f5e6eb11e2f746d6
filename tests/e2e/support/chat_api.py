"""The official clients of the chat APIs, and a tiny model that can be taught what to reply."""

import base64
import json

import anthropic
import httpx
import openai
import tinker
import transformers

from chat import floats, next_token_datum
from support.chat_models import published_template, write_chat_files
from support.images import write_vision_model
from support.models import write_model

CONTEXT = 2048
WEATHER = {
    "name": "get_weather",
    "description": "Gets the weather.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
OPENAI_TOOLS = [{"type": "function", "function": WEATHER}]
ANTHROPIC_TOOLS = [
    {"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}
]


def user(text):
    return [{"role": "user", "content": text}]


def openai_client(server, key=None, url=None):
    return openai.OpenAI(base_url=f"{url or server.url}/oai/api/v1", api_key=key or server.key, max_retries=0)


def anthropic_client(server, key=None, url=None):
    return anthropic.Anthropic(base_url=f"{url or server.url}/anthropic/api", api_key=key or server.key, max_retries=0)


def http_client(server, key=None):
    headers = {"Authorization": f"Bearer {key or server.key}"}
    return httpx.Client(base_url=f"{server.url}/v1/", headers=headers, timeout=60, trust_env=False)


def events_of(response):
    """Yields the JSON of each server-sent event."""
    for line in response.iter_lines():
        if line.startswith("data: {"):
            yield json.loads(line.removeprefix("data: "))


def write_qwen_like_model(folder, context=CONTEXT):
    """Writes a tiny model with Qwen3's published chat template, and returns its tokenizer."""
    write_model(folder, "llama", max_position_embeddings=context)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens([f"<{slash}{tag}>" for tag in ("think", "tool_call", "tool_response") for slash in ("", "/")])
    tokenizer.chat_template = published_template("qwen3")
    tokenizer.save_pretrained(folder)
    return tokenizer


def prompt_tokens_of(server, messages, **fields):
    """Returns the tokens of the prompt that the server makes of a conversation."""
    extra = {"return_token_ids": True, **fields}
    reply = openai_client(server).chat.completions.create(
        model=server.model, messages=messages, max_tokens=1, extra_body=extra
    )
    return reply.prompt_token_ids


def teach(server, lessons, learning_rate, rank=32, max_steps=400):
    """Trains until, for each pair of a prompt and a reply, the reply is the greedy one. Returns a checkpoint's path."""
    client = server.client().create_lora_training_client(server.model, rank=rank, seed=1).result()
    weights = [[0.0] * (len(prompt) - 1) + [1.0] * len(reply) for prompt, reply in lessons]
    data = [
        next_token_datum(prompt + reply, weights=floats(each))
        for (prompt, reply), each in zip(lessons, weights, strict=True)
    ]
    for _ in range(max_steps):
        outputs = client.forward_backward(data, "cross_entropy").result().loss_fn_outputs
        learnt = [each["logprobs"].tolist()[-len(reply) :] for each, (_, reply) in zip(outputs, lessons, strict=True)]
        if min(map(min, learnt)) > -0.6:  # each token has more than half of the probability
            return client.save_weights_for_sampler("taught").result().path
        client.optim_step(tinker.AdamParams(learning_rate=learning_rate))
    raise AssertionError("the model has not learnt its replies")


def write_vision_chat_model(folder):
    """Writes a tiny model that takes images, with Qwen3.5's published chat template. Returns its processor."""
    ids = write_chat_files(folder, "qwen3_5_think").get_added_vocab()
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    tokens = {f"{key}_token_id": ids[f"<|{name}|>"] for key, name in names.items()}
    write_vision_model(folder, tokens=tokens, max_position_embeddings=CONTEXT)
    write_chat_files(folder, "qwen3_5_think")
    return transformers.Qwen3VLProcessor(
        transformers.AutoImageProcessor.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.Qwen3VLVideoProcessor(),
        published_template("qwen3_5_think"),
    )


def text_part(text):
    return {"type": "text", "text": text}


def image_url(content, media_type="image/png", **fields):
    url = f"data:{media_type};base64,{base64.b64encode(content).decode()}"
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def image_block(content, media_type="image/png"):
    data = base64.b64encode(content).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}
