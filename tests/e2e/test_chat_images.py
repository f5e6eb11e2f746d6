"""Images in the OpenAI and Anthropic APIs, in `tinkerd chat` and in the chat box, on a model with random weights."""

import base64
import io
import re
import socket

import anthropic
import openai
import pytest
import tinker
import torch
import transformers
from PIL import Image
from playwright.sync_api import expect

from support.browser import open_chat, say
from support.chat_api import (
    CONTEXT,
    anthropic_client,
    http_client,
    image_block,
    image_url,
    openai_client,
    prompt_tokens_of,
    text_part,
    user,
    write_vision_chat_model,
)
from support.gateway import gateway
from support.images import Images, file_of, random_picture
from support.runs import Run
from support.terminal import chat

PNG, OTHER_PNG = (file_of(random_picture(seed, 101, 170)) for seed in (1, 2))
JPEG = file_of(random_picture(3, 300, 77), "jpeg")
QUESTION = text_part("What is this?")
IDS = {"return_token_ids": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("vision-chat")


@pytest.fixture(scope="module")
def processor(folder):
    return write_vision_chat_model(folder)


@pytest.fixture(scope="module")
def server(new_server, folder, processor, tmp_path_factory):
    with new_server(folder, tmp_path_factory.mktemp("server"), starter="alone") as running:
        yield running


def inputs_of(processor, messages):
    def convert(part):
        if part["type"] == "text":
            return part
        content = base64.b64decode(part["image_url"]["url"].partition(",")[2])
        return {"type": "image", "image": Image.open(io.BytesIO(content))}

    messages = [each | {"content": list(map(convert, each["content"]))} for each in messages]
    return processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def tokens_of(processor, messages):
    return inputs_of(processor, messages)["input_ids"][0].tolist()


def ask(server, messages, **settings):
    settings = {"model": server.model, "max_tokens": 6, "temperature": 0, "logprobs": True} | settings
    return openai_client(server).chat.completions.create(messages=messages, extra_body=IDS, **settings)


def logprobs_of(choice):
    return [each.logprob for each in choice.logprobs.content]


SEVERAL = [
    {"role": "system", "content": [text_part("Be brief.")]},
    *user(
        [text_part("Compare "), text_part("this"), image_url(PNG), text_part(" with\n"), image_url(JPEG, "image/jpeg")]
    ),
    {"role": "assistant", "content": [text_part("They differ.")]},
    *user([image_url(OTHER_PNG), image_url(PNG), QUESTION]),
]


def test_the_prompt_and_the_greedy_reply_are_those_of_transformers(server, folder, processor):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    for messages in (user([image_url(PNG), QUESTION]), SEVERAL):
        inputs, reply = inputs_of(processor, messages), ask(server, messages)
        assert reply.prompt_token_ids == inputs["input_ids"][0].tolist()
        assert reply.usage.prompt_tokens == len(reply.prompt_token_ids)
        output = model.generate(
            **inputs, max_new_tokens=6, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        assert reply.choices[0].token_ids == output.sequences[0, -6:].tolist()
        expected = [float(each.log_softmax(-1).max()) for each in output.logits]
        assert logprobs_of(reply.choices[0]) == pytest.approx(expected, abs=1e-4)


def test_a_checkpoints_reply_has_the_tokens_and_logprobs_that_the_sdk_draws(server, folder, processor):
    path = Run(server).train(1).client.save_weights_for_sampler("seeing").result().path
    settings = {"max_tokens": 8, "seed": 7, "temperature": 0.8}
    reply = ask(server, SEVERAL, model=path, n=2, **settings)

    images, chunks = Images(folder), []
    tokens = tokens_of(processor, SEVERAL)
    for chunk in (images.chunk(PNG), images.chunk(JPEG, "jpeg"), images.chunk(OTHER_PNG), images.chunk(PNG)):
        start = tokens.index(processor.image_token_id)
        chunks += [tinker.types.EncodedTextChunk(tokens=tokens[:start]), chunk]
        tokens = tokens[start + chunk.length :]
    prompt = tinker.ModelInput(chunks=[*chunks, tinker.types.EncodedTextChunk(tokens=tokens)])
    stops = processor.tokenizer.convert_tokens_to_ids(["<|im_end|>", "</s>"])
    sampler = server.client().create_sampling_client(model_path=path).result()
    drawn = sampler.sample(prompt, 2, tinker.SamplingParams(stop=stops, **settings)).result().sequences
    assert [each.token_ids for each in reply.choices] == [each.tokens for each in drawn]
    assert [logprobs_of(each) for each in reply.choices] == [each.logprobs for each in drawn]


def test_both_apis_make_the_same_prompt_of_images_in_messages_and_in_results(server, processor):
    calls = [{"id": each, "type": "function", "function": {"name": "look", "arguments": {}}} for each in "ab"]
    results = [
        {"role": "tool", "tool_call_id": "a", "content": [text_part("Error:\nSee "), image_url(JPEG, "image/jpeg")]},
        {"role": "tool", "tool_call_id": "b", "content": [image_url(OTHER_PNG)]},
    ]
    start = [*user([image_url(PNG), QUESTION]), {"role": "assistant", "content": [], "tool_calls": calls}]
    end = user([image_url(PNG)])
    reply = ask(server, [*start, *results[::-1], *end], max_tokens=20)
    assert reply.prompt_token_ids == tokens_of(processor, [*start, *results, *end])
    assert logprobs_of(reply.choices[0]) == logprobs_of(ask(server, [*start, *results, *end], max_tokens=20).choices[0])

    failed = [text_part("See "), image_block(JPEG, "image/jpeg")]
    blocks = [
        {"type": "tool_result", "tool_use_id": "b", "content": [image_block(OTHER_PNG)]},
        {"type": "tool_result", "tool_use_id": "a", "content": failed, "is_error": True},
        image_block(PNG) | {"cache_control": {"type": "ephemeral"}},
    ]
    uses = [{"type": "tool_use", "id": each, "name": "look", "input": {}} for each in "ab"]
    messages = [*user([image_block(PNG), QUESTION]), {"role": "assistant", "content": uses}, *user(blocks)]
    client, request = anthropic_client(server), {"model": server.model, "messages": messages}
    with client.messages.stream(max_tokens=20, extra_body={"temperature": 0}, **request) as stream:
        message = stream.get_final_message()
    assert message.content[0].thinking == reply.choices[0].message.reasoning_content
    assert message.usage.input_tokens == reply.usage.prompt_tokens
    assert client.messages.count_tokens(**request).input_tokens == reply.usage.prompt_tokens


def test_a_later_turn_finds_its_prefix_in_the_cache_only_up_to_an_image_that_differs(server, processor):
    def turns(content):
        first = user([text_part("A long way to the image. " * 4), image_url(content), text_part("And beyond. " * 20)])
        return first, [*first, {"role": "assistant", "content": "A cat."}, *user("Sure?")]

    first, later = turns(PNG)
    tokens = ask(server, first).prompt_token_ids
    image_start = tokens.index(processor.image_token_id)
    same, other = ask(server, later), ask(server, turns(OTHER_PNG)[1])
    assert same.prompt_token_ids == other.prompt_token_ids
    assert same.usage.prompt_tokens_details.cached_tokens > image_start + tokens.count(processor.image_token_id)
    assert other.usage.prompt_tokens_details.cached_tokens <= image_start
    assert logprobs_of(same.choices[0]) != logprobs_of(other.choices[0])


def test_the_forms_in_which_clients_send_an_image_all_work(server):
    data = base64.b64encode(JPEG).decode()
    parts = [image_url(JPEG, each) for each in ("image/jpg", "IMAGE/JPEG", "image/jpeg;name=a.jpg", "image", "image/*")]
    parts += [image_url(JPEG, "image/mpo")]
    parts += [image_url(JPEG, "image/jpeg", detail=each) for each in ("auto", "high", "original", None)]
    parts += [image_url(JPEG, "image/jpeg", format="image/jpeg") | {"uuid": "a"}]
    urls = [data, data.rstrip("="), base64.encodebytes(JPEG).decode(), base64.urlsafe_b64encode(JPEG).decode()]
    parts += [{"type": "image_url", "image_url": f"DATA:image/jpeg;BASE64,{each}"} for each in urls]
    expected = ask(server, user([image_url(JPEG, "image/jpeg")]), max_tokens=1).choices
    for part in parts:
        assert ask(server, user([part]), max_tokens=1).choices == expected
    still = random_picture(1, 101, 170)
    animated = file_of(still, save_all=True, append_images=[still.rotate(180)])
    part = image_url(animated, Image.open(io.BytesIO(animated)).get_format_mimetype())
    assert ask(server, user([part]), max_tokens=1).choices == ask(server, user([image_url(PNG)]), max_tokens=1).choices


def test_images_count_against_the_context(server, processor):
    each = len(prompt_tokens_of(server, user([image_url(PNG)]))) - len(prompt_tokens_of(server, user("")))
    count = CONTEXT // each + 1
    length = len(tokens_of(processor, user([image_url(PNG)] * count)))
    with pytest.raises(
        openai.BadRequestError, match=f"{length} tokens, {count * (each - 2)} of them in images"
    ) as error:
        ask(server, user([image_url(PNG)] * count))
    assert error.value.code == "context_length_exceeded"
    request = {"model": server.model, "messages": user([image_block(PNG)] * count)}
    assert anthropic_client(server).messages.count_tokens(**request).input_tokens == length
    with pytest.raises(anthropic.BadRequestError, match="the prompt is too long"):
        anthropic_client(server).messages.create(max_tokens=1, **request)

    parts = [image_url(PNG)] * (count - 5)
    room = CONTEXT - len(tokens_of(processor, user(parts)))
    reply = ask(server, user([*parts, text_part("x" * (room - 3))]), max_tokens=None)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")


def refusal(client, server, route, messages):
    response = client.post(route, json={"model": server.model, "max_tokens": 1, "messages": messages})
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def test_the_server_fetches_no_address(server, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    with socket.create_server(("127.0.0.1", 0)) as listener, http_client(server) as client:
        host = f"127.0.0.1:{listener.getsockname()[1]}"
        for url in (f"http://{host}/a.png", f"https://{host}/a.png", f"file://{tmp_path}/a.png", f"{tmp_path}/a.png"):
            said = refusal(client, server, "chat/completions", user([{"type": "image_url", "image_url": {"url": url}}]))
            assert re.match(r"messages\[0\]: content\[0\]: .*fetches no image.*data:image/png;base64,", said)
            for source in ({"type": "url", "url": url}, {"type": "file", "file_id": "file_a"}):
                said = refusal(client, server, "messages", user([{"type": "image", "source": source}]))
                assert re.match(r'messages\[0\]: content\[0\]: .*fetches no image.*"type": "base64"', said)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


BAD_FILES = [
    (PNG[:-40], "image/png", "cut short"),
    (JPEG[:-40], "image/jpeg", "cut short"),
    (PNG, "image/jpeg", "PNG"),
    (b"GIF89a", "image/gif", '"image/gif" is not supported'),
    (b"GIF89a", "image", "not a PNG or JPEG file but a GIF file: convert it"),
    (b"", "image", "the image is empty"),
    (PNG[:3], "image", "a PNG file that is cut short"),
]
BAD_PARTS = [
    (image_url(PNG, detail="low"), 'detail "low" is not supported'),
    (image_url(PNG) | {"detail": "low"}, 'detail "low" is not supported'),
    (image_url(PNG, detail="sharp"), 'detail "sharp" is not supported'),
    (image_url(PNG) | {"max_pixels": 100}, "max_pixels is not supported"),
    ({"type": "image_url"}, "image_url is missing"),
    ({"type": "image_url", "image_url": {}}, "url is missing"),
    ({"type": "image_url", "image_url": 5}, "image_url must be a string"),
    ({"type": "image_url", "image_url": "data:image/png,abc"}, '";base64,"'),
    ({"type": "image_url", "image_url": "data:image/png;base64,a%2Bc"}, "not valid base64"),
    ({"type": "image_url", "image_url": f"data:image/png;base64,{base64.b64encode(PNG)}"}, "call .decode()"),
    *(({"type": each}, f'"{each}" is not supported') for each in ("input_audio", "video_url", "file")),
]
BAD_BLOCKS = [
    (image_block(PNG) | {"transformations": {"oversized_image": "error"}}, "oversized_image is not supported"),
    ({"type": "image"}, "source is missing"),
    ({"type": "image", "source": {"type": "base64"}}, "data is missing"),
    ({"type": "image", "source": {"type": "base64", "data": "data:image/png;base64,abc"}}, 'begins with "data:"'),
    ({"type": "document"}, '"document" is not supported'),
    (image_url(PNG), 'it must be "text" or "image"'),
]


def test_an_error_names_the_part_and_the_cause(server):
    answered = [*user("Hello"), {"role": "assistant", "content": "Hi."}]
    with http_client(server) as client:
        for part, cause in BAD_PARTS + [(image_url(*file), cause) for *file, cause in BAD_FILES]:
            said = refusal(client, server, "chat/completions", answered + user([image_url(PNG), part]))
            assert said.startswith("messages[2]: content[1]: ")
            assert cause in said
        for block, cause in BAD_BLOCKS + [(image_block(*file), cause) for *file, cause in BAD_FILES]:
            inside = {"type": "tool_result", "tool_use_id": "a", "content": [QUESTION, QUESTION, block]}
            for route in ("messages", "messages/count_tokens"):
                for content, place in (([QUESTION, block], "content[1]"), ([inside], "content[0]: content[2]")):
                    said = refusal(client, server, route, answered + user(content))
                    assert said.startswith(f"messages[2]: {place}: ")
                    assert cause in said
        said = refusal(client, server, "chat/completions", [*answered, {"role": "system", "content": [image_url(PNG)]}])
        assert said.startswith("messages[2]: content[0]: the model's chat template refuses an image")
        said = refusal(
            client, server, "messages", [*user("Hello"), {"role": "assistant", "content": [image_block(PNG)]}]
        )
        assert '"image" is not supported in a message of the assistant' in said


def test_images_beside_the_content_are_not_ignored(server):
    hello = {"role": "user", "content": "Hello"}
    with http_client(server) as client:
        for route in ("chat/completions", "messages"):
            said = refusal(client, server, route, [hello | {"images": [base64.b64encode(PNG).decode()]}])
            assert said.startswith("messages[0]: images is not supported")
    assert prompt_tokens_of(server, [hello | {"images": []}]) == prompt_tokens_of(server, [hello])


@pytest.mark.long("launcher/gateway")
def test_several_large_photos_pass_through_the_gateway_on_every_route(server):
    photos = [file_of(random_picture(seed, 3000, 4000), "jpeg", quality=92) for seed in range(3)]
    assert min(map(len, photos)) > 5e6
    request = {"model": server.model, "messages": user([image_block(each, "image/jpeg") for each in photos])}
    with gateway(server.state) as (url, key):
        messages = user([image_url(each, "image/jpeg") for each in photos])
        reply = openai_client(server, key, url).chat.completions.create(
            model=server.model, messages=messages, max_tokens=1
        )
        client = anthropic_client(server, key, url)
        assert client.messages.count_tokens(**request).input_tokens == reply.usage.prompt_tokens
        assert client.messages.create(max_tokens=1, **request).usage.output_tokens == 1


def test_the_listing_says_that_the_model_takes_images(server):
    (listed,) = (
        each
        for each in anthropic.Anthropic(base_url=server.url, api_key=server.key).models.list()
        if each.id == server.model
    )
    assert listed.capabilities.image_input.supported is True


def test_the_terminal_sends_images_with_the_next_message(server, tmp_path):
    (tmp_path / "a b.png").write_bytes(PNG)
    (tmp_path / "photo").write_bytes(JPEG)
    conversation = user([*[image_url(PNG), image_url(JPEG, "image/jpeg")] * 2, QUESTION])
    expected = ""
    for _ in range(2):
        reply = ask(server, conversation, max_tokens=30, reasoning_effort="none").choices[0].message
        conversation += [{"role": "assistant", "content": reply.content}, *user("Sure?")]
        expected += reply.content
    options = ("--temperature", 0, "--max-tokens", 30, "--reasoning-effort", "none")
    options += ("--image", tmp_path / "a b.png", "--image", tmp_path / "photo")
    text = f"/image '{tmp_path}/a b.png' \n/image ~/photo \nWhat is this?\nSure?\n"
    status, output, _ = chat(server, text, *options, HOME=str(tmp_path))
    assert status == 0
    assert len(list(filter(str.isalnum, expected))) > 5
    assert list(filter(str.isalnum, output)) == list(filter(str.isalnum, expected))

    (tmp_path / "a.jpg").write_bytes(file_of(random_picture(1, 9, 9), "webp"))
    (tmp_path / "cut.png").write_bytes(PNG[:-40])
    for text, cause in {
        "/image\nHi": "needs the name of",
        "/image missing\nHi": "missing",
        "/image .\nHi": ". is not a regular file",
        "/image a.jpg\nHi": "a.jpg: the image is not a PNG or JPEG file but a WebP file",
        "/image cut.png\nHi": "cut.png: the image is a PNG file that is cut short",
        "/image photo": "no message came after the image",
    }.items():
        status, _, notes = chat(server, text, cwd=tmp_path)
        assert status == 2
        assert cause in notes


PASTE = """(field, bytes) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([new Uint8Array(bytes)], "pasted.jpg", { type: "image/jpeg" }));
    field.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
}"""


@pytest.mark.long("api/page")
def test_the_chat_box_sends_chosen_and_pasted_images(server, page):
    _, box = open_chat(page, server, server.add_key("viewer"))

    def choose(*files):
        with page.expect_file_chooser() as chooser:
            box.get_by_role("button", name="Add an image").click()
        chooser.value.set_files([{"name": name, "mimeType": kind, "buffer": data} for name, kind, data in files])

    choose(("misnamed.jpg", "image/jpeg", PNG), ("b.gif", "image/gif", b"GIF89a"), ("cut.png", "image/png", PNG[:-40]))
    expect(box.get_by_role("alert")).to_have_text("b.gif cannot be read as PNG or JPEG.")
    expect(box.get_by_role("button", name="Remove cut.png")).to_be_visible()
    say(page, box, "What is this?")
    expect(box.get_by_role("alert").last).to_contain_text("messages[0]: content[1]: ")
    box.get_by_role("button", name="Remove cut.png").click()
    box.get_by_label("Message").evaluate(PASTE, list(JPEG))
    expect(box.get_by_role("button", name="Remove pasted.jpg")).to_be_visible()
    with page.expect_response("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    assert sent.value.status == 200
    assert sent.value.request.post_data_json["messages"] == user(
        [image_url(PNG, "image"), image_url(JPEG, "image"), QUESTION]
    )
    shown = box.locator(".question").last.locator("img")
    assert shown.evaluate_all("images => images.map(image => image.naturalWidth)") == [170, 77]
    expect(box.locator(".attachments")).to_be_empty()
