"""Placement and the configuration file, through tinkerd plan and a running job."""

import json
import os
import re
import shutil
import subprocess

import pytest
import yaml

from lib.server import BINARY
from lib.topology import write_topology
from support.network import require_root
from support.runs import Run
from support.servers import assert_refuses

CLEAN = """\
token_budget: 256
groups:
  - name: big
    ranks_per_replica: 4
    replicas: {min: 1, max: 2}
    idle_timeout: 10m
    strategy: strict_pack
    bundle: {cpu: 4, gpu: 1, memory: 64GiB, resources: {h100: 1}}
hosts:
  node[01-02]: {resources: {h100: 4}}
"""


@pytest.fixture
def plan(tmp_path):
    """Two sockets of 16 cores with two threads each, and four GPUs on each socket, unless `machine` says otherwise."""

    def run(*options, config=None, **machine):
        command = [BINARY, "plan", "--topology", write_topology(tmp_path / "host.xml", **machine), *map(str, options)]
        if config is not None:
            content = config if isinstance(config, str | bytes) else json.dumps(config)
            (tmp_path / "tinkerd.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
            command += ["--config", tmp_path / "tinkerd.yaml"]
        result = subprocess.run([*command, "--json"], capture_output=True, text=True, timeout=60, check=False)
        assert result.returncode in (0, 2), result.stderr
        return json.loads(result.stdout)["ranks"] if result.returncode == 0 else result.stderr

    return run


def one_group(size=1, strategy="pack", **bundle):
    return {"groups": [{"ranks_per_replica": size, "strategy": strategy, "bundle": bundle}]}


def by_replica(ranks, key):
    replicas = {}
    for rank in ranks[1:]:
        replicas.setdefault(rank["replica"], []).append(key(rank))
    return list(replicas.values())


def test_workers_get_a_gpu_and_the_cores_beside_it_and_the_head_reserves_nothing(plan):
    head, *workers = plan("-n", 9)
    assert (head["role"], head["replica"], head["gpus"], len(head["cpus"])) == ("head", None, [], 64)
    assert sorted(cpu for worker in workers for cpu in worker["cpus"]) == list(range(64))
    assert len({worker["gpus"][0] for worker in workers}) == 8
    for worker in workers:
        assert worker["threads"] == 4
        assert {cpu % 32 // 16 for cpu in worker["cpus"]} == {int(worker["gpus"][0][:4])} == set(worker["numa_nodes"])


def test_a_replica_stays_on_one_switch_and_one_socket(plan):
    pairs = by_replica(plan("-n", 7, config=one_group(2, cpu=2, gpu=1)), lambda rank: rank["gpus"][0][:6])
    assert all(left == right for left, right in pairs)
    triples = by_replica(plan("-n", 7, config=one_group(3, cpu=5)), lambda rank: tuple(rank["numa_nodes"]))
    assert [set(triple) for triple in triples] == [{(0,)}, {(1,)}]


def test_whole_cores_go_before_their_siblings(plan):
    roomy, tight = (plan("-n", ranks, config=one_group(cpu=8), gpus=0)[1:] for ranks in (5, 9))
    assert [len({cpu % 32 for cpu in worker["cpus"]}) for worker in roomy] == [8] * 4
    assert [(len({cpu % 32 for cpu in worker["cpus"]}), worker["threads"]) for worker in tight] == [(4, 8)] * 8


def test_parts_of_a_gpu_are_packed_together(plan):
    assert len({rank["gpus"][0] for rank in plan("-n", 9, config=one_group(gpu=0.25))[1:]}) == 2


@pytest.mark.parametrize(
    ("strategy", "hosts"),
    [("pack", [1, 1, 1]), ("strict_pack", [1, 1, 1]), ("spread", [2, 2, 2]), ("strict_spread", [2, 2, 2])],
)
def test_strategies_decide_the_hosts_of_a_replica(plan, strategy, hosts):
    ranks = plan("--hosts", "cpu:1,n[1-3]:2", config=one_group(2, strategy, cpu=1))
    assert ranks[0]["host"] == "cpu"
    assert [len(set(names)) for names in by_replica(ranks, lambda rank: rank["host"])] == hosts


def stage_hosts(ranks):
    """Returns, for each replica, the hosts of each of its stages."""
    stages = {}
    for rank in sorted(ranks[1:], key=lambda rank: (rank["replica"], rank["stage"], rank["host"])):
        stages.setdefault(rank["replica"], {}).setdefault(rank["stage"], []).append(rank["host"])
    return sorted(" ".join(map("".join, replica.values())) for replica in stages.values())


@pytest.mark.parametrize(
    ("hosts", "size", "strategy", "stages", "expected"),
    [
        ("a:4,b:4", 4, "pack", None, ["aaaa", "bbbb"]),
        ("a:4,b:4", 8, "pack", None, ["aaaa bbbb"]),
        ("a:4,b:2", 6, "pack", None, ["aa aa bb"]),
        ("a:4,b:2,c:2", 4, "pack", None, ["aa aa", "bb cc"]),
        ("a:4,b:4", 4, "spread", None, ["aa bb", "aa bb"]),
        ("a:1,b:1,c:1", 3, "strict_spread", None, ["a b c"]),
        ("a:2,b:2", 4, "pack", 1, ["aabb"]),
        ("a:4", 4, "strict_pack", 2, ["aa aa"]),
        ("a:3,b:2,c:3", 8, "pack", 4, ["aa bb cc ac"]),
        ("a:6,b:6,c:6,d:6", 8, "pack", 2, ["aaaa bbbb", "aabb ccdd", "cccc dddd"]),
        ("a:2,b:2,c:2,d:2", 4, "spread", 2, ["aa bb", "cc dd"]),
        ("a:1,b:1,c:1,d:1", 4, "strict_spread", 2, ["ab cd"]),
    ],
)
def test_each_stage_stays_on_one_host_if_it_can(plan, hosts, size, strategy, stages, expected):
    group = {"ranks_per_replica": size, "strategy": strategy} | ({"pipeline_stages": stages} if stages else {})
    assert stage_hosts(plan("--hosts", f"head:1,{hosts}", config={"groups": [group]})) == expected


@pytest.mark.parametrize(
    ("size", "layers"), [(3, [[0], [1], [2]]), (4, [[0, 1], [0, 1], [2], [2]]), (5, [[0, 1, 2]] * 5)]
)
def test_by_default_a_model_gets_no_more_stages_than_it_allows(plan, model, size, layers):
    options = ("--ranks-per-replica", size, "--strategy", "strict_spread", "--model", model())
    assert [rank["layers"] for rank in plan("--hosts", f"head:1,n[1-{size}]:1", *options)[1:]] == layers


def test_by_default_a_model_gets_fewer_stages_if_only_those_fit(plan, model, tmp_path):
    """With two stages, each holds the whole of a tied embedding."""
    config = json.loads((model() / "config.json").read_text()) | {"vocab_size": 300_000}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = ("--hosts", "a:2,b:1", "--ranks-per-replica", 2, "--model", tmp_path, "--device", "cpu")
    one, two = (max(rank["memory"] for rank in plan(*options, "--pipeline-stages", count)[1:]) for count in (1, 2))
    assert stage_hosts(plan(*options, "--host-memory", two)) == ["a b"]
    assert stage_hosts(plan(*options, "--host-memory", (one + two) // 2)) == ["ab"]
    assert "does not fit" in plan(*options, "--host-memory", (one + two) // 2, "--pipeline-stages", 2)


def test_stages_that_do_not_divide_a_replica_are_refused(plan):
    message = "--pipeline-stages is 3, which does not divide --ranks-per-replica (4)"
    assert message in plan("-n", 5, "--ranks-per-replica", 4, "--pipeline-stages", 3)
    groups = [{"name": "ours", "ranks_per_replica": 4}]
    assert f"tinkerd.yaml: group ours: {message}" in plan("-n", 5, config={"pipeline_stages": 3, "groups": groups})


def test_a_group_that_needs_a_resource_gets_the_hosts_that_have_it(plan):
    groups = [{"name": "any", "replicas": 2}, {"name": "picky", "replicas": 2, "bundle": {"resources": {"fpga": 0.5}}}]
    ranks = plan("--hosts", "a:3,b:2", config={"groups": groups, "hosts": {"a": {"resources": {"fpga": 1}}}})
    assert [(rank["host"], rank["group"]) for rank in ranks[1:]] == [("a", "picky")] * 2 + [("b", "any")] * 2


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (one_group(gpu=9), r"replica 0 of group default does not fit: it asks for 1 x \(gpu 9.*host has gpu 8"),
        (one_group(memory="200G"), r"replica 2 .*memory 200 GiB.*host has memory 512 GiB.*left: memory 112 GiB"),
        (one_group(2, "strict_spread", cpu=1), "strict_spread"),
        (one_group(resources={"tpu": 1}), "tpu 1.*host has tpu 0"),
    ],
)
def test_what_cannot_fit_is_refused_with_what_was_asked_and_what_is_there(plan, config, message):
    assert re.search(message, plan("-n", 5, config=config))


def test_with_a_model_it_shows_each_ranks_memory_from_the_config_alone(plan, model, tmp_path):
    (tmp_path / "config.json").write_bytes((model("wide") / "config.json").read_bytes())
    whole, half = (
        plan("-n", 3, "--model", tmp_path, "--ranks-per-replica", size, gpus=0)[1]["memory"] for size in (1, 2)
    )
    logits = 50e6  # bytes of one tile of logits, which every rank needs
    assert 40e6 < half - logits < whole - logits < 200e6
    table = subprocess.check_output([BINARY, "plan", "-n", "2", "--model", tmp_path], text=True).splitlines()
    assert table[0].split() == ["rank", "role", "host", "replica", "cpus", "numa_nodes", "memory"]


def test_a_model_for_gpus_need_not_fit_in_the_hosts_memory(model):
    command = [BINARY, "plan", "-n", "2", "--model", model("wide"), "--host-memory", "10M", "--device"]
    assert "does not fit" in subprocess.run([*command, "cpu"], capture_output=True, text=True, check=False).stderr
    assert "worker" in subprocess.check_output([*command, "cuda"], text=True)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        "---\n# ours\n" + CLEAN.rstrip(),
        json.dumps(yaml.safe_load(CLEAN), indent="\t"),
        "\ufeff" + json.dumps(yaml.safe_load(CLEAN), indent=2).replace("\n", "\r\n"),
        CLEAN.replace("64GiB", "64G").replace("ranks_per_replica", "ranks-per-replica"),
        CLEAN.replace("{h100: 4}", """'{"h100": 4}'"""),
        CLEAN.replace("{h100: 4}", r"""'"{\"h100\": 4}"'"""),
        CLEAN.replace("{h100: 4}", """'"{"h100": 4}"'"""),
    ],
    ids=["CRLF", "BOM", "UTF-16", "marker", "JSON", "Windows JSON", "spellings", "Ray", "KubeRay", "unescaped"],
)
def test_a_file_as_people_save_it_gives_the_same_plan(plan, saved):
    expected = plan(config=CLEAN)
    assert [rank["host"] for rank in expected] == ["node01"] * 5 + ["node02"] * 4
    assert plan(config=saved) == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("token_budget", "token_buget", "1: token_buget is not a key here; the nearest is token_budget"),
        ("idle_timeout", "idleTimeout", "6: groups: idleTimeout is not a key here; the nearest is idle_timeout"),
        ("idle_timeout", "adapter_memory", "6: groups: adapter_memory: .* move it to the top level"),
        ("memory:", "memmory:", "8: groups: bundle: memmory .* the nearest is memory"),
        ("10m", "soon", "6: groups: idle_timeout: it must be a time"),
        ("strict_pack", "tight", "7: groups: strategy: it must be pack, spread"),
        ("min: 1", "min: 3", "5: groups: replicas: min is above max"),
        ("cpu: 4", "cpu: -4", "8: .*cpu: it must be 0, or a number"),
        ("{h100: 1}", "{GPU: 1}", '8: .*GPU is not a custom resource: give it as the key "gpu"'),
        ("{h100: 4}", """'{"Memory": 4}'""", '10: .*Memory is not a custom resource: give it as the key "memory"'),
        ("node[01-02]", "node[02-01]", "10: hosts: .*a list of hosts"),
        ("    strategy", "    name: twice\n    strategy", "7: groups: name is given twice"),
        ("    strategy", "\tstrategy", "[67]: this is not YAML"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(plan, old, new, message):
    assert re.search(f"tinkerd.yaml:{message}", plan(config=CLEAN.replace(old, new)))


def test_what_is_missing_is_named_with_the_ways_to_give_it(plan, tmp_path):
    assert re.search("-n is missing.*`replicas` for every group", plan(config={"groups": [{"name": "ours"}]}))
    served = subprocess.run(
        [BINARY, "launch", "--config", "tinkerd.yaml"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )
    assert (served.returncode, "tinkerd.yaml: group ours has no model" in served.stderr) == (2, True)


def test_the_command_line_overrules_the_file(plan):
    assert plan("-n", 2, "--threads", 3, config={"threads": 7})[1]["threads"] == 3
    assert plan(config={"threads": 7, "n": 2})[1]["threads"] == 7


def test_a_job_whose_workers_take_every_core_fits_and_is_bound_as_planned(private, tmp_path):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    config = tmp_path / "tinkerd.json"
    config.write_text(json.dumps(one_group(cpu=1)))
    how = {"prefix": ["taskset", "-c", ",".join(map(str, cpus))]}
    with private("--config", config, ranks=1 + len(cpus), **how) as server:
        Run(server).train(1)
        processes, status = server.rank_processes(), server.status()
        assert [rank["pid"] for rank in status["ranks"]] == [processes[rank].pid for rank in sorted(processes)]
        assert [rank["cpus"] for rank in status["ranks"]] == [cpus, *([cpu] for cpu in cpus)]
        assert [processes[rank].cpu_affinity() for rank in range(1, len(processes))] == [[cpu] for cpu in cpus]
        assert status["replicas"][0].items() >= {"index": 0, "group": "default", "state": "active"}.items()
    assert_refuses(private("--config", config, ranks=2 + len(cpus), **how), "does not fit.*cpu 1")


def test_a_binding_that_was_asked_for_is_kept_and_the_report_says_how_to_lift_it(private):
    with private(ranks=1, mpirun_arguments=["--bind-to", "hwthread"]) as server:
        assert len(server.status()["ranks"][0]["cpus"]) == 1
        assert "give it --bind-to none" in server.log() or os.cpu_count() == 1


@pytest.mark.parametrize(
    ("visible", "expected"),
    [("0,1,2,3", None), ("$((3 - OMPI_COMM_WORLD_RANK))", ["0001:03", "0000:04", "0000:03"])],
    ids=["each sees all", "each sees one"],
)
def test_every_worker_gets_its_own_gpu(private, tmp_path, visible, expected):
    topology = write_topology(tmp_path / "host.xml", cores=1, threads=1, gpus=2)
    variables = f"HWLOC_COMPONENTS=xml HWLOC_XMLFILE={topology} CUDA_VISIBLE_DEVICES={visible}"
    wrapper = ["sh", "-c", f'{variables} exec "$@"', "sh"]
    without_module = shutil.copy(BINARY, tmp_path)  # the CUDA module would refuse these fake GPUs
    with private("--host-memory", "1G", ranks=4, mpirun_arguments=wrapper, binary=without_module) as server:
        assert "warning: the workers' GPUs stay idle, because this tinkerd was built without CUDA" in server.log()
        gpus = [rank["gpus"][0][:7] for rank in server.status()["ranks"][1:]]
    assert len(set(gpus)) == 3
    assert expected in (None, gpus)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, ["0000:04", "0001:03"]), ("GPU-b", ["0001:03"]), ("0", ["0000:04"]), ("1", ["0001:03"])],
    ids=["by the driver", "by UUID", "by number", "by a later number"],
)
def test_a_container_gets_only_the_gpus_that_it_was_given(tmp_path, visible, expected):
    require_root()
    for address, uuid in (("0000:04:00.0", "GPU-a"), ("0001:03:00.0", "GPU-b")):
        (tmp_path / "driver/nvidia/gpus" / address).mkdir(parents=True)
        (tmp_path / "driver/nvidia/gpus" / address / "information").write_text(f"GPU UUID: \t {uuid}\n")
    env = {"HWLOC_XMLFILE": write_topology(tmp_path / "host.xml", cores=1, threads=1, gpus=2)}
    env |= {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
    container = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /proc/driver && exec "$@"', tmp_path / "driver"]
    command = [*container, BINARY, "plan", "--json", "-n", str(1 + len(expected))]
    result = subprocess.run(command, env={"PATH": os.environ["PATH"], **env}, capture_output=True, check=True)
    assert sorted(gpu[:7] for rank in json.loads(result.stdout)["ranks"] for gpu in rank["gpus"]) == expected
