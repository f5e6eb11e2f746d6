from playwright.sync_api import expect

from support.runs import Run


def enter(page, server, key):
    """Opens the status page, and gives it the key."""
    page.goto(server.url)
    page.get_by_label("Your API key").fill(key)
    page.get_by_role("button", name="Show my runs").click()


def open_chat(page, server, key):
    """Saves a checkpoint, and opens its chat box by keyboard. Returns the run's client and the box."""
    client = Run(server, server.client(key).create_lora_training_client(server.model, rank=1).result()).client
    path = client.save_weights_for_sampler("first").result().path
    page.clock.install()
    enter(page, server, key)
    page.get_by_role("button", name="Chat").press("Enter")
    box = page.get_by_role("region", name=f"Chat with {path}")
    expect(box.get_by_label("Message")).to_be_focused()
    return client, box


def say(page, box, text):
    expect(box.get_by_role("button", name="Send")).to_be_enabled()
    box.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
