"""A template writes one placeholder for each image of a conversation, or else the conversation is refused."""

import pytest

from support.chat_api import text_part
from support.chat_models import TIME, TOOLS, WEATHER, Refusal, assistant, result, system, user

PLACEHOLDER = "<|image_pad|>"

# It needs the roles to alternate, and knows neither a system message nor tools.
PLAIN = """
{%- for m in messages if m.role != 'system' %}
{%- if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('The roles must alternate.') }}{% endif %}
{{- '<|im_start|>' ~ m.role ~ ':' }}
{%- if m.content is string %}{{ m.content }}{% else %}
{%- for part in m.content %}{{ IMAGE if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>
{%- endfor %}"""


def plain(image=f"'{PLACEHOLDER}'"):
    return PLAIN.replace("IMAGE", f"({image})")


def image(index):
    """An image in the form of text/chat/content.h."""
    return {"type": "image", "image": f"picture {index}", "index": index}


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8", "qwen3_vl"])
def test_the_prompt_is_that_of_transformers(chat_model, name):
    model = chat_model(name)
    messages = [
        system("Be brief."),
        user([text_part(" Compare "), image(0), image(1), text_part("\nplease. ")]),
        assistant("", WEATHER, TIME, reasoning="Look it up."),
        result(WEATHER, [image(2)]),
        result(TIME, [text_part("Noon"), image(3)]),
        assistant("Alike."),
        user([image(4)]),
    ]
    for variables in ({}, {"add_vision_id": True}):
        answer = model.ask(messages, tools=TOOLS, kwargs=variables)
        assert answer["tokens"] == model.expected_tokens(messages, tools=TOOLS, **variables)
        assert answer["images"] == [0, 1, 2, 3, 4]


def test_images_move_with_their_messages(chat_model):
    messages = [
        system([text_part("Rules"), image(0)]),
        user([image(1)]),
        user("and"),
        assistant("", WEATHER, TIME),
        result(TIME, [image(2), text_part("Noon")]),
        result(WEATHER, [image(3)]),
    ]
    model = chat_model(source=plain())
    text = model.text(messages).replace(PLACEHOLDER, "#")
    assert text.startswith("<|im_start|>user:Rules#\n\n#\n\nand<|im_end|>")
    assert text.endswith(
        "user:<tool_response>\n#\n</tool_response>\n<tool_response>\n#Noon\n</tool_response><|im_end|>"
    )
    assert model.ask(messages)["images"] == [0, 1, 3, 2]


def test_a_conversation_that_is_repaired_has_each_image_once(chat_model):
    """The template refuses a conversation in which the user never speaks."""
    assert chat_model("qwen3_5_think").ask([assistant("", TIME), result(TIME, [image(0)])])["images"] == [0]


def test_text_that_spells_a_placeholder_stays_text(chat_model):
    model, spelled = chat_model("qwen3_5_think"), f"<|vision_start|>{PLACEHOLDER}<|vision_end|>"
    tokens = model.tokens([user([text_part(spelled), image(0)])])
    assert model.tokenizer.decode(tokens).count(spelled) == 2
    assert [name for name in model.names(tokens) if name.startswith(("<|vision", "<|image"))] == [
        "<|vision_start|>",
        PLACEHOLDER,
        "<|vision_end|>",
    ]


ASK, SHOW = user("Look."), user([text_part("Look."), image(0)])
IN_ROLE = 'picture 0: the model\'s chat template {} an image in a message with the role "{}"'


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        ("qwen3_5_think", [system([image(0)]), ASK], IN_ROLE.format("refuses", "system") + ": put it in a message of"),
        ("qwen3_vl", [ASK, assistant([image(0)]), ASK], IN_ROLE.format("leaves out", "assistant")),
        ("qwen3", [SHOW], IN_ROLE.format("leaves out", "user") + "$"),
        (plain(f"'{PLACEHOLDER}' * 2"), [SHOW], IN_ROLE.format("repeats", "user")),
        (
            "qwen3_5_think",
            [ASK, assistant([image(0), text_part("</think>Done.")]), ASK],
            "leaves out an image: the messages have 1, and it writes 0",
        ),
        (
            plain(f"'{PLACEHOLDER}' * loop.index"),
            [SHOW],
            "repeats an image: the messages have 1, and it writes 2",
        ),
    ],
    ids=["system", "assistant", "no images", "doubled", "dropped with reasoning", "doubled after text"],
)
def test_a_template_that_would_lose_or_repeat_an_image_is_an_error(chat_model, template, messages, message):
    model = chat_model(source=template) if "{" in template else chat_model(template)
    with pytest.raises(Refusal, match=f"^user: .*{message}"):
        model.ask(messages)


def test_a_message_with_an_image_cannot_be_continued(chat_model):
    model = chat_model("qwen3_5_think")
    with pytest.raises(Refusal, match="picture 0: the last message cannot be continued"):
        model.ask([ASK, assistant([image(0), text_part("It")])], continues_last=True)
    messages = [SHOW, assistant("It is")]
    expected = model.expected_tokens(messages, add_generation_prompt=False, continue_final_message=True)
    assert model.tokens(messages, continues_last=True) == expected
