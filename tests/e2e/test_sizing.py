"""What tinkerd plan says about GPUs without having any, and that docs/sizing.md says the same.

tests/e2e/test_gpu_trace.py compares the figures with a worker's."""

import json
import re
import subprocess

import pytest

from lib.server import BINARY
from lib.topology import write_topology
from support.servers import assert_refuses
from support.stand_in import ROOT

MODELS = ROOT / "tests/cuda/trace/models"
MANUAL = (ROOT / "docs/sizing.md").read_text()
GIB = 2**30


def plan(model, *options):
    command = [BINARY, "plan", *(["--model", model] if model else []), *map(str, options)]
    return subprocess.run(command, cwd=MODELS, capture_output=True, text=True, timeout=60, check=False)


def report(model, *options, status=0):
    result = plan(model, *options, "--json")
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


def memory(model, *options, status=0):
    return report(model, *options, status=status)["memory"][0]


def changed(tmp_path, model, **settings):
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((MODELS / model / "config.json").read_text()) | settings)
    )
    return tmp_path


def test_the_parts_are_what_the_models_shape_gives():
    """Qwen3-8B has 8.19 billion parameters, and 36 layers with 8 key heads of 128."""
    planned = report("Qwen3-8B", "--gpu-memory", "80G", "--lora-rank", 64, "--sequence-length", 32768)
    [worker], token = planned["memory"], 36 * 2 * 8 * 128 * 2
    parts, parameters = worker["parts"], 64 * sum(planned["replicas"][0]["lora_parameters_per_rank"].values())
    assert parts["weights"] == pytest.approx(2 * 8.19e9, rel=1e-3)
    assert [parts["run"], worker["sampler"]] == pytest.approx([18 * parameters, 6 * parameters], rel=1e-3)
    assert worker["host"] == {"offloaded": 0, "snapshot": pytest.approx(12 * parameters, rel=1e-3)}
    assert 32768 * token <= parts["keys_and_values"] <= 1.1 * 32768 * token
    assert sum(parts.values()) == worker["needed"] == planned["ranks"][1]["memory"]
    assert worker["needed"] + worker["sampler"] + worker["kv_cache"] == worker["available"] == 78 * GIB
    assert worker["kv_cache_tokens"] == pytest.approx(worker["kv_cache"] / token, abs=1)
    assert planned["warnings"] == []


def test_a_longer_datum_adds_only_saved_inputs_and_keys_and_values():
    short, long = (
        memory("Qwen3.5-4B", "--gpu-memory", "141G", "--sequence-length", length)["parts"] for length in (16384, 163840)
    )
    assert [long[part] / short[part] for part in ("saved_inputs", "keys_and_values")] == pytest.approx(
        [10, 10], rel=0.2
    )
    assert long["workspace"] == pytest.approx(short["workspace"], rel=0.05)


@pytest.mark.parametrize(("model", "gpus"), [("Llama-3.3-70B", 8), ("Kimi-K2.6", 8), ("Qwen3-235B-A22B", 4)])
def test_the_smallest_layout_fits_and_no_smaller_one_does(model, gpus):
    options = ["--gpu-memory", "80G", "--gpus-per-host", gpus]
    chosen = report(model, *options)
    smallest = chosen["memory"][0]["smallest_layout"]
    size, stages = smallest["ranks_per_replica"], smallest["pipeline_stages"]
    assert smallest.items() <= chosen["memory"][0].items()
    assert len({(rank["host"], rank["stage"]) for rank in chosen["ranks"][1:]}) == stages == -(-size // gpus)
    assert memory(model, *options, "-n", 1 + size, "--ranks-per-replica", size)["pipeline_stages"] == stages
    for fewer in range(1, size):
        if fewer % -(-fewer // gpus) == 0:
            result = plan(model, *options, "--ranks-per-replica", fewer, "--pipeline-stages", -(-fewer // gpus))
            assert (result.returncode, "it does not fit" in result.stdout) == (2, True)
            assert f"is --ranks-per-replica {size} --pipeline-stages {stages}" in result.stderr


def test_the_smallest_layout_has_more_stages_than_hosts_if_that_saves_gpus():
    """NCCL's buffers grow with the size of a stage."""
    options = ["--gpu-memory", "16G"]
    assert memory("Qwen3-32B", *options)["smallest_layout"] == {"ranks_per_replica": 8, "pipeline_stages": 2}
    assert not memory("Qwen3-32B", *options, "--ranks-per-replica", 8, status=2)["fits"]


def test_stages_that_are_given_are_never_changed():
    assert memory("Kimi-K2.6", "--gpu-memory", "80G", "--pipeline-stages", 1, status=2)["pipeline_stages"] == 1


def test_the_search_copes_with_tens_of_thousands_of_row_chunks():
    worker = memory("Qwen3-235B-A22B", "--gpu-memory", "2G", "--token-budget", 1, "--sequence-length", 40960, status=2)
    assert worker["smallest_layout"] is None
    assert worker["parts"]["keys_and_values"] == pytest.approx(40960 * 94 * 2 * 4 * 128 * 2, rel=0.05)


def test_like_the_workers_it_takes_fewer_stages_if_only_those_fit():
    """Stages of one GPU cannot divide the saved inputs or the workspace."""
    options = ["--gpus-per-host", 1, "--ranks-per-replica", 2, "--sequence-length", 32768, "--gpu-memory"]
    roomy = memory("Qwen3-32B", *options, "141G")
    tight = report("Qwen3-32B", *options, roomy["needed"])
    assert (roomy["pipeline_stages"], tight["memory"][0]["pipeline_stages"]) == (2, 1)
    assert "ranks on different hosts split the same layers" in tight["warnings"][0]


def test_replicas_get_the_hosts_that_they_need():
    ranks = report("Llama-3.3-70B", "--gpu-memory", "80G", "-n", 19, "--ranks-per-replica", 6)["ranks"][1:]
    assert sorted({(rank["host"], rank["replica"]) for rank in ranks}) == [("host1", 0), ("host2", 1), ("host3", 2)]


def test_a_topology_says_how_many_gpus_a_host_has(tmp_path):
    planned = report("Qwen3-235B-A22B", "--topology", write_topology(tmp_path / "host.xml", gpus=2))
    assert planned["memory"][0]["smallest_layout"] == {"ranks_per_replica": 8, "pipeline_stages": 2}
    assert len({(rank["host"], *rank["gpus"]) for rank in planned["ranks"][1:]}) == 8


@pytest.mark.parametrize("how", ["topology", "device", "bundle"])
def test_a_plan_for_gpus_of_unknown_size_assumes_one_and_refuses_only_what_fits_none(tmp_path, how):
    (tmp_path / "bundle.json").write_text(json.dumps({"groups": [{"bundle": {"gpu": 1}}]}))
    topology = ["--topology", write_topology(tmp_path / "host.xml", memory=2048 * GIB)]
    options = {"topology": topology, "device": ["--device", "cuda"]}.get(
        how, [*topology, "--config", tmp_path / "bundle.json"]
    )
    refused = plan("Qwen3-235B-A22B", "-n", 2, *options)
    assert (refused.returncode, "assumed without --gpu-memory" in refused.stderr) == (2, True)
    assert "assumes GPUs of 80G" in report("Qwen3-8B", "-n", 2, *options)["warnings"][-1]
    for_larger_gpus = report("Qwen3-235B-A22B", "-n", 5, "--ranks-per-replica", 4, *options)
    assert not for_larger_gpus["memory"][0]["fits"]
    assert "does not fit on a GPU of the size that is assumed" in for_larger_gpus["warnings"][-2]


def test_each_group_is_planned_on_its_own_device_and_share_of_a_gpu(tmp_path):
    groups = [
        {"name": "half", "model": "Qwen3-8B", "bundle": {"gpu": 0.5}},
        {"name": "large", "model": "Llama-3.3-70B"},
        {"name": "slow", "model": "Qwen3.5-4B", "device": "cpu"},
    ]
    (tmp_path / "groups.json").write_text(json.dumps({"groups": groups}))
    half, large, slow = report(None, "--config", tmp_path / "groups.json", "--gpu-memory", "80G")["memory"]
    assert (half["available"], large["available"], slow["device"]) == (39 * GIB, 78 * GIB, "cpu")
    assert (half["ranks_per_replica"], slow["ranks_per_replica"]) == (1, 1) != (large["ranks_per_replica"], 1)


def test_an_offloaded_run_is_held_against_the_hosts_memory():
    planned = report("gpt-oss-120b", "--gpu-memory", "80G", "--host-memory", "16G")
    assert planned["memory"][0]["host"]["offloaded"] == pytest.approx(41e6 * 32 * (12 + 4), rel=0.01)
    assert re.search(r"needs 3\d\.\d GiB of host memory for a run, and has 16.0 GiB", planned["warnings"][0])


def test_a_model_that_fits_nowhere_says_so():
    assert memory("Kimi-K2.6", "--gpu-memory", "2G", status=2)["smallest_layout"] is None


@pytest.mark.parametrize("spelling", ["80G", "80GB", "80GiB", "80 gb", "81920M", "81920MiB"])
def test_a_gpus_size_is_in_powers_of_1024_however_it_is_spelled(spelling):
    assert memory("Qwen3-8B", "--gpu-memory", spelling)["available"] == 78 * GIB


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--gpu-memory", "80"], "--gpu-memory is 80 B: .* such as 80G"),
        (["--gpu-memory", "-80G"], "--gpu-memory -80G: it must be a size"),
        (["--gpu-memory", "H100"], "--gpu-memory H100: it must be a size"),
        (["--lora-rank", 0], "--lora-rank 0: .* from 1 to 1024"),
        (["--sequence-length", "32k"], "--sequence-length 32k: it must be a whole number"),
        (["--sequence-length", 40961], "--sequence-length is 40961, but the model's context has 40960"),
        (["--gpus-per-host", 65], "--gpus-per-host 65: .* from 1 to 64"),
        (["--device", "cpu"], "--gpu-memory is given, but --device"),
        (["--hosts", "a:10"], "not every worker .* with 8 on each host"),
        (["--ranks-per-replica", 37, "--pipeline-stages", 37], "--pipeline-stages is 37, .* 36 is the most"),
        (["--ranks-per-replica", 33, "--pipeline-stages", 1], "stages of 33 ranks, .* 32 is the most"),
    ],
)
def test_a_bad_value_is_refused_by_name(options, message):
    room = ["--gpus-per-host", 64] if "--pipeline-stages" in options else []
    result = plan("Qwen3-8B", "--gpu-memory", "80G", *room, *options)
    assert (result.returncode, result.stdout) == (2, "")
    assert re.search(message, result.stderr)


def test_gpu_memory_needs_a_model():
    assert "--gpu-memory needs a --model" in plan(None, "-n", 2, "--gpu-memory", "80G").stderr


def test_heads_that_a_gpu_cannot_compute_are_refused_before_the_weights_are_looked_for(private, tmp_path):
    folder = changed(tmp_path, "Qwen3-8B", head_dim=512)
    assert "head_dim may be 256 at most" in plan(folder, "--gpu-memory", "80G").stderr
    assert plan(folder, "-n", 2, "--device", "cpu", "--host-memory", "1T").returncode == 0
    assert_refuses(private("--device", "cuda", model_folder=folder, starter="alone"), "head_dim may be 256 at most")


def test_the_server_checks_the_lora_rank_and_length_that_plan_does(private):
    options = ["--device", "cpu", "--host-memory", "24G", "--lora-rank", 128, "--sequence-length", 32768]
    assert plan("Qwen3-8B", "-n", 1, *options[:4]).returncode == 0
    needed = re.search("would need about .* GiB,", plan("Qwen3-8B", "-n", 1, *options).stderr)[0]
    assert_refuses(private(*options, model_folder=MODELS / "Qwen3-8B", starter="alone"), needed)


def test_the_manual_shows_what_plan_prints():
    command, shown = re.search(r"```sh\ntinkerd plan --model (.*?)\n```\n\n```\n(.*?)```", MANUAL, re.DOTALL).groups()
    name, *options = command.split()
    owner, model = name.split("/")
    printed = f"{owner}/{plan(model, *options).stdout}"
    assert shown == printed, f"docs/sizing.md should show:\n{printed}"


def test_the_manuals_table_has_the_smallest_layouts():
    def cell(model, size, length):
        worker = memory(model, "--gpu-memory", size, "--sequence-length", length)
        stages = f" in {worker['pipeline_stages']} stages" if worker["pipeline_stages"] > 1 else ""
        return f"{worker['ranks_per_replica']}{stages}{' *' if worker['host']['offloaded'] else ''}"

    rows = re.findall(r"^(\| ([^ |]+) \| (?:bf16|FP8|MXFP4|INT4) \|).*$", MANUAL, re.MULTILINE)
    assert {model for _, model in rows} == {folder.name for folder in MODELS.iterdir()}
    table = "".join(
        f"{start} {' | '.join(cell(model, size, length) for size in ('80G', '141G') for length in (8192, 32768))} |\n"
        for start, model in rows
    )
    assert table in MANUAL, f"docs/sizing.md should have:\n{table}"
