"""The tests that every family passes. Each file in families/ has a subclass of FamilyTests."""

import json
import shutil
import subprocess

import pytest
import tinker
import torch
from tinker_cookbook import hyperparam_utils

from lib.server import BINARY
from support.agreement import assert_sampler_agrees_with_trainer
from support.data import random_data, random_tokens, same_bits, sequence_datum, tree_of_turns
from support.exports import assert_merges_and_uploads
from support.models import random_model, write_tokenizer
from support.reference import assert_matches, pair, qwen_projections
from support.rounding import assert_matches_pytorch_within_rounding, sample_and_score
from support.runs import Run, draw
from support.servers import SMALL_MICRO_BATCHES, layout
from support.stand_in import needs_cuda_toolkit

REFUSED_IN_EVERY_FAMILY = (
    ({"is_causal": False}, "is_causal: false is not supported"),
    ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config is not supported"),
)


def plan(folder, *options):
    command = [
        BINARY,
        "plan",
        "-n",
        "2",
        "--model",
        folder,
        "--device",
        "cpu",
        "--host-memory",
        "16T",
        "--json",
        *options,
    ]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def write_index(folder, names):
    """Writes an index of a model's tensors, in which `plan` must find all that it needs."""
    weight_map = dict.fromkeys(names, "model-00001-of-00001.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def assert_plans(folder, cookbook_name=None):
    """Checks that `plan` accepts a model, and counts as many adapter parameters as the cookbook lists for it."""
    planned = plan(folder)
    assert planned.returncode == 0, planned.stderr
    counts = json.loads(planned.stdout)["replicas"][0]["lora_parameters_per_rank"]
    for part in counts if cookbook_name else []:
        switches = {f"train_{each}": each == part for each in counts}
        assert counts[part] == hyperparam_utils.get_lora_param_count(cookbook_name, 1, **switches), part


def assert_three_stages_match(private, folder, projections=None):
    """Compares three stages, which must be uneven, with transformers, and to the bit with a replica of one rank."""
    data = random_data(1, [1, 2, 33, 150]) + tree_of_turns()
    with private(*layout(3, 1), *SMALL_MICRO_BATCHES, model_folder=folder, ranks=4) as server:
        assert len({len(rank["layers"]) for rank in server.status()["ranks"][1:]}) > 1
        run, reference = pair(server, projections=projections)
        assert_matches(run, reference, data)
        assert_sampler_agrees_with_trainer(server)
        path, logprobs, samples = run.save()[0], run.forward(data), draw(run.sampler())
    with private(model_folder=folder, folder=server.state.parent, starter="alone") as server:
        run = Run.resume(server, path, optimizer=False)
        assert same_bits(run.forward(data), logprobs)
        assert draw(run.sampler()) == samples


@pytest.mark.filterwarnings("ignore::tinker.ExperimentalWarning")
class FamilyTests:
    """A subclass sets `config_class` and `settings`, and overrides the rest as it needs."""

    config_class = None
    settings = None  # of a small model with awkward sizes
    gain = 1.5  # the scale of its random matrices
    projections = staticmethod(qwen_projections)  # what an adapter has factors for, in their order

    # Other settings for the stand-in. Rounding to bf16 must not change a discrete choice, such as a token's experts.
    smooth_settings = None

    # Other settings with which the model makes three pipeline stages, of different numbers of layers.
    staged_settings = None

    # Pairs of a change to config.json and a part of the error that it must cause.
    refusals = ()

    def write(self, folder, dtype=torch.bfloat16, **changes):
        """Writes the model in the layout in which the family is published."""
        torch.manual_seed(0)
        random_model(self.config_class(**self.settings | changes), self.gain).to(dtype).save_pretrained(folder)
        write_tokenizer(folder)
        return folder

    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        return cls().write(tmp_path_factory.mktemp("model"))

    @pytest.mark.parametrize("size", [1, 2, 3])
    def test_training_matches_transformers(self, private, folder, size):
        """With two ranks, the budget cuts the datums and the tree into row chunks."""
        options = ("--ranks-per-replica", size, "--token-budget", 29 if size == 2 else 512)
        with private(*options, model_folder=folder, ranks=1 + size) as server:
            data = random_data(1, [1, 2, 33, 150]) + tree_of_turns()
            assert_matches(*pair(server, projections=self.projections), data)

    @pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.long), 3])
    def test_sampled_logprobs_equal_the_trainers_exactly(self, private, folder, size):
        with private("--ranks-per-replica", size, model_folder=folder, ranks=1 + size) as server:
            assert_sampler_agrees_with_trainer(server)

    @pytest.mark.long
    def test_three_uneven_stages_with_tied_embeddings_match_transformers(self, private, tmp_path):
        folder = self.write(tmp_path / "model", tie_word_embeddings=True, **self.staged_settings or {})
        assert_three_stages_match(private, folder, self.projections)

    def test_recomputed_layers_and_the_prefix_cache_change_no_bit(self, private, folder):
        prompt, parameters = (
            tinker.ModelInput.from_ints(random_tokens(0, 140)),
            tinker.SamplingParams(max_tokens=9, seed=1),
        )
        gradients = []
        for options in ((), ("--activation-memory", "1K", "--threads", 3)):
            with private(*options, "--token-budget", 250, model_folder=folder, starter="alone") as server:
                run = Run(server).train(1)
                run.backward(tree_of_turns())
                run.backward(random_data(2, [9, 30], prefix=random_tokens(2, 240)))  # in two row chunks
                gradients.append(run.take_gradient())
                sampler = run.sampler()
                first, second = (sampler.sample(prompt, 2, parameters).result() for _ in range(2))
                assert (first.prompt_cache_hit_tokens, second.prompt_cache_hit_tokens) == (0, 128)
                assert [each.logprobs for each in first.sequences] == [each.logprobs for each in second.sequences]
        assert same_bits(gradients[:1], gradients[1:])

    @pytest.mark.long
    def test_each_switch_trains_alone_and_beside_the_others(self, private, folder):
        loras = [
            {"rank": rank} | {f"train_{each}": each == part for each in ("attn", "mlp", "unembed")}
            for part, rank in (("attn", 3), ("mlp", 17), ("unembed", 5))
        ]
        data, prompt = random_data(1, [2, 33]), tinker.ModelInput.from_ints(random_tokens(0, 30))
        parameters = tinker.SamplingParams(max_tokens=40, seed=1, stop=[])
        with private("--ranks-per-replica", 2, model_folder=folder, ranks=3) as server:
            pairs = [pair(server, projections=self.projections, **lora) for lora in loras]
            runs, alone = [run for run, _ in pairs], []
            for run, reference in pairs:
                assert_matches(run, reference, data)
                run.backward(data)
                alone.append(run.take_gradient())
            for future in [run.client.forward_backward(data, "cross_entropy") for run in runs]:
                future.result()
            assert same_bits([run.take_gradient() for run in runs], alone)
            futures = [sampler.sample(prompt, 1, parameters) for sampler in [run.sampler() for run in runs]]
            for run, future in zip(runs, futures, strict=True):
                (drawn,) = future.result().sequences
                (scored,) = run.forward([sequence_datum(prompt.to_ints() + drawn.tokens)])
                assert same_bits([scored[-40:]], [drawn.logprobs])

    def test_the_cookbook_merges_an_export(self, private, tmp_path):
        base = self.write(tmp_path / "base", torch.float32, tie_word_embeddings=False)
        with private(model_folder=base, starter="alone") as server:
            assert_merges_and_uploads(server, tmp_path)

    @needs_cuda_toolkit
    @pytest.mark.parametrize(
        "size", [pytest.param(1, marks=pytest.mark.long), 2, pytest.param(3, marks=pytest.mark.long)]
    )
    def test_the_stand_in_matches_transformers_and_samples_as_it_trains(self, on_stand_in, tmp_path, size):
        """The first two datums are within the budget, and the other two are a tree in two row chunks."""
        folder = self.write(tmp_path / "model", **self.smooth_settings or {})
        with on_stand_in(
            "--ranks-per-replica", size, "--token-budget", 40, model_folder=folder, ranks=1 + size
        ) as server:
            run = Run(server).train(100)
            data = random_data(1, [1, 35]) + random_data(2, [2, 9], prefix=random_tokens(0, 33))
            assert_matches_pytorch_within_rounding(run, data, self.projections)
            sample_and_score(run)

    def test_what_is_not_built_is_refused_by_name(self, folder, tmp_path):
        assert self.refusals
        config = json.loads((folder / "config.json").read_text())
        changed = shutil.copytree(folder, tmp_path / "model")
        for change, message in (*self.refusals, *REFUSED_IN_EVERY_FAMILY):
            (changed / "config.json").write_text(json.dumps(config | change))
            refused = plan(changed)
            assert refused.returncode != 0, change
            assert message in refused.stderr
