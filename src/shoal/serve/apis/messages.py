"""Anthropic's `/v1/messages` and `/v1/messages/count_tokens`."""

from __future__ import annotations

from collections.abc import Iterator

import msgspec
from starlette.responses import Response

from shoal.llm.chat.reply import Reasoning, Text, ToolCall
from shoal.llm.completion import Completion
from shoal.serve.answer import named_event, new_id
from shoal.serve.apis.blocks import Block, BlocksAnswer
from shoal.serve.apis.messages_request import MessagesBody
from shoal.serve.bodies import Json, json_response, parse_body
from shoal.serve.errors import ApiError
from shoal.serve.service import Service

MAX_COUNTED_TOKENS = 1 << 20
"""`count_tokens` goes on past the context, since a client counts to learn how much it must leave out."""

_SIGNATURE = "unsigned"
"""Thinking is not verified when it comes back, but some clients drop a block that has no signature."""
_STOP_REASONS = {
    None: None,
    "end": "end_turn",
    "stop": "stop_sequence",
    "max_tokens": "max_tokens",
    "context": "model_context_window_exceeded",
}
_DELTAS = {
    Text: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    ToolCall: ("input_json_delta", "partial_json"),
}


def prepare(service: Service, data: bytearray) -> MessagesAnswer:
    body = parse_body(data, MessagesBody)
    prompt = service.generator.prompts.chat_prompt(body.chat())
    (completion,) = body.complete(service, [prompt], max_tokens=body.max_tokens, stop=body.stop_sequences)
    return MessagesAnswer(service.generator.name, completion, is_stream=body.stream)


async def count_tokens(service: Service, data: bytearray) -> Response:
    encoder = service.generator.prompts._replace(context=MAX_COUNTED_TOKENS)
    prompt = await service.in_worker(lambda: encoder.chat_prompt(parse_body(data, MessagesBody).chat()))
    return json_response({"input_tokens": len(prompt.tokens)})


class MessagesAnswer(BlocksAnswer):
    def __init__(self, model: str, completion: Completion, *, is_stream: bool) -> None:
        super().__init__(completion, is_stream=is_stream)
        self._header = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    def result(self) -> Json:
        content = list(map(_content, self.blocks))
        return {**self._header, "content": content, **self._stop(), "usage": self._usage()}

    def opening(self) -> Iterator[bytes]:
        yield named_event("message_start", message=self.result())

    def block_started(self, block: Block) -> Iterator[bytes]:
        yield named_event("content_block_start", index=block.index, content_block=_content(block))

    def block_grew(self, block: Block, text: str) -> Iterator[bytes]:
        kind, key = _DELTAS[type(block.first)]
        yield named_event("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def block_ended(self, block: Block, *, is_last: bool) -> Iterator[bytes]:
        if isinstance(block.first, Reasoning):
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield named_event("content_block_delta", index=block.index, delta=delta)
        yield named_event("content_block_stop", index=block.index)

    def closing(self) -> Iterator[bytes]:
        yield named_event("message_delta", delta=self._stop(), usage=self._usage())
        yield named_event("message_stop")

    def failure(self, error: ApiError) -> Iterator[bytes]:
        yield named_event("error", error=error.in_anthropic_form()["error"])

    def keep_alive(self) -> bytes:
        return named_event("ping")

    def _stop(self) -> Json:
        finish = self.completion.usage.finish
        has_calls = any(isinstance(block.first, ToolCall) for block in self.blocks)
        reason = "tool_use" if finish == "end" and has_calls else _STOP_REASONS[finish]
        return {"stop_reason": reason, "stop_sequence": self.completion.stop_string}

    def _usage(self) -> Json:
        """In this API, `input_tokens` leaves out the tokens that came from the cache."""
        usage = self.completion.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.generated_tokens,
        }


def _content(block: Block) -> Json:
    if isinstance(call := block.first, ToolCall):
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": _input(block.text)}
    if isinstance(block.first, Reasoning):
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.pieces else ""}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> Json:
    """A call's arguments as an object, which is empty if they have not begun or were cut short."""
    try:
        return msgspec.json.decode(arguments, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return {}
