"""Image files become the pixels that transformers' processor has before it rescales, or are refused by their cause."""

import base64
import errno
import io
import struct
import warnings
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from torchvision.transforms.v2 import functional

from support import faults
from support.image_driver import ImageDriver, ImageRefused
from support.image_files import (
    CHANNELS,
    DEPTHS,
    END_OF_IMAGE,
    GREY,
    GREY_ALPHA,
    PALETTE,
    RGB,
    RGBA,
    START_OF_SCAN,
    chunk,
    cjpeg,
    exif,
    exif_segment,
    noise,
    patched,
    picture,
    png,
    png_start,
    progressive_grey,
    random_png,
    raw_profile,
    saved,
    segment,
    with_segments,
    xmp,
    xmp_segment,
)

MIB = 2**20
MAX_SIDE = 2**20
BASELINE_FRAME, PROGRESSIVE_FRAME = b"\xff\xc0", b"\xff\xc2"


@pytest.fixture
def driver():
    with ImageDriver() as started:
        yield started


def opened(file):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(file)))


def expected_pixels(file, size=None):
    pixels = transformers.Qwen2VLImageProcessor().process_image(opened(file), do_convert_rgb=True)
    if size:
        pixels = functional.resize(pixels, size, functional.InterpolationMode.BICUBIC, antialias=True)
    return pixels.permute(1, 2, 0).numpy()


def assert_decodes(driver, file, like=None, size=None):
    """`like` is a plainer file of the same picture, for files that Pillow refuses or gets wrong."""
    np.testing.assert_array_equal(driver.decode(file, size), expected_pixels(like or file, size), strict=True)


def assert_refused(driver, file, reason, format=None):
    with pytest.raises(ImageRefused, match=reason):
        driver.decode(file, format=format)


def scans_of(jpeg):
    """Returns what comes before the first scan, and each scan with the tables of the next."""
    start, *scans = jpeg.removesuffix(END_OF_IMAGE).split(START_OF_SCAN)
    return start, [START_OF_SCAN + scan for scan in scans]


def test_the_pixels_are_those_of_the_processor(driver):
    processor = transformers.Qwen2VLImageProcessor(
        patch_size=16, size={"shortest_edge": 64 * 64, "longest_edge": 256 * 256}, do_rescale=False, do_normalize=False
    )
    files = [
        random_png(RGB, 8, (1, 1)),
        random_png(RGBA, 8, (97, 64)),
        random_png(PALETTE, 4, (3, 599)),
        saved(picture(128, 96), "JPEG"),
        saved(picture(401, 333, "CMYK"), "JPEG"),
        with_segments(saved(picture(301, 467), "JPEG"), exif_segment(exif(6))),
    ]
    for file in files:
        expected = processor(opened(file), return_tensors="pt")
        _, rows, columns = expected.image_grid_thw[0].tolist()
        pixels = torch.tensor(driver.decode(file, (16 * rows, 16 * columns))).permute(2, 0, 1)
        assert torch.equal(processor(pixels, do_resize=False).pixel_values, expected.pixel_values)


@pytest.mark.parametrize("count", [60, pytest.param(2000, marks=pytest.mark.long("image"))])
def test_resizing_gives_torchvisions_bytes(driver, count):
    generator = np.random.default_rng(count)
    for seed in range(count):
        sides = np.exp(generator.uniform(0, np.log(300), 4)).astype(int).tolist()
        own, size = sides[:2], [sides[0] if seed % 5 == 0 else sides[2], sides[1] if seed % 7 == 0 else sides[3]]
        values = noise(*own, seed=seed) if seed % 2 else noise(*own, depth=1, seed=seed) * 255  # which overshoots
        assert_decodes(driver, png(values, before=chunk(b"eXIf", exif(seed % 8 + 1))), size=size)


@pytest.mark.parametrize("length", [20_000, pytest.param(MAX_SIDE, marks=pytest.mark.long("image"))])
def test_very_wide_and_very_tall_images_are_resized_in_little_memory(driver, length):
    for step in (1, -1):
        file = random_png(RGB, 8, (2, length)[::step])
        for size in [(1, 1), (32, 4096), (3, length - 1)]:
            assert_decodes(driver, file, size=size[::step])
    assert driver.peak_memory() < 128 * MIB


def test_the_longest_sides_are_read(driver):
    for step in (1, -1):
        assert driver.check(random_png(GREY, 1, (1, MAX_SIDE)[::step])) == (1, MAX_SIDE)[::step]
        assert_decodes(driver, saved(Image.new("L", (1, 65500)[::step], 99), "JPEG"))


def test_every_kind_of_png_is_read(driver):
    for color, depths in DEPTHS.items():
        for depth in depths:
            for size in [(1, 1), (2, 3), (5, 1), (21, 35)]:
                # Pillow turns nearly all of 16-bit grey white.
                is_deep_grey = (color, depth) == (GREY, 16)
                like = png((noise(*size, 1, 16) >> 8).astype(np.uint8), GREY) if is_deep_grey else None
                assert_decodes(driver, random_png(color, depth, size), like)
                assert_decodes(driver, random_png(color, depth, size, interlaced=True, chunk_size=7), like)
    for mode in ("1", "L", "P", "RGB"):  # Pillow filters its rows
        assert_decodes(driver, saved(picture(mode=mode), "PNG"))
    assert_decodes(driver, png(noise(channels=1), PALETTE, before=chunk(b"PLTE", bytes(range(30)))))


def test_transparency_is_laid_over_white(driver):
    assert_decodes(driver, png(np.indices((256, 256), np.uint8).transpose(1, 2, 0), GREY_ALPHA))
    for alphas in (b"\0", b"\xff\0\xff", bytes(range(0, 256, 16))):
        assert_decodes(driver, random_png(PALETTE, 4, before=chunk(b"tRNS", alphas)))
    assert_decodes(driver, random_png(PALETTE, 4, before=chunk(b"tRNS", bytes(range(256)))))
    for color, depth in [(kind, bits) for kind in (GREY, RGB) for bits in DEPTHS[kind]]:
        values = noise(channels=CHANNELS[color], depth=depth)
        key = values[0, 0] // 2
        values[::2, ::3], values[1] = key, key ^ 1
        file = png(values, color, depth, before=chunk(b"tRNS", key.astype(">u2").tobytes()))
        plain = values >> 8 if depth == 16 else values * (255 // (2**depth - 1))
        plain = np.where((values == key).all(2, keepdims=True), 255, plain).astype(np.uint8)
        assert_decodes(driver, file, None if depth in (1, 8) else png(plain, color))


def test_an_animated_png_gives_its_default_image(driver):
    for default_image in (False, True):
        frames = {"save_all": True, "append_images": [picture(seed=1), picture(seed=2)], "default_image": default_image}
        assert_decodes(driver, saved(picture(), "PNG", **frames), saved(picture(), "PNG"))


def test_chunks_that_make_no_pixels_are_ignored(driver):
    values = noise()
    bomb = zlib.compress(bytes(16 * MIB), 1)
    for ignored in (
        chunk(b"gAMA", struct.pack(">I", 100_000)) + chunk(b"sBIT", b"\4\4\4") + chunk(b"bKGD", bytes(6)),
        chunk(b"sRGB", b"\0") + chunk(b"cHRM", b"short") + chunk(b"iCCP", b"name\0\0not zlib"),
        chunk(b"tEXt", b"Comment\0text")[:-4] + b"oops",
        chunk(b"prVt", bytes(9 * MIB)),
        chunk(b"eXIf", b"MM\0*\xff\xff\xff\xff") + chunk(b"iTXt", b"XML:com.adobe.xmp\0\1"),
        chunk(b"zTXt", b"Raw profile type exif\0\0not zlib"),
        chunk(b"iCCP", b"name\0\0" + bomb) + chunk(b"zTXt", b"XML:com.adobe.xmp\0\0" + bomb) * 20,
    ):
        assert_decodes(driver, png(values, before=ignored), png(values))
        assert_decodes(driver, png(values, after=ignored), png(values))
    assert driver.peak_memory() < 32 * MIB


def test_what_follows_the_pixels_is_ignored(driver):
    values, jpeg = noise(), saved(picture(), "JPEG")
    for file in (
        png(values) + b"more",
        png(values)[:-12],
        png(values, surplus=bytes(999)),
        png(values, after=bytes(30)),
    ):
        assert_decodes(driver, file, png(values))
    assert_decodes(driver, jpeg + b"ftypmp42, as in a motion photo")
    assert_decodes(driver, jpeg.removesuffix(END_OF_IMAGE), jpeg)
    assert_decodes(driver, saved(picture(), "MPO", save_all=True, append_images=[picture(9, 9)]))


def test_every_kind_of_jpeg_is_read(driver, tmp_path):
    for size in [(1, 1), (2, 17), (37, 53)]:
        for mode in ("L", "RGB", "CMYK"):
            for subsampling in range(3):
                for progressive in (False, True):
                    options = {"subsampling": subsampling, "progressive": progressive, "quality": 90}
                    assert_decodes(driver, saved(picture(*size, mode), "JPEG", **options))
    (tmp_path / "each_colour").write_text("0; 1; 2;")
    (tmp_path / "unfinished").write_text("0 1 2: 0 0 0 0; 0: 1 63 0 1; 1: 1 63 0 0; 2: 1 63 0 0;")
    for options in (
        *(f"-sample {factors}" for factors in ("1x2", "4x1", "1x4", "4x2", "3x1", "2x2,2x1,1x2", "1x1,2x2,2x2")),
        *(
            "-arithmetic",
            "-arithmetic -progressive",
            "-arithmetic -restart 1",
            "-restart 3B",
            "-restart 1 -progressive",
        ),
        *("-rgb", "-grayscale -sample 2x2", "-quality 1", "-quality 100"),
        f"-scans {tmp_path}/each_colour",
    ):
        assert_decodes(driver, cjpeg(picture(37, 53), *options.split()))
    # libjpeg guesses the bits that a progressive file leaves out, and its versions 2 and 3 guess differently.
    unfinished = cjpeg(picture(37, 53), "-scans", tmp_path / "unfinished")
    np.testing.assert_allclose(driver.decode(unfinished).astype(int), expected_pixels(unfinished), atol=1)
    cmyk = saved(picture(mode="CMYK"), "JPEG")
    assert_decodes(driver, patched(cmyk, b"Adobe", 11, b"\2"))  # YCCK
    assert_decodes(driver, cmyk.replace(b"Adobe", b"Other"))


def test_harmless_faults_of_cameras_are_ignored(driver):
    jpeg = saved(picture(), "JPEG")
    for file in (
        jpeg.replace(BASELINE_FRAME, b"\0\0\7" + BASELINE_FRAME, 1),
        jpeg.replace(END_OF_IMAGE, bytes(99) + b"\xff" + END_OF_IMAGE),
        patched(jpeg, b"JFIF", 5, b"\3"),
        patched(jpeg, START_OF_SCAN, 12, b"\0"),  # the last coefficient, which only a progressive scan uses
        patched(saved(picture(mode="CMYK"), "JPEG"), b"Adobe", 11, b"\7"),
        with_segments(
            jpeg, exif_segment(b"damaged" + saved(picture(5, 5), "JPEG")), segment(0xE2, b"ICC_PROFILE\0\1\2")
        ),
        jpeg[: jpeg.index(b"\xff\xc4")] + jpeg[jpeg.index(START_OF_SCAN) :],  # webcams leave out the standard tables
    ):
        assert_decodes(driver, file)


def test_images_are_turned_upright(driver):
    values, jpeg = noise(), saved(picture(), "JPEG")
    for turn in range(10):
        for file in (
            with_segments(jpeg, exif_segment(exif(turn))),
            with_segments(jpeg, exif_segment(exif(turn, "<", "I"))),
            with_segments(jpeg, exif_segment(exif(turn)[:15]), exif_segment(exif(turn)[15:])),
            with_segments(jpeg, xmp_segment(xmp(turn))),
            with_segments(jpeg, xmp_segment(xmp(6)), exif_segment(exif(turn))),
            png(values, before=chunk(b"eXIf", exif(turn))),
            png(values, after=chunk(b"eXIf", b"Exif\0\0" + exif(turn, "<"))),
            png(values, before=chunk(b"tEXt", b"Raw profile type exif\0" + raw_profile(exif(turn)))),
            png(values, after=chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(raw_profile(exif(turn))))),
            png(values, before=chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0<tiff:Orientation>%d<" % turn)),
            png(values, before=chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0en\0\0" + zlib.compress(xmp(turn)))),
        ):
            assert driver.check(file) == ((35, 21) if 5 <= turn <= 8 else (21, 35))
            assert_decodes(driver, file)


def test_damaged_exif_data_turns_an_image_only_where_pillow_does(driver):
    jpeg, entry = with_segments(saved(picture(), "JPEG"), exif_segment(exif(6))), b"\1\x12\0\3"
    for file, is_turned in (
        (patched(jpeg, b"MM", 2, b"*\0"), True),
        (patched(jpeg, b"MM", 2, b"\0\0"), False),
        *((patched(jpeg, entry, 4, struct.pack(">I", count)), count == 2) for count in (0, 2, 3, 2**31)),
    ):
        assert driver.check(file) == ((35, 21) if is_turned else (21, 35))
        with warnings.catch_warnings(action="ignore"):
            assert_decodes(driver, file)


def test_compressed_metadata_is_read_only_in_proportion_to_its_size(driver):
    def with_text(keyword, text):
        return png(noise(), before=chunk(b"zTXt", keyword + b"\0\0" + zlib.compress(text)))

    upright, turned = (21, 35), (35, 21)
    for length in range(4):  # so the text is cut both between bytes and within one
        profile = raw_profile(exif(6) + bytes(100_000)).replace(b"exif", b"exif" + b" " * length, 1)
        assert driver.check(with_text(b"Raw profile type exif", profile)) == turned
    history = b"".join(b"   <rdf:li>xmp.did:%032x</rdf:li>\n" % zlib.crc32(b"%d" % each) for each in range(5000))
    for text, size in ((history + xmp(6), turned), (xmp(6) + b" " * MIB, turned), (b" " * 99_000 + xmp(6), upright)):
        assert driver.check(with_text(b"XML:com.adobe.xmp", text)) == size


def test_a_file_that_is_cut_at_any_byte_is_refused(driver):
    image = picture(17, 18)
    for file, dispensable in (
        (random_png(PALETTE, 2, (9, 9), chunk(b"tEXt", b"a\0b"), chunk_size=20), len(chunk(b"IEND"))),
        (random_png(RGB, 8, (5, 5), interlaced=True), len(chunk(b"IEND"))),
        (with_segments(saved(image, "JPEG", optimize=True), exif_segment(exif(6))), len(END_OF_IMAGE)),
        (cjpeg(image, "-optimize", "-restart", "1B"), len(END_OF_IMAGE)),
        (saved(image, "JPEG", progressive=True), 0),
        (cjpeg(image, "-arithmetic"), 0),
    ):
        whole = driver.decode(file)
        for size in range(1, len(file) - dispensable):
            assert_refused(driver, file[:size], f"is a (PNG|JPEG) file that is cut short after {size} bytes$")
        for size in range(len(file) - dispensable, len(file)):
            np.testing.assert_array_equal(driver.decode(file[:size]), whole)
    assert_refused(driver, b"", "the image is empty")


def test_corrupt_files_are_refused(driver, tmp_path):
    file, start, end = png(noise()), png_start(2, 2), chunk(b"IEND")
    for corrupt, reason in (
        (patched(file, b"IDAT", 99, b"oops"), "IDAT: (incorrect data check|CRC error)"),
        (patched(file, b"IEND", -8, b"oops"), "IDAT: CRC error"),
        (patched(file, b"IHDR", 7, b"\1"), "IHDR: CRC error"),
        (patched(file, b"IDAT", 0, b"\0"), "no chunk starts at byte 33"),
        (random_png(GREY, 8, before=chunk(b"tRNS", bytes(2))[:-4] + b"oops"), "tRNS: CRC error"),
        (start + chunk(b"IDAT", zlib.compress(bytes(7))) + end, "Not enough image data"),
        (start + chunk(b"IDAT", zlib.compress(b"\x09" * 14)) + end, "bad adaptive filter value"),
        (start + end, "IEND: out of place"),
        (png(noise(channels=1), PALETTE), "IDAT: Missing PLTE"),
        (png_start(0, 2) + file[33:], "Invalid IHDR"),
        (png(noise(), surplus=noise(200, 200).tobytes()), "it has far more data than its pixels need"),
        (png(noise(), interlaced=True, surplus=noise(200, 200).tobytes()), "it has far more data"),
    ):
        assert_refused(driver, corrupt, "the image is a corrupt PNG file: " + reason)
    jpeg, restarting = saved(picture(), "JPEG"), cjpeg(picture(), "-restart", "1B")
    start, scans = scans_of(saved(picture(mode="L"), "JPEG", progressive=True))
    (tmp_path / "each_colour").write_text("0; 1; 2;")
    colours_start, colours = scans_of(cjpeg(picture(), "-scans", tmp_path / "each_colour"))
    for corrupt, reason in (
        (jpeg[:-50] + END_OF_IMAGE, "part of its pixels' data is missing"),
        (patched(jpeg, START_OF_SCAN, 14, b"\xff\0" * 9), "bad Huffman code"),
        (restarting.replace(b"\xff\xd1", b"\xff\xd4"), "found marker 0xd4 instead of RST1"),
        (jpeg.replace(b"\xff\xdb", b"\xff\xfe"), "Quantization table 0x00 was not defined"),
        (patched(jpeg, BASELINE_FRAME, 5, bytes(2)), "Empty JPEG image"),
        (start + b"".join(scans[1:]) + END_OF_IMAGE, "Inconsistent progression|Huffman table"),
        (progressive_grey(16, [(1, 63, 0, 0)] * 5000), "a scan repeats an earlier one"),
        (colours_start + colours[0] + END_OF_IMAGE, "it ends before all its colours have come"),
    ):
        assert_refused(driver, corrupt, f"the image is a corrupt JPEG file: ({reason})")


def test_other_formats_are_named(driver):
    image, convert = picture(), "convert it to PNG or JPEG"
    files = {name: saved(image, name) for name in ("PNG", "JPEG")}
    for file, name, advice in (
        *((saved(image, name), f"a {name} file", convert) for name in ("GIF", "WebP", "BMP", "TIFF", "PDF")),
        (saved(image, "AVIF", speed=10), "an AVIF file", convert),
        (saved(image, "JPEG2000"), "a JPEG 2000 file", convert),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "a HEIC file", convert),
        (b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>', "an SVG file", convert),
        (b"<!DOCTYPE html>\n<html><svg/>Not found</html>", "an HTML page", "check the download"),
        *((base64.b64encode(file), "base64 text", "decode it") for file in files.values()),
        (b"data:image/png;base64," + base64.b64encode(files["PNG"]), "a data URL", "decode it"),
        (files["PNG"].replace(b"\r\n", b"\n"), "a PNG file that was altered as text", "read and copy"),
    ):
        for format in files:
            assert_refused(driver, file, f"is not a {format} file but {name}: {advice}", format.lower())
    assert_refused(driver, files["JPEG"], "is not a PNG file but a JPEG file: give its format as jpeg", "png")
    assert_refused(driver, files["PNG"], "is not a JPEG file but a PNG file: give its format as png", "jpeg")
    assert_refused(driver, b"a cat", "is not a PNG file, and its format is unknown")
    assert_refused(driver, files["PNG"], "format 'gif' is not supported", "gif")
    assert driver.check(files["JPEG"], "JPG") == (21, 35)
    assert_refused(driver, files["PNG"][:8] + chunk(b"CgBI", bytes(4)) + files["PNG"][8:], "Apple's CgBI")
    for frame, kind in ((b"\xc1\0\x11\x0c", "12-bit"), (b"\xc3", "lossless"), (b"\xc5", "hierarchical")):
        assert_refused(driver, patched(files["JPEG"], BASELINE_FRAME, 1, frame), f"is a {kind} JPEG file, .*: convert")


def test_the_limits_are_checked_before_decoding(driver):
    def claiming(height, width):
        jpeg = saved(picture(), "JPEG", progressive=True)
        return patched(jpeg, PROGRESSIVE_FRAME, 5, struct.pack(">HH", height, width))

    data = png(noise())[33:]
    for file, reason in (
        (png_start(8192, 8193) + data, "8193 x 8192 pixels, more than the limit of 67108864 pixels"),
        (png_start(2**31 - 1, 2**31 - 1, RGBA, 16) + data, "more than the limit of 67108864 pixels"),
        (png_start(1, MAX_SIDE + 1) + data, "1048577 x 1 pixels, more than the limit of 1048576 on a side"),
        (png_start(60_000_000, 1) + data, "more than the limit of 1048576 on a side"),
        (claiming(8193, 8192), "8192 x 8193 pixels, more than the limit of 67108864 pixels"),
        (claiming(1, 65535), "65535 x 1 pixels, more than JPEG's limit of 65500 on a side"),
    ):
        assert_refused(driver, file, reason)
    assert driver.peak_memory() < 16 * MIB


def test_a_jpeg_may_have_a_hundred_scans(driver):
    bands = [(index, index, *bits) for bits in ((0, 1), (1, 0)) for index in range(1, 64)]
    assert_decodes(driver, progressive_grey(16, bands[:99]))
    assert_refused(driver, progressive_grey(16, bands[:100]), "more than the limit of 100 scans")


def test_the_largest_images_are_checked_in_little_memory(driver):
    rows = zlib.compress(bytes(8192 * (1 + 8192 // 8)), 1)
    assert driver.check(png_start(8192, 8192, GREY, 1) + chunk(b"IDAT", rows) + chunk(b"IEND")) == (8192, 8192)
    assert driver.check(progressive_grey(8192, [])) == (8192, 8192)
    assert driver.peak_memory() < 24 * MIB  # the coefficients alone have 128 MiB


def test_a_lack_of_memory_is_not_blamed_on_the_file(tmp_path):
    preloading = SimpleNamespace(state=tmp_path / "state", env={})
    control = faults.inject(preloading)
    profile = chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(raw_profile(exif(6))))
    files = [
        random_png(PALETTE, 4, before=chunk(b"tRNS", b"\0") + profile),
        with_segments(saved(picture(mode="CMYK"), "JPEG", progressive=True), exif_segment(exif(6))),
    ]
    with ImageDriver(env=preloading.env) as driver:
        for file in files:
            expected, failures = driver.decode(file, (9, 50)), 0
            count = control.count("allocate", lambda file=file: driver.decode(file, (9, 50)))
            for countdown in range(2, count + 1):  # the first is the driver's own, for the file
                control.arm(errno.ENOMEM, countdown, only="allocate")
                try:
                    np.testing.assert_array_equal(driver.decode(file, (9, 50)), expected)
                except MemoryError:
                    failures += 1
                assert control.hits == 1
            assert failures > 15
