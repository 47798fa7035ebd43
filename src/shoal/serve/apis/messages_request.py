"""A request to Anthropic's `/v1/messages`, and its translation to a `Chat`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal

import msgspec

from shoal.llm.prompts import Chat
from shoal.serve.apis import conversation
from shoal.serve.bodies import Json, json_text
from shoal.serve.errors import ApiError, unsupported
from shoal.serve.options import Count, Effort, GenerationBody, StopStrings, template_args

_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: ?\w+=[^;\n]*;)*\s*")
"""Claude Code begins its system prompt with this. It changes each time, which would defeat the prefix
cache."""


class _Block(msgspec.Struct):
    """A block of any type, with the fields of those that are supported."""

    type: str
    text: str | None = None
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = msgspec.field(default_factory=dict)
    tool_use_id: str = ""
    content: str | list[_Block] | Json | None = None
    is_error: bool | None = None
    source: Json | str | None = None


class _Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(msgspec.Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"


class _Format(msgspec.Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(msgspec.Struct):
    effort: Effort | None = None
    format: _Format | None = None


class MessagesBody(GenerationBody, kw_only=True):
    ignored: ClassVar[set[str]] = GenerationBody.ignored | {
        *("context_management", "diagnostics", "inference_geo", "speed", "anthropic_version", "betas")
    }
    neutral: ClassVar[Json] = GenerationBody.neutral | {"mcp_servers": []}

    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    system: str | list[_Block] = ""
    max_tokens: Count | None = None
    stop_sequences: StopStrings | None = None
    tools: list[_Tool] = msgspec.field(default_factory=list)
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _Thinking = msgspec.field(default_factory=_Thinking)
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    output_format: _Format | None = None
    chat_template_kwargs: Json | None = None

    def chat(self) -> Chat:
        """A last message of the assistant's is a prefill, which the reply continues."""
        system = _BILLING_HEADER.sub("", _text(self.system, "system"))
        messages = [{"role": "system", "content": system}] if system else []
        for index, turn in enumerate(self.messages):
            messages += _translate(turn, f"messages[{index}].content")
        messages = conversation.merge_turns(messages)
        if messages[-1] == {"role": "assistant", "content": ""}:
            messages.pop()
        format = self.output_config.format or self.output_format
        thinks = self.thinking.type != "disabled"
        return Chat(
            messages,
            [_tool(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)] or None,
            _tool_choice(self.tool_choice),
            not self.tool_choice.disable_parallel_tool_use,
            {"type": "json_schema", "json_schema": {"schema": format.schema}} if format else None,
            self.grammar or None,
            template_args(self.chat_template_kwargs, self.output_config.effort, thinks),
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
        )


def _translate(turn: _Message, place: str) -> Iterator[Json]:
    """One message in OpenAI's form for each block."""
    if isinstance(turn.content, str) or not turn.content:
        yield {"role": turn.role, "content": turn.content or ""}
        return
    for index, block in enumerate(turn.content):
        match turn.role, block.type:
            case "user", "tool_result":
                result = _text(block.content, f"{place}[{index}].content")
                yield conversation.result_message(
                    block.tool_use_id, "Error: " * bool(block.is_error) + result
                )
            case "assistant", "tool_use":
                yield conversation.call_message(block.id, block.name, json_text(block.input))
            case "assistant", "thinking" | "redacted_thinking":
                yield conversation.reasoning_message(block.thinking)
            case _:
                yield {"role": turn.role, "content": _block_text(block, f"{place}[{index}]")}


def _text(content: str | Sequence[_Block] | Json | None, place: str) -> str:
    if isinstance(content, dict):
        raise ApiError(f"{place} must be text or a list of blocks", param=place)
    if content is None or isinstance(content, str):
        return content or ""
    return "\n\n".join(_block_text(block, f"{place}[{index}]") for index, block in enumerate(content))


def _block_text(block: _Block, place: str) -> str:
    if block.type == "text":
        if block.text is None:
            raise ApiError(f"{place} has no text", param=place)
        return block.text
    source = block.source if block.type == "document" and isinstance(block.source, dict) else {}
    if source.get("type") == "text" and isinstance(text := source.get("data"), str):
        return text
    raise unsupported(place, f"a block of type {block.type!r} cannot be read here, where text can")


def _tool(tool: _Tool, place: str) -> Json:
    if tool.type not in (None, "custom"):
        raise unsupported(place, f"the server has no built-in tools such as {tool.type!r}")
    return conversation.function_tool(tool.name, tool.description, tool.input_schema, tool.strict)


def _tool_choice(choice: _ToolChoice) -> str | Json:
    if choice.type == "tool":
        return conversation.named_choice(choice.name)
    return "required" if choice.type == "any" else choice.type
