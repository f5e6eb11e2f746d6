"""Writes PNG and JPEG files of all kinds, also those that Pillow cannot write."""

import io
import struct
import subprocess
import zlib

import numpy as np
from PIL import Image

GREY, RGB, PALETTE, GREY_ALPHA, RGBA = 0, 2, 3, 4, 6  # PNG's colour types
CHANNELS = {GREY: 1, RGB: 3, PALETTE: 1, GREY_ALPHA: 2, RGBA: 4}
DEPTHS = {GREY: (1, 2, 4, 8, 16), RGB: (8, 16), PALETTE: (1, 2, 4, 8), GREY_ALPHA: (8, 16), RGBA: (8, 16)}
ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
START_OF_SCAN, END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"


def noise(height=21, width=35, channels=3, depth=8, seed=0):
    values = np.random.default_rng(seed).integers(0, 2**depth, (height, width, channels))
    return values.astype(np.uint16 if depth == 16 else np.uint8)


def picture(height=21, width=35, mode="RGB", seed=0):
    """Has smooth parts and noisy ones, so that some of JPEG's coefficients are zero and others not."""
    coarse = Image.fromarray(noise(height // 9 + 1, width // 9 + 1, 4, seed=seed), "CMYK")
    values = np.array(coarse.resize((width, height), Image.Resampling.BICUBIC))
    values[: height // 2, : width // 2] = noise(height // 2, width // 2, 4, seed=seed)
    return Image.fromarray(values, "CMYK") if mode == "CMYK" else Image.fromarray(values[..., :3]).convert(mode)


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def chunk(kind, data=b""):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_start(height, width, color=RGB, depth=8, interlaced=False):
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, color, 0, 0, interlaced))


def png_rows(values, depth):
    rows = values.reshape(len(values), -1)
    if depth == 16:
        rows = rows.astype(">u2").view(np.uint8)
    elif depth < 8:
        rows = np.packbits(np.unpackbits(rows[..., None], axis=2)[..., -depth:].reshape(len(rows), -1), axis=1)
    return np.pad(rows, ((0, 0), (1, 0))).tobytes()  # each row starts with its filter, which is none


def png(values, color=RGB, depth=8, interlaced=False, before=b"", after=b"", surplus=b"", chunk_size=2**30):
    """`before` and `after` are chunks around the pixels' data, and `surplus` is compressed with that data."""
    passes = [values[top::down, left::across] for top, left, down, across in ADAM7] if interlaced else [values]
    data = zlib.compress(b"".join(png_rows(each, depth) for each in passes if each.size) + surplus, 1)
    pixels = b"".join(chunk(b"IDAT", data[at : at + chunk_size]) for at in range(0, len(data), chunk_size))
    return png_start(*values.shape[:2], color, depth, interlaced) + before + pixels + after + chunk(b"IEND")


def random_png(color, depth, size=(21, 35), before=b"", **options):
    palette = chunk(b"PLTE", noise(1, 2**depth, seed=1).tobytes()) if color == PALETTE else b""
    return png(noise(*size, CHANNELS[color], depth), color, depth, before=palette + before, **options)


def cjpeg(image, *options):
    """Encodes with libjpeg-turbo's own program."""
    return subprocess.run(["cjpeg", *options], input=saved(image, "PPM"), capture_output=True, check=True).stdout


def segment(marker, data):
    return bytes([0xFF, marker]) + struct.pack(">H", len(data) + 2) + data


def progressive_grey(side, bands):
    """A flat grey JPEG file, with a scan for each (first coefficient, last, previous bit, bit) after the first."""
    blocks = (side // 8) ** 2
    run = blocks.bit_length() - 1  # one code and `run` zeros end the band in all blocks
    assert blocks == 2**run
    runs, run = 2 ** max(run - 14, 0), min(run, 14)
    file = (
        b"\xff\xd8"
        + segment(0xDB, b"\0" + b"\1" * 64)
        + segment(0xC2, struct.pack(">BHH", 8, side, side) + b"\1\1\x11\0")
    )
    for table, symbol in ((0x00, 0), (0x10, run << 4)):
        file += segment(0xC4, bytes([table, 1, *[0] * 15, symbol]))
    file += segment(0xDA, b"\1\1\0\0\0\0") + bytes(-(-blocks // 8))
    for first, last, previous, bit in bands:
        file += segment(0xDA, bytes([1, 1, 0, first, last, previous << 4 | bit])) + bytes(-(-runs * (1 + run) // 8))
    return file + END_OF_IMAGE


def with_segments(jpeg, *segments):
    return jpeg[:2] + b"".join(segments) + jpeg[2:]


def patched(file, anchor, offset, new):
    """Overwrites bytes at an offset from the first place where `anchor` is."""
    at = file.index(anchor) + offset
    return file[:at] + new + file[at + len(new) :]


def exif(orientation, order=">", value_type="H"):
    """A TIFF file whose directory has a maker and an orientation."""
    entries = [
        (0x10F, 2, 2, b"x"),
        (0x112, {"H": 3, "I": 4}[value_type], 1, struct.pack(order + value_type, orientation)),
    ]
    start = {"<": b"II", ">": b"MM"}[order] + struct.pack(order + "HIH", 42, 8, len(entries))
    return start + b"".join(struct.pack(order + "HHI4s", *entry) for entry in entries) + bytes(4)


def exif_segment(data):
    return segment(0xE1, b"Exif\0\0" + data)


def xmp(orientation):
    return b'<x:xmpmeta><rdf:Description tiff:Orientation="%d"/></x:xmpmeta>' % orientation


def xmp_segment(text):
    return segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0" + text)


def raw_profile(data):
    """The text in which ImageMagick keeps EXIF data."""
    data = b"Exif\0\0" + data
    return f"\nexif\n{len(data):8}\n{data.hex(chr(10), -18)}\n".encode()


def fuzzing_seeds():
    size = (9, 11)
    for color, depths in DEPTHS.items():
        for depth in depths:
            transparency = chunk(b"tRNS", bytes(6 if color == RGB else 2))
            yield random_png(color, depth, size, transparency, interlaced=depth in (2, 16))
    for metadata in (
        chunk(b"eXIf", exif(6)),
        chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(raw_profile(exif(7)))),
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + xmp(3)),
    ):
        yield random_png(GREY, 1, size, metadata)
    for mode in ("L", "RGB", "CMYK"):
        for progressive in (False, True):
            yield saved(picture(*size, mode), "JPEG", progressive=progressive, optimize=True)
    image = picture(19, 17)
    yield with_segments(cjpeg(image, "-arithmetic"), exif_segment(exif(5, "<")))
    yield with_segments(cjpeg(image, "-arithmetic", "-progressive"), xmp_segment(xmp(8)))
    yield cjpeg(image, "-optimize", "-restart", "1B", "-sample", "3x1")
