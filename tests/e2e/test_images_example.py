"""scripts/examples/images.py, on a tiny model."""

import pytest

import images
from support.labelled_images import write_labelled_images, write_vision_chat_model

pytestmark = pytest.mark.long


def test_the_example_learns_the_labels_of_held_out_images(private, tmp_path):
    folder = write_labelled_images(tmp_path / "colors", 40)
    with private(model_folder=write_vision_chat_model(tmp_path / "model")) as server:
        assert images.fine_tune(server.client(), server.model, folder, epochs=8) == (0, 1)


def test_the_example_says_that_a_text_model_takes_no_images(shared, tmp_path):
    server = shared()
    with pytest.raises(SystemExit, match="takes no images"):
        images.fine_tune(server.client(), server.model, write_labelled_images(tmp_path, 1))
