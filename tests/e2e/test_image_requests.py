"""Ordinary images work, and a bad one fails its request by datum, chunk and cause, and changes nothing."""

import base64
import struct
import zlib

import numpy as np
import pytest
import tinker
from PIL import Image
from tinker.types import ImageAssetPointerChunk, ImageChunk

from support.data import assert_close, logprobs_of, same_bits
from support.edges import black_png
from support.images import (
    Images,
    completion_datum,
    file_of,
    image_datum,
    image_pair,
    model_input,
    random_picture,
)
from support.keys import numbers_of
from support.raw import Raw, training_message
from support.runs import Run

PICTURE = random_picture(1, 70, 100)  # 2 x 3 tokens
PNG, JPEG = file_of(PICTURE), file_of(PICTURE, "jpeg")
PARAMETERS = tinker.SamplingParams(max_tokens=3, seed=1, stop=[])


def claiming(width, height):
    """Returns PNG with another size in its header."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def chunk(data, format="png", tokens=6):
    return ImageChunk(data=data, format=format, expected_tokens=tokens)


BAD_CHUNKS = {
    "half a PNG": (chunk(PNG[: len(PNG) // 2]), "cut short"),
    "half a JPEG": (chunk(JPEG[: len(JPEG) * 2 // 3], "jpeg"), "cut short"),
    "a JPEG named PNG": (chunk(JPEG), "JPEG"),
    "a GIF": (chunk(file_of(PICTURE, "gif")), "GIF"),
    "nothing": (chunk(b""), "empty"),
    "too many pixels": (chunk(claiming(9000, 9000)), r"9000 x 9000 pixels.*67,?108,?864"),
    "wrong count": (chunk(PNG, tokens=7), r"expected_tokens is 7, but the image takes 6 tokens \(3 across and 2 down"),
    "no tokens": (chunk(PNG, tokens=0), "expected_tokens is 0"),
    "pointer": (
        ImageAssetPointerChunk(location="http://127.0.0.1:9/a", format="png", width=9, height=9, expected_tokens=6),
        "asset pointer",
    ),
}


def test_ordinary_files_match_transformers(shared, model):
    alpha = PICTURE.copy()
    alpha.putalpha(random_picture(2, 70, 100).convert("L"))
    turned = Image.Exif()
    turned[0x0112] = 6  # the orientation
    pngs = [PICTURE.convert("L"), PICTURE.convert("1"), PICTURE.convert("P"), alpha, random_picture(3, 1, 1)]
    pngs += [random_picture(4, 9, 1790)]
    jpegs = [(PICTURE.convert("L"), {}), (PICTURE.convert("CMYK"), {})]
    jpegs += [(PICTURE, {"progressive": True}), (PICTURE, {"exif": turned})]
    images, (run, reference) = Images(model("vision")), image_pair(shared("vision"))
    chunks = [images.chunk(file_of(each)) for each in pngs]
    chunks += [images.chunk(file_of(each, "jpeg", **options), "jpeg") for each, options in jpegs]
    data = [image_datum(1, each, [1, 2]) for each in chunks]
    expected = [reference.logprobs(each).detach().numpy() for each in data]
    assert_close(np.concatenate(run.forward(data)), np.concatenate(expected), 1e-4, "logprobs")


def test_sixteen_bits_give_what_eight_do_and_any_shape_works(shared):
    """transformers refuses an image that is over 200 times as wide as it is high."""
    run, grey = Run(shared("vision")), PICTURE.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    eight, sixteen = run.forward([image_datum(1, chunk(file_of(each))) for each in (grey, deep)])
    assert np.array_equal(eight, sixteen)
    for size in ((2, 3000), (3000, 2)):
        (logprobs,) = run.forward([image_datum(1, chunk(file_of(random_picture(1, *size)), tokens=78))])
        assert np.isfinite(logprobs).all()


@pytest.mark.parametrize("name", BAD_CHUNKS)
def test_a_bad_image_is_named_and_adds_nothing(shared, name):
    (bad, cause), good, run = BAD_CHUNKS[name], image_datum(1, [1], chunk(PNG)), Run(shared("vision"))
    with pytest.raises(tinker.RequestFailedError, match=f"datum 1: model_input: chunk 2: .*{cause}"):
        run.backward([good, image_datum(2, [1], bad)])
    assert run.step().metrics["unclipped_grad_l2:mean"] == 0
    with pytest.raises(tinker.RequestFailedError, match=f"prompt: chunk 2: .*{cause}"):
        run.sampler().sample(model_input([1], bad), 1, PARAMETERS).result()


def test_what_the_sdk_would_not_send_is_refused_by_name(shared):
    encoded = {"type": "image", "format": "png", "data": base64.b64encode(PNG).decode()}
    with Raw(shared("vision")) as raw:

        def sample(*chunks):
            body = {"prompt": {"chunks": chunks}, "sampling_params": {"max_tokens": 2, "seed": 1}}
            return raw.result(raw.call("asample", base_model=raw.model, **body), tinker.SampleResponse)

        assert numbers_of(sample(encoded)) == numbers_of(sample(encoded | {"data": base64.encodebytes(PNG).decode()}))
        for change, cause in (
            ({"format": "webp"}, "webp"),
            ({"data": "a!b"}, "data: it is not valid base64"),
            ({"data": 5}, "data"),
            ({"expected_tokens": "6"}, "expected_tokens"),
            ({"override_dimensions": {"width": 5, "height": 5}}, "override_dimensions is not supported"),
            ({"type": "dmel"}, r"audio (a DmelChunk) is not supported"),
            ({"type": "video"}, "its type, video, is not supported"),
        ):
            assert cause in sample(encoded | change)["error"].split("prompt: chunk 0: ")[1]
        assert "it has 642 tokens, 642 of them in images, more than the context" in sample(*[encoded] * 107)["error"]

        run = raw.create_run()
        resized, audio = (training_message(run, seq_id, [image_datum(1, chunk(PNG))]) for seq_id in (1, 2))
        resized.data[0].model_input[1].image.override_dimensions.width = 5
        audio.data[0].model_input[1].dmel.dmel = b"sound"
        for message, cause in ((resized, "override_dimensions"), (audio, "audio")):
            error = raw.result(raw.send_training(message.SerializeToString()).json())["error"]
            assert f"datum 0: model_input: chunk 1: {cause}" in error


@pytest.mark.long
def test_only_different_images_count_towards_a_requests_pixels(shared):
    run, file = Run(shared("vision")), black_png(8192, 8192)
    with pytest.raises(tinker.RequestFailedError, match=r"datum 64: .* may have 4294967296 pixels in all"):
        run.forward([image_datum(1, chunk(file + bytes([index]), tokens=64)) for index in range(65)])
    assert len(run.forward([image_datum(1, chunk(file, tokens=64))] * 65)) == 65


def test_json_from_an_older_sdk_gives_the_same_bits_and_needs_no_expected_tokens(shared):
    datum = image_datum(1, [1], chunk(PNG), [2])
    chunks = [each.model_dump(mode="json", exclude={"expected_tokens"}) for each in datum.model_input.chunks]
    inputs = {name: {"data": each.tolist(), "dtype": each.dtype} for name, each in datum.loss_fn_inputs.items()}
    body = {"data": [{"model_input": {"chunks": chunks}, "loss_fn_inputs": inputs}], "loss_fn": "cross_entropy"}
    with Raw(shared("vision")) as raw:
        run = raw.create_run()
        as_json = raw.result(raw.call("forward", model_id=run, seq_id=1, forward_input=body))
        assert same_bits(logprobs_of(as_json), logprobs_of(raw.result(raw.train(run, 2, [datum]))))


@pytest.mark.filterwarnings("ignore::tinker.ExperimentalWarning")
def test_a_span_of_a_prompt_needs_the_same_image(shared):
    service = shared("vision").client()
    run = Run(None, service.create_lora_training_client(shared("vision").model, rank=5).result())
    prompt, other = (model_input([1], chunk(*file), [2]) for file in ((PNG,), (JPEG, "jpeg")))
    (drawn,) = run.sampler().sample(prompt, 1, PARAMETERS).result().sequences

    def with_spans(input):
        def spans(first, sampled):
            return [
                tinker.types.PromptProvenanceSpan(
                    sequence_id=drawn.sequence_id, offset=first, length=prompt.length - first
                ),
                tinker.types.SampledProvenanceSpan(sequence_id=drawn.sequence_id, offset=0, length=sampled),
            ]

        return [completion_datum(input, drawn.tokens).with_provenance(spans(0, 2), spans(1, 3))]

    run.backward(with_spans(prompt))
    with pytest.raises(tinker.RequestFailedError, match="the datum has other tokens or images there"):
        run.backward(with_spans(other))
