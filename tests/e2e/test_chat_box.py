"""The chat box of the status page, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from support.browser import open_chat, say
from support.scripted_model import ANSWER, ENDLESS_WORD, REASONING, recalled
from support.servers import samples_in_progress
from support.waiting import wait_for


def test_it_shows_replies_as_text_and_keeps_the_conversation_after_an_error(scripted, page):
    _, box = open_chat(page, scripted, scripted.add_key("talker"))
    page.keyboard.type("a")
    box.get_by_label("Message").dispatch_event("keydown", {"key": "Enter", "keyCode": 229})  # Safari's input method
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("b")
    page.keyboard.press("Enter")
    expect(box.locator(".answer")).to_contain_text("日本")
    assert [box.locator(part).text_content() for part in (".question", ".reasoning", ".answer")] == [
        "a\nb",
        REASONING,
        ANSWER,
    ]
    assert (page.title(), page.locator("img").count()) == ("tinkerd", 0)
    expect(box.get_by_role("button", name="Add an image")).to_have_count(0)

    say(page, box, "recall")
    expect(box.get_by_role("alert")).to_contain_text(
        recalled(("user", "a\nb"), ("assistant", ANSWER)).replace("\n", "?")
    )
    expect(box.get_by_label("Message")).to_have_value("recall")
    page.keyboard.press("Enter")
    expect(box.get_by_role("alert")).to_have_text([re.compile(r"assistant:[^;]*;}")] * 2)

    box.get_by_role("button", name="Start again").click()
    expect(box.get_by_role("log")).to_be_empty()
    say(page, box, "recall")
    expect(box.get_by_role("alert")).to_contain_text(recalled())
    page.keyboard.press("Escape")
    expect(box).to_be_hidden()
    expect(page.get_by_role("button", name="Chat")).to_be_focused()


@pytest.mark.long("api/page")
def test_a_reply_and_a_draft_outlast_refreshes_and_stop_cancels_the_sample(scripted, page):
    client, box = open_chat(page, scripted, scripted.add_key("patient"))
    say(page, box, "go on")
    expect(box.locator(".answer")).to_contain_text(ENDLESS_WORD * 2)
    page.keyboard.type("a draft")
    page.keyboard.press("ArrowLeft")
    for count, rows in ((1, 2), (20, 21)):  # the second time, the checkpoint leaves the list of the latest 20
        for saved in [client.save_weights_for_sampler(f"later-{count}-{i}") for i in range(count)]:
            saved.result()
        page.clock.fast_forward(2000)
        expect(page.get_by_role("button", name="Chat")).to_have_count(rows)
    page.keyboard.type("!")
    expect(box.get_by_label("Message")).to_have_value("a draf!t")

    assert samples_in_progress(scripted) == 1
    box.get_by_role("button", name="Stop").press("Enter")
    expect(box.locator(".note")).to_have_text("Stopped.")
    expect(box.get_by_label("Message")).to_be_focused()
    wait_for(lambda: samples_in_progress(scripted) == 0, "the cancellation", timeout=20)
    say(page, box, "recall")
    expect(box.get_by_role("alert")).to_contain_text("recalled {user:go on:5;assistant:la,la:")


@pytest.mark.long("api/page")
def test_a_reply_that_the_servers_death_cuts_short_is_an_error(scripted, private, page):
    server = private(model_folder=scripted.model, starter="alone").start()
    _, box = open_chat(page, server, server.key)
    say(page, box, "go on")
    expect(box.locator(".answer")).to_contain_text(ENDLESS_WORD)
    server.kill()
    expect(box.get_by_role("alert")).to_have_text("The connection to the server failed.")
    expect(box.get_by_label("Message")).to_have_value("go on")
