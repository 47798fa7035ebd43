"""Hosts in network namespaces, with separate folders."""

import contextlib
import json
import signal
import sys
import time

import language_models as tiny
import meshes
import pytest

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
        yield meshes.Network(stack, 3)


@pytest.fixture
def on(network, start, tmp_path):
    """Starts a command on a host, which has a cache and a folder of its own."""

    def on(host, command, **more):
        (folder := tmp_path / f"host{host}").mkdir(exist_ok=True)
        own = {"SHOAL_CACHE_DIR": folder, "SHOAL_TOKEN": meshes.TOKEN, "HF_HUB_OFFLINE": 1}
        own |= {"HF_HUB_CACHE": folder / "hub"} if host else {}
        return start(network.on(host, command), own | more, folder)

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
        command = [*meshes.SHOAL, "generate", model, "the quick brown", "-n", "48", "--ignore-eos", "--json"]
        return json.loads(on(0, [*command, "--threads=1", *options]).finish())

    network.drop(2, NEW_CONNECTIONS)
    for host in (1, 2):
        on(host, [*meshes.SHOAL, "node", f"--rank={host}", "--threads=1"])
    alone, (first, second) = generate(), (generate("--world=3", "--placement=pipeline") for _ in range(2))
    assert alone["text"] == first["text"] == second["text"] and first["generated_tokens"] == 48
    total = sum(weight.array.nbytes for weight in HfCheckpoint(f"{model}/config.json").weights().values())
    for stage in first["stages"][1:]:
        kept = sum(path.stat().st_size for path in tmp_path.glob(f"host{stage['rank']}/weights/*"))
        assert 0.2 * total < kept == stage["pushed_bytes"] < 0.45 * total
    assert [stage["pushed_bytes"] for stage in second["stages"]] == [0, 0, 0]


def test_when_discovery_finds_nobody_both_ends_say_why_and_what_to_type(network, on):
    network.drop(1, "udp dport 5353", "udp dport 5353")
    coordinator, blind = on(0, [*meshes.SHOAL, "mesh", "check"]), on(1, [*meshes.SHOAL, "node"])
    on(2, [*meshes.SHOAL, "node"], SHOAL_TOKEN="f" * 32).expect(f"at {network.address(0)} has another token")
    _, *words = coordinator.expect("shoal node").split()
    assert "multicast" in blind.expect("Add --peers")
    assert "multicast" in coordinator.expect(f"Give each node --peers {network.address(0)}:")
    on(1, [*meshes.SHOAL, *words])
    assert "Computed rightly  yes" in coordinator.finish()


class Scene:
    """Three hosts that stream through a pipeline, until a fault befalls the second."""

    def __init__(self, stack, start, fault, shape):
        self.network, self.start, self.fault = meshes.Network(stack, 3), start, fault
        self.peers = ",".join(self.network.address(host) for host in range(3 if shape == "mesh" else 1))
        self.victim, self.witness = self.node(1), self.node(2)
        self.coordinator = self.on(0, [sys.executable, "-c", STREAMING, self.peers])

    def on(self, host, command):
        return self.start(self.network.on(host, command), {"SHOAL_TOKEN": meshes.TOKEN})

    def node(self, host):
        options = [f"--peers={self.peers}", f"--rank={host}", f"--name=host{host}"]
        return self.on(host, [*meshes.SHOAL, "node", *options])

    def strike(self):
        if self.fault == "partition":
            self.network.drop(1, "", "")
        else:
            self.victim.child.send_signal(signal.SIGKILL if self.fault == "kill" else signal.SIGSTOP)
        self.struck = time.monotonic()

    def mend(self):
        self.network.drop(1, None)
        self.node(1) if self.fault == "kill" else self.victim.child.send_signal(signal.SIGCONT)
        self.coordinator.type("")


def test_a_lost_node_is_named_within_ten_seconds_and_the_rest_serve_again(start):
    """The scenes play side by side, since most of each is a wait."""
    faults = [("kill", "star"), ("freeze", "star"), ("partition", "star"), ("partition", "mesh")]
    with contextlib.ExitStack() as stack:
        scenes = [Scene(stack, start, *fault) for fault in faults]
        for scene in scenes:
            scene.coordinator.expect("ready", "out")
        for scene in scenes:
            scene.coordinator.type("")
            scene.coordinator.expect("streaming", "out")
            scene.strike()
        for scene in scenes:
            for survivor in (scene.coordinator, scene.witness):
                survivor.expect("rank 1 (host1) is lost")
                assert survivor.time_of_last_expected - scene.struck < 10, scene.fault
        for scene in scenes:
            scene.mend()
        for scene in scenes:
            assert scene.coordinator.finish().endswith("passed True\n"), scene.fault
