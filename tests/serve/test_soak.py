"""A long run of mixed and bad traffic on a small cache, which must change no answer and leak nothing."""

import contextlib
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny_language_models as tiny
from mesh_processes import SHOAL, processes, resident_bytes, wait_until
from served_model import ServedModel

from shoal import llm

REQUESTS, CLIENTS, CONTEXT = 2000, 32, 512
BAD_REQUESTS = [
    {"prompt": [tiny.VOCABULARY]},
    {"prompt": [5] * (CONTEXT + 1)},
    {"prompt": "a", "temperature": -1},
    {"prompt": "a", "n": 10**6},
    {"prompt": "a", "logit_bias": {"99999": 1}},
    {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 5}}}},
    {"prompt": {"a": 1}},
]


@pytest.mark.slow
def test_a_soak_changes_no_answer_and_leaks_nothing(model_folder):
    rng, stems = random.Random(0), [tiny.token_ids(200, seed) for seed in range(8)]
    prompts = [rng.choice(stems)[: rng.randrange(1, 200)] + tiny.token_ids(9, n) for n in range(150)]
    alone = llm.load(model_folder, "cpu", 1, context=CONTEXT, speculate=False)
    answers = [list(alone.generate_ids(prompt, max_tokens=90, ignore_eos=True)) for prompt in prompts]

    def client(seed):
        rng = random.Random(seed)
        number, count, kind = rng.randrange(len(prompts)), rng.choice([1, 8, 30, 90]), rng.random()
        body = {"prompt": prompts[number], "max_tokens": count, "temperature": 0, "ignore_eos": True}
        if kind < 0.1:
            assert server.http.post("/v1/completions", json=rng.choice(BAD_REQUESTS)).status_code == 400
        elif kind < 0.25:
            data = json.dumps(body | {"max_tokens": 300, "stream": rng.random() < 0.7}).encode()
            with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
                head = (
                    f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
                )
                connection.sendall(head.encode() + data[: rng.choice([10, None, None])])
                if b'"stream": true' in data and rng.random() < 0.5:
                    connection.settimeout(0.05)
                    with contextlib.suppress(TimeoutError):
                        connection.recv(4096)
        elif kind < 0.35:
            server.complete(**body | {"temperature": 1, "n": 2, "logprobs": 2})
        else:
            assert server.complete(**body) == alone.decode(answers[number][:count])

    with processes() as start, ThreadPoolExecutor(CLIENTS) as threads:
        options = [f"--context={CONTEXT}", "--cache-tokens=1024", "--device=cpu", "--threads=1"]
        server, memory = (
            ServedModel(start([*SHOAL, "serve", model_folder, "--port=0", "--json", *options])),
            [],
        )
        for first in range(0, REQUESTS, REQUESTS // 4):
            list(threads.map(client, range(first, first + REQUESTS // 4)))
            memory.append(resident_bytes(server.process.child.pid))
        wait_until(
            lambda: not server.metric("shoal_kv_pages_used") and not server.metric("shoal_sequences_running")
        )
        assert server.metric("shoal_preemptions_total") > 50 and server.metric("shoal_cached_tokens_total")
        assert memory[-1] - memory[0] < 8 << 20, memory
        assert not [line for line in server.process.err if "Traceback" in line]
