"""A request to OpenAI's `/v1/responses`, and its translation to a `Chat`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal

import msgspec

from shoal.llm.prompts import Chat
from shoal.serve.apis import conversation
from shoal.serve.bodies import Json
from shoal.serve.errors import ApiError, unsupported
from shoal.serve.options import Count, Effort, GenerationBody, TopLogprobs, template_args

_STATELESS = "the server stores nothing, so send the whole conversation in input"


class _Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Item(msgspec.Struct):
    """An input item of any type, with the fields of those that are supported."""

    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str = ""
    namespace: str | None = None
    name: str | None = None
    arguments: str = "{}"
    output: str | list[_Part] | None = None


class _Tool(msgspec.Struct, omit_defaults=True):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    tools: list[_Tool] = msgspec.field(default_factory=list)
    """The functions of a namespace."""


class _ToolChoice(msgspec.Struct, omit_defaults=True):
    type: str
    name: str = ""
    mode: Literal["auto", "required"] | None = None
    tools: list[Json] | None = None


class _Reasoning(msgspec.Struct):
    effort: Effort | None = None


class _Text(msgspec.Struct):
    format: Json | None = None
    verbosity: str | None = None


class ResponsesBody(GenerationBody, kw_only=True):
    ignored: ClassVar[set[str]] = GenerationBody.ignored | {
        *("stream_options", "max_tool_calls", "storage_routing", "access_programs")
    }
    neutral: ClassVar[Json] = GenerationBody.neutral | {
        "background": False,
        "truncation": "disabled",
        "context_management": [],
    }

    input: str | list[_Item]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[_Tool] = msgspec.field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    text: _Text = msgspec.field(default_factory=_Text)
    include: list[str] = msgspec.field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    metadata: dict[str, str] = msgspec.field(default_factory=dict)
    chat_template_kwargs: Json | None = None
    previous_response_id: str | None = None
    conversation: str | Json | None = None

    def chat(self) -> Chat:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name):
                raise unsupported(name, _STATELESS)
        if self.text.verbosity not in (None, "medium"):
            raise unsupported("text.verbosity", 'leave it out, or give "medium"')
        items = [_Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages += [_message(item, f"input[{index}]") for index, item in enumerate(items)]
        tools, choice = self._offered_tools()
        return Chat(
            conversation.merge_turns(messages),
            tools or None,
            choice,
            self.parallel_tool_calls,
            _response_format(self.text.format),
            self.grammar or None,
            template_args(self.chat_template_kwargs, self.reasoning.effort),
        )

    def functions(self) -> Iterator[tuple[str | None, _Tool]]:
        """Each function, with the namespace that holds it, if any."""
        for index, tool in enumerate(self.tools):
            namespace = tool.name if tool.type == "namespace" else None
            for each in [tool] if namespace is None else tool.tools:
                if each.type != "function":
                    raise unsupported(f"tools[{index}]", f"it is a {each.type!r} tool, and not a function")
                yield namespace, each

    def _offered_tools(self) -> tuple[list[Json], str | Json]:
        """The tools that the model may call, and the choice among them."""
        choice, functions = self.tool_choice, list(self.functions())
        if not isinstance(choice, str) and choice.type == "allowed_tools":
            allowed = {str(each.get("name")) for each in choice.tools or ()}
            choice, functions = choice.mode or "auto", [x for x in functions if x[1].name in allowed]
        if not isinstance(choice, str) and choice.type != "function":
            raise unsupported("tool_choice", f"it names a {choice.type!r} tool, and not a function")
        tools = [
            conversation.function_tool(qualified_name(space, x.name), x.description, x.parameters, x.strict)
            for space, x in functions
        ]
        return tools, choice if isinstance(choice, str) else conversation.named_choice(choice.name)


def qualified_name(namespace: str | None, name: str) -> str:
    """The name under which the model sees a function."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _message(item: _Item, place: str) -> Json:
    match item.type:
        case "message":
            if item.role is None or item.content is None:
                raise ApiError(f"{place} is a message, which needs a role and content", param=place)
            role = "system" if item.role == "developer" else item.role
            return {"role": role, "content": _text(item.content, f"{place}.content")}
        case "reasoning":
            return conversation.reasoning_message(_text(item.content or item.summary, f"{place}.content"))
        case "function_call":
            name = qualified_name(item.namespace, item.name or "")
            return conversation.call_message(item.call_id, name, item.arguments)
        case "function_call_output":
            return conversation.result_message(item.call_id, _text(item.output, f"{place}.output"))
        case "item_reference":
            raise unsupported(place, f"it is an item_reference, and {_STATELESS}")
    raise unsupported(place, f"the server does not know items of type {item.type!r}")


def _text(content: str | Sequence[_Part] | None, place: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for index, part in enumerate(content):
        if (text := part.refusal if part.text is None else part.text) is None:
            raise unsupported(f"{place}[{index}]", f"a part of type {part.type!r} has no text to read")
        texts.append(text)
    return "\n".join(texts)


def _response_format(format: Json | None) -> Json | None:
    if format is None or format.get("type") != "json_schema":
        return format
    return {"type": "json_schema", "json_schema": {key: x for key, x in format.items() if key != "type"}}
