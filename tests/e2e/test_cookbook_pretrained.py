"""The cookbook's asynchronous RL on a real pretrained model."""

import statistics

import huggingface_hub
import pytest

from lib.server import DEFAULT_MODEL
from support.cookbook import start_cookbook, steps_with

STEPS, STALENESS = 16, 4
REWARD = "env/all/reward/total"
KL = "optim/kl_sample_train_v2"  # between the weights that sampled a batch and those that train on it


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_reward_rises_with_samples_that_are_four_steps_stale(new_server, tmp_path):
    huggingface_hub.snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "*.safetensors"])
    with start_cookbook(new_server, tmp_path, DEFAULT_MODEL, ranks=2) as cookbook:
        cookbook.run("support.cookbook_colors", DEFAULT_MODEL, STEPS, STALENESS, tmp_path / "log")
    steps = steps_with(REWARD, tmp_path / "log")
    for row in steps:
        print(
            f"step {row['step']:2}  reward {row[REWARD]:5.2f}  right {row['env/all/correct']:.2f}"
            f"  staleness {row['async/staleness_min']} to {row['async/staleness_max']}  KL {row[KL]:.3f}"
        )
    assert len(steps) == STEPS

    # The first five batches are all sampled at once, from the base model. Each later one starts when a step ends.
    untrained, stale = steps[: STALENESS + 1], steps[STALENESS:]
    assert statistics.median(row["async/staleness_min"] for row in stale) == STALENESS
    assert statistics.mean(row["async/staleness_mean"] for row in stale) == pytest.approx(STALENESS, abs=0.25)
    assert all(row[KL] > 0 for row in stale)
    before, after = (statistics.mean(row[REWARD] for row in rows) for rows in (untrained, steps[-3:]))
    print(f"reward {before:.2f} before, and {after:.2f} after")
    assert after > before + 0.3
