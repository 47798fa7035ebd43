"""Tests of discovery and of node failures, between hosts that are network namespaces with separate caches."""

import contextlib
import signal
import sys
import time

import mesh_processes
import pytest
import tiny_language_models as tiny

from shoal.formats import hub
from shoal.formats.hf_checkpoint import HfCheckpoint
from shoal.llm import checkpoint

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_CONNECTIONS = "tcp flags & (syn | ack) == syn"
STREAMING = """
import itertools, sys
import shoal as sh
from shoal import mesh
from shoal.mesh.diagnostics.self_test import check_pipeline
graph = sh.Graph()
graph.set_outputs(x=graph.input("x", 4) + 1)
try:
    with mesh.connect(3, peers=sys.argv[1]) as ranks:
        pipeline = ranks.pipeline([mesh.Stage(graph)] * 3)
        input("ready\\n")
        for step, _ in enumerate(pipeline.stream(itertools.repeat({"x": [0] * 4}))):
            if step == 20:
                print("streaming", flush=True)
except sh.ShoalError as error:
    print(error, file=sys.stderr, flush=True)
input()
with mesh.connect(3, peers=sys.argv[1]) as ranks:
    print("passed", check_pipeline(ranks, 16).passed)
"""


@pytest.fixture
def network():
    with contextlib.ExitStack() as stack:
        yield mesh_processes.Network(stack, 3)


@pytest.fixture
def on(network, start, tmp_path):
    """A function that starts `shoal` on a host, with that host's own cache and working folder."""

    def on(host, *arguments, **more):
        (folder := tmp_path / f"host{host}").mkdir(exist_ok=True)
        environment = {"SHOAL_CACHE_DIR": folder, "SHOAL_TOKEN": mesh_processes.TOKEN, "HF_HUB_OFFLINE": 1}
        environment |= {"HF_HUB_CACHE": folder / "hub"} if host else {}
        return start(network.on(host, [*mesh_processes.SHOAL, *arguments]), environment | more, folder)

    return on


@pytest.fixture(params=["tiny", pytest.param("smollm", marks=pytest.mark.real_model)])
def model(request, tmp_path):
    if request.param == "tiny":
        module = tiny.make_module(num_hidden_layers=6, hidden_size=128, intermediate_size=256)
        return tiny.save_folder(module, tmp_path / "model")
    checkpoint.read(SMOLLM).read_tokenizer()
    return hub.resolve(f"hf://{SMOLLM}/config.json").parent


def test_discovered_nodes_generate_one_machines_text_and_keep_just_their_weights(
    network, on, model, tmp_path
):
    def generate(*options):
        return on(0, *mesh_processes.generate_args(model, 48, *options)).json()

    network.drop(2, NEW_CONNECTIONS)
    for host in (1, 2):
        on(host, "node", f"--rank={host}", "--threads=1")
    alone, (first, second) = generate(), (generate("--world=3", "--placement=pipeline") for _ in range(2))
    assert alone["text"] == first["text"] == second["text"] and first["generated_tokens"] == 48
    total = sum(weight.array.nbytes for weight in HfCheckpoint(f"{model}/config.json").weights().values())
    for stage in first["stages"][1:]:
        kept = sum(path.stat().st_size for path in tmp_path.glob(f"host{stage['rank']}/weights/*"))
        assert 0.2 * total < kept == stage["pushed_bytes"] < 0.45 * total
    assert [stage["pushed_bytes"] for stage in second["stages"]] == [0, 0, 0]


def test_when_discovery_finds_nobody_both_ends_say_why_and_what_to_type(network, on):
    network.drop(1, "udp dport 5353", "udp dport 5353")
    coordinator, blocked = on(0, "mesh", "check"), on(1, "node")
    on(2, "node", SHOAL_TOKEN="f" * 32).expect(f"at {network.address(0)} has another token")
    _, *words = coordinator.expect("shoal node").split()
    assert "multicast" in blocked.expect("Add --peers")
    assert "multicast" in coordinator.expect(f"Give each node --peers {network.address(0)}:")
    on(1, *words)
    assert "Computed rightly  yes" in coordinator.finish()


class Scenario:
    """Three hosts that stream inputs through a pipeline, until a fault is injected on the second host."""

    def __init__(self, stack, start, fault, topology):
        self.network, self.start, self.fault = mesh_processes.Network(stack, 3), start, fault
        self.peers = ",".join(self.network.address(host) for host in range(3 if topology == "mesh" else 1))
        self.victim, self.witness = self.node(1), self.node(2)
        self.coordinator = self.on(0, [sys.executable, "-c", STREAMING, self.peers])

    def on(self, host, command):
        return self.start(self.network.on(host, command), {"SHOAL_TOKEN": mesh_processes.TOKEN})

    def node(self, host):
        options = [f"--peers={self.peers}", f"--rank={host}", f"--name=host{host}"]
        return self.on(host, [*mesh_processes.SHOAL, "node", *options])

    def inject_fault(self):
        if self.fault == "partition":
            self.network.drop(1, "", "")
        else:
            self.victim.child.send_signal(signal.SIGKILL if self.fault == "kill" else signal.SIGSTOP)
        self.fault_time = time.monotonic()

    def repair(self):
        self.network.drop(1, None)
        self.node(1) if self.fault == "kill" else self.victim.child.send_signal(signal.SIGCONT)
        self.coordinator.send_line("")


def test_a_lost_node_is_named_within_ten_seconds_and_the_rest_serve_again(start):
    """The scenarios run concurrently, since each spends most of its time waiting for a timeout."""
    faults = [("kill", "star"), ("freeze", "star"), ("partition", "star"), ("partition", "mesh")]
    with contextlib.ExitStack() as stack:
        scenarios = [Scenario(stack, start, *fault) for fault in faults]
        for scenario in scenarios:
            scenario.coordinator.expect("ready", "out")
        for scenario in scenarios:
            scenario.coordinator.send_line("")
            scenario.coordinator.expect("streaming", "out")
            scenario.inject_fault()
        for scenario in scenarios:
            for survivor in (scenario.coordinator, scenario.witness):
                survivor.expect("rank 1 (host1) is lost")
                assert survivor.time_of_last_expected - scenario.fault_time < 10, scenario.fault
        for scenario in scenarios:
            scenario.repair()
        for scenario in scenarios:
            assert scenario.coordinator.finish().endswith("passed True\n"), scenario.fault
