"""Weights that are made on the device, against the same formula in PyTorch."""

import pytest
import torch
import transformers

from gpu.weights import random_model
from support.data import random_data, same_bits
from support.models import RECIPES
from support.reference import Reference, assert_matches
from support.runs import Run


@pytest.mark.parametrize(("family", "size"), [("llama", 2), ("qwen3_moe", 1), ("qwen3_5", 1), ("qwen3_5_moe", 2)])
def test_random_weights_need_only_a_config_and_are_those_that_pytorch_makes(private, tmp_path, family, size):
    config_class, settings, _ = RECIPES[family]
    config_class(**settings).save_pretrained(tmp_path / "config")
    mirror = random_model(transformers.AutoConfig.from_pretrained(tmp_path / "config"), torch.bfloat16, "cpu")
    mirror.save_pretrained(tmp_path / "mirror")
    options = ["--ranks-per-replica", size, "--cache-dir", tmp_path / "cache"]
    how = {"folder": tmp_path / "server", "ranks": 1 + size}

    with private(*options, "--random-weights", model_folder=tmp_path / "config", **how) as server:
        assert "warning: the weights are random" in server.log()
        run = Run(server).train(1)
        assert_matches(run, Reference(tmp_path / "mirror", run.checkpoint().weights), random_data(2, [40, 7]))
        path, expected = run.save()[0], run.probe()
    assert not (tmp_path / "cache").exists()

    # Files that hold the same weights have the same fingerprint, so the run's checkpoint can be resumed on them.
    with private(*options, "--served-name", tmp_path / "config", model_folder=tmp_path / "mirror", **how) as server:
        assert same_bits(Run.resume(server, path, optimizer=False).probe(), expected)
