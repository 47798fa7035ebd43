"""OpenAI's `/v1/responses`, without stored state."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator

from shoal.llm.chat.reply import Reasoning, Text, ToolCall
from shoal.llm.completion import Completion, Delta
from shoal.serve.answer import named_event, new_id
from shoal.serve.apis.blocks import Block, BlocksAnswer
from shoal.serve.apis.responses_request import ResponsesBody, qualified_name
from shoal.serve.bodies import Json, parse_body
from shoal.serve.errors import ApiError
from shoal.serve.logprobs import logprob_entries
from shoal.serve.service import Service

_KEEP_ALIVES_PER_EVENT = 15
"""Some clients time out unless events arrive, which comments are not, so a few keep-alives are events."""
_ID_PREFIXES = {Text: "msg", Reasoning: "rs", ToolCall: "fc"}
_STREAMED_FIELDS = {Text: "output_text", Reasoning: "reasoning_text", ToolCall: "function_call_arguments"}


def prepare(service: Service, data: bytearray) -> ResponsesAnswer:
    body = parse_body(data, ResponsesBody)
    prompt = service.generator.prompts.chat_prompt(body.chat())
    logprobs = (
        body.top_logprobs if body.top_logprobs or "message.output_text.logprobs" in body.include else None
    )
    (completion,) = body.complete(service, [prompt], max_tokens=body.max_output_tokens, logprobs=logprobs)
    return ResponsesAnswer(service, body, completion)


class ResponsesAnswer(BlocksAnswer):
    def __init__(self, service: Service, body: ResponsesBody, completion: Completion) -> None:
        super().__init__(completion, is_stream=body.stream)
        self._id, self._tokenizer = new_id(""), service.generator.checkpoint.read_tokenizer()
        self._header = {"id": f"resp_{self._id}", "object": "response", **_settings(service, body)}
        self._namespaces = {
            qualified_name(space, tool.name): {"namespace": space, "name": tool.name}
            for space, tool in body.functions()
            if space
        }
        self._output: list[Json] = []
        """The items that have ended."""
        self._unsent_logprobs, self._block_logprobs = list[Json](), list[Json]()
        self._sequence, self._keep_alives, self._reasoning_tokens = itertools.count(), itertools.count(1), 0

    def result(self) -> Json:
        usage, status = self.completion.usage, self._status()
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        }
        return self._header | {
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self._output,
            "usage": counts if usage.finish else None,
        }

    def opening(self) -> Iterator[bytes]:
        yield self._event("created", response=self.result())
        yield self._event("in_progress", response=self.result())

    def delta_events(self, delta: Delta) -> Iterator[bytes]:
        if delta.token and delta.token.logprob is not None:
            self._unsent_logprobs += logprob_entries(self._tokenizer, [delta])
        yield from super().delta_events(delta)
        if delta.token and self.blocks and isinstance(self.blocks[-1].first, Reasoning):
            self._reasoning_tokens += 1

    def block_started(self, block: Block) -> Iterator[bytes]:
        self._block_logprobs = []
        item = self._item(block, "in_progress", [])
        yield self._event("output_item.added", output_index=block.index, item=item)
        if not isinstance(block.first, ToolCall):
            yield self._event("content_part.added", **self._place(block), part=self._part(block))

    def block_grew(self, block: Block, text: str) -> Iterator[bytes]:
        logprobs, self._unsent_logprobs = self._unsent_logprobs, []
        self._block_logprobs += logprobs
        extra = {"logprobs": logprobs} if isinstance(block.first, Text) else {}
        field = _STREAMED_FIELDS[type(block.first)]
        yield self._event(f"{field}.delta", **self._place(block), delta=text, **extra)

    def block_ended(self, block: Block, *, is_last: bool) -> Iterator[bytes]:
        done, place = f"{_STREAMED_FIELDS[type(block.first)]}.done", self._place(block)
        item = self._item(block, self._status() if is_last else "completed", [part := self._part(block)])
        if isinstance(block.first, ToolCall):
            yield self._event(done, **place, name=item["name"], arguments=block.text)
        else:
            yield self._event(
                done, **place, **{key: part[key] for key in ("text", "logprobs") if key in part}
            )
            yield self._event("content_part.done", **place, part=part)
        self._output.append(item)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def closing(self) -> Iterator[bytes]:
        yield self._event(self._status(), response=self.result())

    def failure(self, error: ApiError) -> Iterator[bytes]:
        cause = {"code": "server_error", "message": str(error)}
        yield self._event("failed", response=self.result() | {"status": "failed", "error": cause})

    def keep_alive(self) -> bytes:
        if self.blocks or next(self._keep_alives) % _KEEP_ALIVES_PER_EVENT:
            return super().keep_alive()
        return self._event("in_progress", response=self.result())

    def _status(self) -> str:
        finish = self.completion.usage.finish
        return "in_progress" if finish is None else "completed" if finish in ("end", "stop") else "incomplete"

    def _event(self, kind: str, **fields: object) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._sequence), **fields)

    def _place(self, block: Block) -> Json:
        item_id = f"{_ID_PREFIXES[type(block.first)]}_{self._id}{block.index}"
        content = {} if isinstance(block.first, ToolCall) else {"content_index": 0}
        return {"item_id": item_id, "output_index": block.index, **content}

    def _item(self, block: Block, status: str, content: list[Json]) -> Json:
        item = {"id": self._place(block)["item_id"], "status": status}
        if isinstance(call := block.first, ToolCall):
            name = self._namespaces.get(call.name, {"name": call.name})
            return {"type": "function_call", **item, "call_id": call.id, **name, "arguments": block.text}
        if isinstance(block.first, Reasoning):
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _part(self, block: Block) -> Json:
        if isinstance(block.first, Reasoning):
            return {"type": "reasoning_text", "text": block.text}
        return {
            "type": "output_text",
            "text": block.text,
            "annotations": [],
            "logprobs": self._block_logprobs,
        }


def _settings(service: Service, body: ResponsesBody) -> Json:
    """The fields in which a response repeats its request."""
    sampling = body.sampling(service.sampling)
    repeated = ["instructions", "max_output_tokens", "metadata", "reasoning", "top_logprobs"]
    repeated += ["tools", "tool_choice", "parallel_tool_calls"]
    return {name: getattr(body, name) for name in repeated} | {
        "created_at": int(time.time()),
        "model": service.generator.name,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "text": {"format": body.text.format or {"type": "text"}},
        "previous_response_id": None,
        "store": False,
        "truncation": "disabled",
    }
