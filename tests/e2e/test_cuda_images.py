"""Images on the CUDA module, as it runs on the stand-in of tests/cuda."""

import pytest

from support.data import random_tokens
from support.images import ImageReference, Images, image_datum, sample_and_score_images
from support.rounding import assert_matches_pytorch_within_rounding
from support.runs import Run
from support.servers import layout
from support.stand_in import needs_cuda_toolkit


@needs_cuda_toolkit
@pytest.mark.parametrize(
    ("stages", "size"), [(1, 1), pytest.param(1, 2, marks=pytest.mark.long), pytest.param(2, 1, marks=pytest.mark.long)]
)
def test_training_matches_transformers_and_graphs_decode_the_trainers_bits(on_stand_in, model, stages, size):
    """The wide image has 72 patches, which is more than one step of attention's keys."""
    options = (*layout(stages, size), "--log-level", "debug")
    with on_stand_in(*options, model_folder=model("vision"), ranks=1 + stages * size) as server:
        run, images = Run(server).train(100), Images(server.model)
        small, wide = images.random(1, 37, 50), images.random(2, 70, 290, "jpeg")
        data = [image_datum(1, [1, 2], small, [5, 9], wide, random_tokens(3, 12)), image_datum(2, [1, 2], small, [7])]
        assert_matches_pytorch_within_rounding(run, data, reference=ImageReference)
        sample_and_score_images(run, data[0].model_input)
        assert "recorded a graph for steps of" in server.log()
