"""Changes to the files of a model's folder."""

import json
import os

import safetensors.torch


def edit_json(path, **changes):
    """A value of ... removes the key."""
    merged = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not ...}))


def config_with(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def tensors_with(change):
    def rewrite(folder):
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        safetensors.torch.save_file(
            change({name: tensor.clone() for name, tensor in tensors.items()}), folder / "model.safetensors"
        )

    return rewrite


def overwrite(path, offset, content):
    """Writes into a file, and leaves its inode, size and mtime as they were."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip_bit(folder, tensor, where=0.3):
    """Changes the lowest bit of one element of a tensor, in place. Doing that again undoes it."""
    path = folder / "model.safetensors"
    content = path.read_bytes()
    header_size = int.from_bytes(content[:8], "little")
    begin, end = json.loads(content[8 : 8 + header_size])[tensor]["data_offsets"]
    offset = 8 + header_size + begin + int((end - begin) * where) // 4 * 4
    overwrite(path, offset, bytes([content[offset] ^ 1]))
