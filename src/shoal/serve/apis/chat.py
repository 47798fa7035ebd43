"""OpenAI's `/v1/chat/completions`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import ClassVar

from shoal.llm.chat.reply import Reasoning, ReplyPart, Text, ToolCall, assistant_message
from shoal.llm.completion import Completion, Delta
from shoal.llm.prompts import Chat
from shoal.serve.apis.choices import FINISH_REASONS, ChoicesAnswer, ChoicesBody
from shoal.serve.bodies import Json, parse_body
from shoal.serve.errors import ApiError, unsupported
from shoal.serve.logprobs import logprob_entries
from shoal.serve.options import Count, Effort, TopLogprobs, template_args
from shoal.serve.service import Service


class ChatBody(ChoicesBody, kw_only=True):
    ignored: ClassVar[set[str]] = ChoicesBody.ignored | {"prediction"}
    neutral: ClassVar[Json] = ChoicesBody.neutral | {
        "modalities": ["text"],
        "verbosity": "medium",
        "functions": [],
        "function_call": "none",
        "echo": False,
        "best_of": 1,
    }

    messages: list[Json]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[Json] | None = None
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True


def prepare(service: Service, data: bytearray) -> ChatAnswer:
    body = parse_body(data, ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
    if not body.add_generation_prompt and not body.continue_final_message:
        raise unsupported("add_generation_prompt", "it may be false only with continue_final_message")
    chat = Chat(
        body.messages,
        body.tools or None,
        body.tool_choice,
        body.parallel_tool_calls,
        body.response_format,
        body.grammar or None,
        template_args(body.chat_template_kwargs, body.reasoning_effort),
        body.continue_final_message,
    )
    completions = body.complete(
        service,
        [service.generator.prompts.chat_prompt(chat)],
        body.n,
        max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        stop=body.stop,
        logprobs=body.top_logprobs if body.logprobs else None,
    )
    return ChatAnswer(service, body, completions)


class ChatAnswer(ChoicesAnswer):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody, completions: Sequence[Completion]) -> None:
        super().__init__(service, body, completions)
        self._has_logprobs = body.logprobs
        self._calls: dict[int, int] = {}
        """The number of tool calls so far, for each choice that has begun."""

    def whole_choice(self, index: int, deltas: list[Delta]) -> Json:
        message = assistant_message(part for delta in deltas for part in delta.parts)
        self._calls[index] = len(message.get("tool_calls", ()))
        if self._calls[index]:
            message["content"] = message["content"] or None
        if "reasoning_content" in message:
            message["reasoning"] = message["reasoning_content"]
        logprobs, reason = self._logprobs(deltas), self._finish_reason(index)
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": reason}

    def choice_chunks(self, index: int, deltas: list[Delta]) -> Iterator[Json]:
        def chunk(delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
            return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

        if index not in self._calls:
            self._calls[index] = 0
            yield chunk({"role": "assistant", "content": ""})
        for delta in deltas:
            logprobs = self._logprobs([delta]) if delta.token else None
            for part in delta.parts or ([Text("")] if logprobs else []):
                yield chunk(self._message_delta(index, part), logprobs)
                logprobs = None
        if reason := self._finish_reason(index):
            yield chunk({}, reason=reason)

    def _message_delta(self, index: int, part: ReplyPart) -> Json:
        if isinstance(part, Text):
            return {"content": part.text}
        if isinstance(part, Reasoning):
            return {"reasoning_content": part.text, "reasoning": part.text}
        if isinstance(part, ToolCall):
            self._calls[index] += 1
            call = {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": ""}}
        else:
            call = {"function": {"arguments": part.text}}
        return {"tool_calls": [{"index": self._calls[index] - 1, **call}]}

    def _logprobs(self, deltas: list[Delta]) -> Json | None:
        return {"content": logprob_entries(self.tokenizer, deltas)} if self._has_logprobs else None

    def _finish_reason(self, index: int) -> str | None:
        finish = self.completions[index].usage.finish
        return "tool_calls" if finish == "end" and self._calls[index] else FINISH_REASONS[finish]
