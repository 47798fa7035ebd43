"""A real server on loopback, in a thread of the test's process, with the official clients for it."""

import contextlib
import json
import socket
import threading
from unittest import mock

import anthropic
import httpx2
import numpy as np
import openai
from mesh_processes import TIMEOUT, wait_until
from prometheus_client.parser import text_string_to_metric_families

from shoal import Session
from shoal.llm.load_plan import prepare
from shoal.llm.loading import start_engine
from shoal.llm.memory_budget import ServingLimits
from shoal.llm.prompts import PromptEncoder
from shoal.mesh.transport.addresses import Address
from shoal.sampling.sampler import SamplingParams
from shoal.serve.access import Access
from shoal.serve.server import Server, listen
from shoal.serve.service import Service

HELLO = [{"role": "user", "content": "the quick brown fox"}]
WEATHER = {
    "name": "weather",
    "description": "Get a city's weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Paris"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
THOUGHT_AND_CALLS = "<think>Both.</think>Let me look." + "".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
    for city in ("Oslo", "Paris")
)
GREEDY, KEYLESS = SamplingParams(), Access()


class Script:
    """A constraint that makes the model write exactly these tokens, and then end."""

    def __init__(self, tokens, vocabulary):
        self._tokens, self._vocabulary = list(tokens), vocabulary

    def allowed(self):
        return np.arange(self._vocabulary) == self._tokens[0]

    def accept(self, token):
        self._tokens.pop(0)

    def forced(self):
        return []

    def is_complete(self):
        return False


class LiveServer:
    """The clients validate every response strictly, and never retry."""

    def __init__(self, service, port, api_key, cleanup):
        self.service, self.generator, self.port = service, service.generator, port
        self.url = f"http://127.0.0.1:{port}"
        self.http = cleanup.enter_context(httpx2.Client(base_url=self.url, timeout=TIMEOUT, trust_env=False))
        settings = {"api_key": api_key or "unused", "max_retries": 0, "_strict_response_validation": True}
        settings["http_client"] = cleanup.enter_context(httpx2.Client(timeout=TIMEOUT, trust_env=False))
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **settings)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **settings)
        self.lenient_openai = openai.OpenAI(
            base_url=f"{self.url}/v1", **settings | {"_strict_response_validation": False}
        )
        """For the responses of OpenAI's own server that its client's types do not cover."""

    def saying(self, text):
        """Within the block, the model's every reply is this text."""
        generator, complete = self.generator, self.generator.complete
        tokens = generator.checkpoint.read_tokenizer().inner.encode(text, add_special_tokens=False).ids
        tokens, size = (
            [*tokens, min(generator.prompts.stop_ids)],
            generator.checkpoint.architecture.vocab_size,
        )

        def scripted(prompt, options):
            return complete(prompt._replace(new_constraint=lambda _: Script(tokens, size)), options)

        return mock.patch.object(generator, "complete", scripted)

    @contextlib.contextmanager
    def recording_chats(self):
        """Yield a list that receives each `Chat` which an adapter makes within the block."""
        chats, encode = [], PromptEncoder.chat_prompt
        with mock.patch.object(PromptEncoder, "chat_prompt", lambda x, y: chats.append(y) or encode(x, y)):
            yield chats

    def before_each_step(self, action):
        """Within the block, the engine's thread calls `action` before it runs the model."""
        runner, step = self.generator.engine.runner, self.generator.engine.runner.step
        return mock.patch.object(runner, "step", lambda chunks: (action(), step(chunks))[1])

    @contextlib.contextmanager
    def held(self):
        """Within the block the model makes no progress, as if it were reading a long prompt.

        It yields an event that is set once a step is being held.
        """
        holding, released = threading.Event(), threading.Event()
        with self.before_each_step(lambda: (holding.set(), released.wait())):
            try:
                yield holding
            finally:
                released.set()

    def send(self, path, body, receive_buffer=None):
        """Send a request on a socket of its own, and return the socket without reading from it."""
        data, connection = json.dumps(body).encode(), socket.socket()
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.settimeout(TIMEOUT)
        connection.connect(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(x.value for x in samples if x.name == name and labels.items() <= x.labels.items())

    def wait_until_idle(self):
        """Wait until no request is in flight, and all the pages of the KV cache have come back."""
        stats = self.generator.engine.stats
        wait_until(
            lambda: not (self.service.in_flight or (x := stats()).running or x.waiting or x.used_pages)
        )


@contextlib.contextmanager
def live_server(
    model,
    device="reference",
    *,
    context=None,
    parallel=4,
    cache_tokens=None,
    queue=64,
    sampling=GREEDY,
    access=KEYLESS,
    **encoders,
):
    """Serve a model for the block, and yield the `LiveServer`."""
    limits = ServingLimits(parallel, cache_tokens)
    generator = start_engine(prepare(str(model), context, None), Session(device), serving=limits)
    service = Service(generator, sampling, queue, **encoders)
    server = Server(service, access)
    with listen(Address("127.0.0.1", 0)) as listener, contextlib.ExitStack() as cleanup:
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield LiveServer(service, port, access.api_key, cleanup)
        finally:
            server.should_exit = server.force_exit = True
            thread.join(TIMEOUT)
