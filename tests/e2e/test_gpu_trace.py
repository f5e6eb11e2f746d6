"""The kernels, transfers and bytes of real models, which scripts/gpu-trace counts exactly."""

import json
import os
import subprocess

import pytest

from lib.mpi import LOCAL_MPI
from lib.server import BINARY
from support.stand_in import ROOT, needs_cuda_toolkit

pytestmark = needs_cuda_toolkit

COUNTS = ROOT / "tests/cuda/trace/counts.json"
GB = 10**9


def gpu_trace(*words):
    return subprocess.run([ROOT / "scripts/gpu-trace", *words], capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def traces():
    result = gpu_trace("--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_every_workload_fits_in_78_gib(traces):
    sequences = {"train-8b": 8, "decode-8b-1": 1, "decode-8b-256": 256, "train-30b": 8, "train-9b-32k": 1}
    sequences |= {"train-oss-20b": 1, "train-oss-120b": 1, "train-235b-32k": 1, "train-397b-32k": 2, "train-k2-32k": 2}
    sequences |= {"train-8b-rl": 8, "decode-8b-256-rl": 256, "decode-8b-chat": 256}
    assert {name: trace["sequences"] for name, trace in traces.items()} == sequences
    assert all(trace["peak_memory"] <= 78 << 30 for trace in traces.values())


@pytest.mark.parametrize(
    ("workload", "model", "length", "gpus", "stages"),
    [
        ("train-8b", "Qwen3-8B", 2048, 1, 1),
        ("train-30b", "Qwen3-30B-A3B", 2048, 1, 1),
        ("train-9b-32k", "Qwen3.5-9B", 32768, 1, 1),
        ("train-oss-120b", "gpt-oss-120b", 16384, 1, 1),
        ("train-235b-32k", "Qwen3-235B-A22B", 32768, 8, 1),
        ("train-397b-32k", "Qwen3.5-397B-A17B", 32768, 16, 2),
        ("train-k2-32k", "Kimi-K2.6", 32768, 16, 2),
    ],
)
def test_plan_agrees_with_the_least_that_a_worker_trains_in(traces, workload, model, length, gpus, stages):
    """The plan may only be higher: it has an allowance for CUDA, and each part at its size in the worst stage."""
    options = ["--gpu-memory", "80G", "--sequence-length", str(length), "--ranks-per-replica", str(gpus), "--json"]
    command = [BINARY, "plan", "--model", COUNTS.parent / "models" / model, "--text-only", *options]
    [planned], trace = json.loads(subprocess.check_output(command))["memory"], traces[workload]
    assert (trace.get("ranks", 1), trace.get("stages", 1), planned["pipeline_stages"]) == (gpus, stages, stages)
    assert trace["least_memory"] < trace["peak_memory"] <= planned["available"]
    assert trace["least_memory"] <= planned["needed"] <= 1.1 * trace["least_memory"]


def test_only_the_largest_adapter_is_offloaded(traces):
    """gpt-oss-120b has 41 million parameters for each unit of LoRA rank, each with a weight and two moments in fp32."""
    offloaded = {name: trace["offloaded"] for name, trace in traces.items() if "offloaded" in trace}
    assert offloaded == {"train-oss-120b": pytest.approx(41e6 * 32 * 12, rel=0.01)}


@pytest.mark.parametrize(
    ("workload", "most"),
    [
        ("train-8b", {"kernels": 7000, "uploads": 100, "bytes": 1000 * GB}),
        ("decode-8b-1", {"launches": 1, "uploads": 1, "waits": 1, "bytes": 16.5 * GB}),
        ("decode-8b-chat", {"launches": 1, "uploads": 1, "waits": 1}),
        ("train-30b", {"kernels": 15000, "bytes": 2200 * GB}),
    ],
)
def test_a_workload_meets_its_targets(traces, workload, most):
    assert {key: traces[workload][key] for key in most if traces[workload][key] > most[key]} == {}


def test_a_full_step_of_decoding_moves_little_more_than_the_weights_and_the_kv_cache(traces):
    """Qwen3-8B has 8.19 billion parameters, of which the embedding is not read."""
    trace = traces["decode-8b-256"]
    weights, kv = 2 * (8.19e9 - 151936 * 4096), 256 * 1024 * 36 * 2 * 8 * 128 * 2
    assert trace["weights_and_kv"] == pytest.approx(weights + kv, rel=1e-3)
    assert trace["weights_and_kv"] <= trace["bytes"] <= 1.1 * trace["weights_and_kv"]


@pytest.mark.parametrize("workload", ["train-8b", "decode-8b-256"])
def test_stable_reinforce_and_dimuon_add_under_a_tenth_to_the_bytes(traces, workload):
    assert traces[f"{workload}-rl"]["bytes"] < 1.1 * traces[workload]["bytes"]


def test_penalties_cost_one_copy_of_the_logits(traces):
    logits = 256 * 151936 * 4
    added = {key: traces["decode-8b-chat"][key] - traces["decode-8b-256"][key] for key in ("bytes", "peak_memory")}
    assert added == {"bytes": 2 * logits, "peak_memory": pytest.approx(logits, rel=0.05)}


def test_the_counts_are_those_on_record(traces):
    advice = f"if the change is meant: scripts/gpu-trace --json >{COUNTS.relative_to(ROOT)}"
    assert traces == json.loads(COUNTS.read_text()), advice


def test_the_kernels_of_a_named_workload_add_up_to_its_totals(traces):
    report = json.loads(gpu_trace("--json", "--kernels", "decode-8b-1").stdout)
    kernels = report["decode-8b-1"].pop("by_kernel").values()
    assert report == {"decode-8b-1": traces["decode-8b-1"]}
    assert sum(each["count"] for each in kernels) == traces["decode-8b-1"]["kernels"]
    assert sum(each["bytes"] for each in kernels) == traces["decode-8b-1"]["bytes"]


def test_the_table_has_the_same_counts(traces):
    heading, row = (line.split() for line in gpu_trace("train-8b").stdout.splitlines())
    assert row[:5] == ["train-8b", *(str(traces["train-8b"][key]) for key in heading[1:5])]


def test_an_unknown_workload_is_refused():
    result = gpu_trace("train-1t")
    assert result.returncode == 2
    assert "train-1t is neither an option nor a workload" in result.stderr


def test_a_model_that_does_not_fit_fails_with_the_servers_message(traces, tmp_path):
    config = json.loads((COUNTS.parent / "models/Qwen3-8B/config.json").read_text())
    (tmp_path / "Qwen3-8B").mkdir()
    (tmp_path / "Qwen3-8B/config.json").write_text(json.dumps(config | {"num_hidden_layers": 360}))
    command = [ROOT / "build/release/gpu-trace", tmp_path, "train-8b"]
    result = subprocess.run(command, env=os.environ | LOCAL_MPI, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "train-8b: the model does not fit" in result.stderr
