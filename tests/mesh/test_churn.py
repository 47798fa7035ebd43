"""A server under load, while its nodes and a browser tab are killed, frozen, cut off and brought back."""

import contextlib
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import headless_chromium
import numpy as np
import pytest
import tiny_language_models as tiny
from mesh_processes import SHOAL, TOKEN, Network, resident_bytes, wait_until
from served_model import ServedModel

from shoal import llm

TOKENS, CLIENTS, PORT = 40, 4, 7400
MEMORY = {"big": "1GB", "steady": "1.7MB", "small": "1.7MB"}
"""The coordinator, too, has room for only part of the model. It can serve with any one of these nodes."""
MAX_GROWTH = 24 << 20


def clear_cut_answers(folder):
    """Prompts with their greedy answers. Near ties are left out: a tab or a shard rounds differently."""
    model, answers = llm.load(folder, "cpu", 1), []
    for seed in range(40):
        prompt = tiny.token_ids(5 + 4 * seed, seed)
        reply = list(model.generate_ids(prompt, max_tokens=TOKENS, ignore_eos=True))
        best_two = np.sort(model.logits(prompt + reply)[len(prompt) - 1 :])[:, -2:]
        answers += [(prompt, model.decode(reply))] * bool(np.diff(best_two).min() > 2e-3)
    return answers


class Node:
    """A `shoal node` on a host of its own. Each fault's method returns the function that ends the fault."""

    def __init__(self, name, network, host, start):
        self.name, self.network, self.host, self.start = name, network, host, start
        self.faults = [self.freeze, self.partition] + [self.kill] * (name != "steady") * 2

    def join(self):
        options = [f"--peers={self.network.address(0)}:{PORT}", f"--name={self.name}", "--threads=1"]
        command = [*SHOAL, "node", *options, f"--memory={MEMORY[self.name]}"]
        self.process = self.start(self.network.on(self.host, command), {"SHOAL_TOKEN": TOKEN})

    def kill(self):
        self.process.child.kill()
        return self.join

    def freeze(self):
        self.process.child.send_signal(signal.SIGSTOP)
        return lambda: self.process.child.send_signal(signal.SIGCONT)

    def partition(self):
        self.network.drop(self.host, "", "")
        return lambda: self.network.drop(self.host, None)


class Tab(Node):
    def join(self):
        self.page = self.start()
        self.page.goto(f"http://{headless_chromium.PLAIN_HOST}:{PORT}/?name={self.name}#{TOKEN}")

    def kill(self):
        self.page.close()
        return self.join

    freeze = Node.partition


@pytest.mark.slow
@pytest.mark.parametrize(("placement", "events"), [("pipeline", 50), ("auto", 30)])
def test_no_request_fails_while_the_remaining_nodes_can_hold_the_model(placement, events, start, tmp_path):
    folder = tiny.save_folder(tiny.make_module(num_hidden_layers=12, max_position_embeddings=256), tmp_path)
    rng, answers, is_done = random.Random(events), clear_cut_answers(folder), threading.Event()

    answered = []

    def client(seed):
        choices = random.Random(seed)
        while not is_done.wait(0.1):
            prompt, expected = choices.choice(answers)
            assert (
                server.complete(prompt=prompt, max_tokens=TOKENS, temperature=0, ignore_eos=True) == expected
            )
            answered.append(prompt)

    def wait_for(node, *states):
        wait_until(
            lambda: [x.result() for x in clients if x.done()] or server.states().get(node.name) in states
        )

    with contextlib.ExitStack() as stack:
        network = Network(stack, 5)
        with network.entered(4):
            browser = stack.enter_context(headless_chromium.chromium(server=network.address(0)))
        nodes = [Node(name, network, host, start) for host, name in enumerate(MEMORY, 1)]
        tab = Tab("tab", network, 4, browser.new_context().new_page)
        options = [f"--listen={network.address(0)}:{PORT}", "--browser", f"--placement={placement}"]
        command = [*SHOAL, "serve", folder, "--json", "--threads=1", f"--memory={MEMORY['small']}", *options]
        stack.enter_context(network.entered(0))
        server, clients = ServedModel(start(network.on(0, command), {"SHOAL_TOKEN": TOKEN})), []
        for node in (*nodes, tab):
            node.join()
            wait_for(node, "serving", "idle")
        wait_until(lambda: server.http.get("/health").is_success)
        threads = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        stack.callback(is_done.set)
        clients += [threads.submit(client, seed) for seed in range(CLIENTS)]

        repairs, memory, served = {}, [], set()
        for _ in range(events):
            node = rng.choice([*nodes, tab])
            if node not in repairs and {*nodes} <= {*repairs, node}:
                node = rng.choice([x for x in nodes if x in repairs])
            if node in repairs:
                wait_for(node, "lost")
                repairs.pop(node)()
                wait_for(node, "serving", "idle", "loading")
            else:
                repairs[node] = rng.choice(node.faults)()
            time.sleep(rng.choice([0, 0.1, 0.5, 2]))  # so faults also land together, and during a switch
            served |= {name for name, state in server.states().items() if state == "serving"}
            memory.append([resident_bytes(x.process.child.pid) for x in (server, nodes[1])])
        for repair in repairs.values():
            repair()
        # How many were answered so far depends on the machine's speed. The clients go on to a fixed number.
        assert answered
        enough = max(2 * events, len(answered) + CLIENTS)
        wait_until(lambda: len(answered) > enough or any(each.done() for each in clients))
        is_done.set()
        for each in clients:
            each.result()
    assert served >= ({*MEMORY, "tab"} if placement == "pipeline" else {"big"})
    # The medians ignore the moments at which a new placement is being compiled beside the old one.
    first_half, second_half = (np.median(half, 0) for half in np.array_split(memory, 2))
    assert (second_half - first_half < MAX_GROWTH).all(), memory
    assert not [line for x in (server, *nodes) for line in x.process.err if "Traceback" in line]
