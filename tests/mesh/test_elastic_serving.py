"""`shoal serve` on a mesh whose nodes come and go."""

import contextlib
import json
import signal
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny_language_models as tiny
from mesh_processes import SHOAL, TOKEN, Network, resident_bytes, under_mpi, wait_until
from served_model import ServedModel

from shoal import llm
from shoal.llm.mesh_serving import flapping, router
from shoal.llm.mesh_serving.instance import Instance
from shoal.llm.request import Generation, Request
from shoal.llm.sequence import SequenceState

PROMPTS = [f"the {'lazy ' * n}dog" for n in range(4)]
TOKENS = 60
THIRD = "--memory=1MB"
"""The model needs three machines with this much memory."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    module = tiny.make_module(num_hidden_layers=12, max_position_embeddings=256)
    return tiny.save_folder(module, tmp_path_factory.mktemp("elastic") / "tiny")


@pytest.fixture(scope="module")
def expected(folder):
    return llm.load(folder, "cpu", 1).generate_batch(PROMPTS, max_tokens=TOKENS, ignore_eos=True)


class Server(ServedModel):
    def ask(self, prompt):
        body = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
        return self.http.post("/v1/completions", json=body)

    def answers(self):
        with ThreadPoolExecutor(len(PROMPTS)) as threads:
            return [x.raise_for_status().json()["choices"][0]["text"] for x in threads.map(self.ask, PROMPTS)]

    def wait_for(self, **states):
        """Wait until the nodes other than the coordinator are in these states, and return the report."""
        wait_until(lambda: self.states() == states and self.http.get("/health").is_success)
        return self.http.get("/mesh").json()


@pytest.fixture
def serve(start, node, folder):
    def serve(*options, model=folder):
        mesh = [f"--listen={node.address}", f"--token={TOKEN}", *options]
        return Server(start([*SHOAL, "serve", model, "--port=0", "--json", "--threads=1", *mesh]))

    return serve


def test_a_server_starts_alone_and_nodes_add_replicas_while_it_answers(serve, node, expected):
    server = serve()
    assert server.answers() == expected
    laptop = node("laptop")
    laptop.expect("Serving tiny, layers 0-11")
    report = server.wait_for(laptop="serving")
    assert [each["ranks"] for each in report["instances"]][:2] == [[0], [1]]
    assert report["nodes"][1]["link"]["latency_seconds"] > 0
    with ThreadPoolExecutor(1) as thread:
        laptop.child.send_signal(signal.SIGSTOP)
        assert thread.submit(server.answers).result() == expected
    server.wait_for(laptop="lost")
    laptop.child.send_signal(signal.SIGCONT)
    assert laptop.expect("Serving tiny").endswith("after receiving 0 B\n")
    server.wait_for(laptop="serving")
    assert server.answers() == expected
    server.process.child.terminate()
    server.process.finish()
    laptop.expect("The coordinator has finished")


def test_a_model_that_no_node_can_hold_waits_for_memory_and_returns_with_it(serve, node, expected):
    server = serve(THIRD)
    refusal = server.ask("the")
    assert refusal.status_code == server.http.get("/health").status_code == 503
    assert "waiting for about" in refusal.json()["error"]["message"]
    first, _ = node("a", THIRD), node("b", THIRD)
    report = server.wait_for(a="serving", b="serving")
    assert all(0 < each["used_bytes"] <= each["memory_bytes"] == 1_000_000 for each in report["nodes"])
    assert server.answers() == expected
    first.child.kill()
    assert "It has lost a" in server.ask("the").json()["error"]["message"]
    node("a", THIRD)
    server.wait_for(a="serving", b="serving")
    assert server.answers() == expected


def test_a_fixed_world_with_a_pipeline_gives_every_node_a_stage(serve, node, expected):
    node("a"), node("b")
    server = serve("--world=3", "--placement=pipeline")
    assert [each["strategy"] for each in server.wait_for(a="serving", b="serving")["instances"]] == [
        "pipeline"
    ]
    assert server.answers() == expected
    node("c").expect("the mesh already has its 3 ranks")


@pytest.mark.real_model
def test_granite_runs_on_three_nodes_of_which_none_can_hold_it(serve, node):
    name, memory = "ibm-granite/granite-3.1-1b-a400m-instruct", "--memory=1.2GB"
    server = serve(memory, "--context=512", model=name)
    nodes = node("a", memory), node("b", memory)
    assert len(server.wait_for(a="serving", b="serving")["instances"]) == 1
    body = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
    assert "Paris" in server.http.post("/v1/chat/completions", json=body).text
    assert max(resident_bytes(each.child.pid) for each in (server.process, *nodes)) < 1.5e9


CLIENT = """
import contextlib
import json, signal, subprocess, sys, urllib.request
from concurrent.futures import ThreadPoolExecutor

def ask(prompt):
    body = {"prompt": prompt, "max_tokens": int(sys.argv[2]), "temperature": 0, "ignore_eos": True}
    request = urllib.request.Request("http://127.0.0.1:8080/v1/completions", json.dumps(body).encode())
    return json.load(urllib.request.urlopen(request))["choices"][0]["text"]

with subprocess.Popen(sys.argv[3:], stdout=subprocess.PIPE) as server:
    server.stdout.readline()
    mesh = json.load(urllib.request.urlopen("http://127.0.0.1:8080/mesh"))
    print(json.dumps([list(ThreadPoolExecutor(4).map(ask, json.loads(sys.argv[1]))), mesh]))
    server.terminate()
"""


def test_the_same_server_runs_under_mpi(start, folder, expected):
    command, environment = under_mpi(2, [*SHOAL, "serve", folder, "--threads=1", "--placement=pipeline"])
    launcher = next(n for n, word in enumerate(command) if str(word).endswith("mpiexec"))
    command[launcher:launcher] = [SHOAL[0], "-c", CLIENT, json.dumps(PROMPTS), TOKENS]
    answers, report = start(command, environment).json()
    assert answers == expected and [node["state"] for node in report["nodes"]] == ["serving"] * 2


def test_a_node_that_flaps_is_left_out_for_longer_each_time(monkeypatch):
    clock, guard = types.SimpleNamespace(now=0.0), flapping.FlapGuard()
    monkeypatch.setattr(flapping, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    waits = []
    for _ in range(5):
        guard.record(1)
        waits.append(guard.seconds_to_next_pardon())
    assert waits == [None, None, 30, 60, 120] and not guard.penalty(2)
    clock.now = 1000
    guard.record(1)
    assert not guard.penalty(1)


def test_requests_are_routed_by_load_by_cached_prefix_and_by_length():
    def instance(ranks, decode, cached=0):
        made = Instance.__new__(Instance)
        made.pipeline = types.SimpleNamespace(ranks=ranks, depth=len(ranks))
        blocks = types.SimpleNamespace(cached_length=lambda tokens: min(cached, len(tokens)))
        speed = types.SimpleNamespace(decode_seconds=decode, prefill_seconds=0.02)
        made.engine = types.SimpleNamespace(speed=speed, runner=types.SimpleNamespace(blocks=blocks))
        return made

    def choice(instances, prompt_tokens, loads):
        sequence = SequenceState(Generation(Request([1] * prompt_tokens, max_tokens=64)), 4096)
        seconds = [router._expected_seconds(x, sequence, dict(zip(instances, loads))) for x in instances]
        return seconds.index(min(seconds))

    instances = [instance([0], 0.1), instance([1], 0.104), instance([0, 1], 0.105)]
    assert [choice(instances, 50, loads) for loads in ([0, 0, 0], [1, 0, 0], [4, 4, 0])] == [0, 1, 0]
    assert [choice(instances, 1000, loads) for loads in ([0, 0, 0], [1, 0, 0])] == [2, 1]
    assert choice([*instances[:2], instance([0, 1], 0.08)], 50, [3, 3, 0]) == 0
    assert choice([instances[0], instance([1], 0.104, cached=960), instances[2]], 1000, [0, 1, 0]) == 1


@pytest.mark.slow
def test_with_discover_a_node_needs_only_the_token(start, folder):
    with contextlib.ExitStack() as stack:
        network, token = Network(stack, 2), {"SHOAL_TOKEN": TOKEN}
        start(network.on(0, [*SHOAL, "serve", folder, "--discover", "--threads=1"]), token).expect(
            "API", "out"
        )
        start(network.on(1, [*SHOAL, "node", "--threads=1"]), token).expect("Serving tiny")
