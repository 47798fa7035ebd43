"""Tests the parser and the grammar of each format of tool calls, and of reasoning."""

import json

import jsonschema
import pytest
from chat_replies import HELLO, TURNS, Stage, function, make_tokenizer, schema_format, teaching

import shoal as sh
from shoal.llm.chat.reply import Text, ToolArguments, ToolCall, assistant_message

TOOLS = [function("get", ["city"], city={"type": "string"}, days={"type": "integer"}), function("get_time")]
GET, TIME = ("get", {"city": "São Paulo", "days": 2}), ("get_time", {})
ARGUMENTS = '{"city": "São Paulo", "days": 2}'
GET_JSON = f'{{"name": "get", "arguments": {ARGUMENTS}}}'
TIME_JSON = '{"name": "get_time", "arguments": {}}'
HERMES, XML = teaching("<tool_call>"), teaching("<function=", "<parameter=")
LLAMA = teaching("<|start_header_id|>", "ipython", '"parameters": ')
HARMONY = teaching("<|channel|>analysis<|message|>")
NEXT = "<|end|><|start|>assistant"

# Each format's template, and a reply that makes both calls, or the first if it can make only one.
FORMATS = {
    "hermes": (HERMES, f"<tool_call>\n{GET_JSON}\n</tool_call>\n<tool_call>\n{TIME_JSON}\n</tool_call>"),
    "xml": (
        XML,
        "<tool_call>\n<function=get>\n<parameter=city>\nSão Paulo\n</parameter>\n<parameter=days>\n2\n"
        "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=get_time>\n</function>\n</tool_call>",
    ),
    "llama": (LLAMA, f'{{"name": "get", "parameters": {ARGUMENTS}}}'),
    "old mistral": (teaching("[TOOL_CALLS]"), f"[TOOL_CALLS][{GET_JSON}, {TIME_JSON}]"),
    "mistral": (
        teaching("[TOOL_CALLS]", "[ARGS]", "[THINK]"),
        f"[TOOL_CALLS]get[ARGS]{ARGUMENTS}[TOOL_CALLS]get_time[ARGS]{{}}",
    ),
    "granite": (teaching("<|tool_call|>", "<|start_of_role|>"), f"<|tool_call|>[{GET_JSON}, {TIME_JSON}]"),
    "granite 3.1": (teaching("<|tool_call|>", "<|start_of_role|>"), f"<tool_call>[{GET_JSON}, {TIME_JSON}]"),
    "phi": (teaching("<|/tool|>"), f"<|tool_call|>[{GET_JSON}, {TIME_JSON}]<|/tool_call|>"),
    "gemma": (
        teaching("<|tool_call>", "<channel|>"),
        '<|tool_call>call:get{city:<|"|>São Paulo<|"|>,days:2}<tool_call|>'
        "<|tool_call>call:get_time{}<tool_call|>",
    ),
    "lfm": (
        teaching("<|tool_call_start|>", "</think>"),
        '<|tool_call_start|>[get(city="São Paulo", days=2), get_time()]<|tool_call_end|>',
    ),
    "olmo": (
        teaching("<function_calls>", "<functions>", "'environment'"),
        '<function_calls>get(city="São Paulo", days=2)\nget_time()</function_calls>',
    ),
    "harmony": (HARMONY, f"<|channel|>commentary to=functions.get <|constrain|>json<|message|>{ARGUMENTS}"),
}
each_format = pytest.mark.parametrize(("template", "reply"), FORMATS.values(), ids=FORMATS)

SHORT = {"type": "string", "maxLength": 3}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = {
    "flat": {
        "properties": {"a": {"enum": ["x", "it's"]}, "b": SHORT, "c": {"type": "boolean"}, "d": DIGIT},
        "required": ["b"],
    },
    "nested": {
        "properties": {
            "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
            "note": {"anyOf": [SHORT, {"type": "null"}]},
        },
        "$defs": {"point": {"type": "object", "properties": {"x": DIGIT}, "additionalProperties": False}},
    },
    "odd.keys": {"properties": {"first name": SHORT, 'a"=': DIGIT}, "required": ["first name", 'a"=']},
    "either": {"anyOf": [{"const": {"a": 1}}, {"const": {"b": "</s>"}}]},
    "nothing": {},
}
BOUNDED_TOOLS = [{"type": "function", "function": {"name": x, "parameters": y}} for x, y in SCHEMAS.items()]


def named(name):
    return {"type": "function", "function": {"name": name}}


@each_format
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("special_markers", [True, False])
def test_a_reply_in_each_format_is_allowed_and_parsed(template, reply, choice, special_markers):
    stage = Stage(template, make_tokenizer(special_markers))
    prompt = stage.prompt(tools=TOOLS, tool_choice=choice)
    assert stage.accepts(prompt, reply)
    assert stage.read(prompt, reply) == {"content": "", "calls": [GET, TIME][: 1 + ("get_time" in reply)]}
    assert stage.accepts(prompt, "Hello") == (choice == "auto" and template != HARMONY)


@each_format
def test_parallel_calls_can_be_turned_off(template, reply):
    stage = Stage(template)
    for choice in ("auto", "required"):
        prompt = stage.prompt(tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
        assert stage.accepts(prompt, reply) == ("get_time" not in reply)


@pytest.mark.parametrize("template", [TURNS, *(each for each, _ in FORMATS.values())], ids=["none", *FORMATS])
def test_random_tokens_make_valid_calls_when_one_is_required(template):
    stage = Stage(template)
    for seed, choice in enumerate([*map(named, SCHEMAS)] * 2 + ["required"] * 6):
        prompt = stage.prompt(tools=BOUNDED_TOOLS, tool_choice=choice)
        message = stage.message(prompt, stage.sample(prompt, seed, 600))
        assert message["content"] == "" and message["calls"]
        assert choice == "required" or [name for name, _ in message["calls"]] == [choice["function"]["name"]]
        for name, arguments in message["calls"]:
            jsonschema.validate(arguments, SCHEMAS[name])


@each_format
def test_only_a_strict_tool_is_held_to_its_schema_when_calling_is_optional(template, reply):
    stage, tool = Stage(template), function("get", city={"type": "string"}, days={"enum": [2, 3]})
    for strict in (False, True):
        tool["function"]["strict"] = strict
        prompt = stage.prompt(tools=[tool, TOOLS[1]])
        assert stage.accepts(prompt, reply) and stage.read(prompt, reply)["calls"][0] == GET
        assert stage.accepts(prompt, reply.replace("2", "7")) != strict


@each_format
def test_a_reply_is_a_call_or_an_answer_in_the_response_format(template, reply):
    stage, answer = Stage(template), '{"nothing": "<tool_call>"}'
    prompt = stage.prompt(tools=TOOLS, response_format={"type": "json_object"})
    assert stage.accepts(prompt, reply) and stage.read(prompt, reply)["calls"][0] == GET
    text = "<|channel|>final<|message|>" * (template == HARMONY) + answer
    assert stage.accepts(prompt, text) and stage.read(prompt, text) == {"content": answer}
    assert not stage.accepts(prompt, "Hello")


@each_format
def test_a_reply_that_is_cut_anywhere_gives_the_start_of_its_calls(template, reply):
    prompt = Stage(template).prompt(tools=TOOLS)
    for size in range(len(reply)):
        parser = prompt.new_parser()
        message = assistant_message(parser.feed(reply[:size]) + parser.finish())
        calls = [call["function"] for call in message.get("tool_calls", [])]
        for call, (name, arguments) in zip(calls, [GET, TIME]):
            assert call["name"] == name
            assert json.dumps(arguments, ensure_ascii=False).startswith(call["arguments"].split("Paulo")[0])
        assert message["content"] in reply
        assert calls or message["content"] == reply[:size] or template == HARMONY


@pytest.mark.parametrize("format", ["hermes", "xml", "gemma", "lfm", "harmony"])
def test_arguments_stream_before_the_call_ends(format):
    template, reply = FORMATS[format]
    call, arguments = Stage(template).prompt(tools=TOOLS).new_parser().feed(reply[: reply.index("Paulo")])
    assert call.name == "get" and len(call.id) == 9 and call.id.isalnum()
    assert arguments == ToolArguments('{"city": "São ')


def test_text_around_calls_is_kept_and_streams():
    stage = Stage(HERMES)
    prompt, reply = stage.prompt(tools=TOOLS), f"If a < b,\n\n<tool_call>{GET_JSON}</tool_call>\nDone. "
    assert stage.accepts(prompt, reply)
    assert stage.read(prompt, reply) == {"content": "If a < b,Done. ", "calls": [GET]}
    assert prompt.new_parser().feed("If a <tool") == [Text("If a")]


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        (HERMES, "See <tool_call> and </tool_call>."),
        (HERMES, 'A\n<tool_call>\n{"name": "other", "arguments": {}}\n</tool_call>'),
        (HERMES, "<tool_call>" * 300),
        (XML, "<tool_call>\n<function get>"),
        (LLAMA, ' {"name": "Ada", "parameters": {"a": 1}}'),
        (LLAMA, f'Like {{"name": "get", "parameters": {ARGUMENTS}}}'),
    ],
)
def test_markup_that_is_no_call_comes_back_as_text(template, reply):
    stage = Stage(template)
    prompt = stage.prompt(tools=TOOLS)
    assert stage.read(prompt, reply) == {"content": reply}
    assert stage.accepts(prompt, reply) == (template == LLAMA)


def test_a_call_that_breaks_off_in_its_arguments_also_comes_back_as_text():
    parser, reply = (
        Stage(HERMES).prompt(tools=TOOLS).new_parser(),
        '<tool_call>{"name": "get", "arguments": {"a": b}}',
    )
    parts = parser.feed(reply) + parser.finish()
    assert isinstance(parts[0], ToolCall) and assistant_message(parts)["content"] == reply


def test_no_call_is_offered_or_parsed_when_the_choice_is_none():
    stage, reply = Stage(HERMES, make_tokenizer(False)), FORMATS["hermes"][1]
    prompt = stage.prompt(tools=TOOLS, tool_choice="none")
    assert prompt.tokens == stage.prompt().tokens and prompt.new_constraint(None) is None
    assert stage.read(prompt, reply) == {"content": reply}


@pytest.mark.parametrize(
    "arguments",
    [
        {"a": "it's", "b": 'say "hi"\n\\ \x01é😀', "c": "", "d": "x, y)"},
        {"a": [True, None, -1.5e-07, "x"], "b": {"k": {"l": []}}},
    ],
)
def test_python_literals_are_read_as_python_reads_them(arguments):
    stage = Stage(FORMATS["lfm"][0])
    prompt, text = stage.prompt(tools=TOOLS), ", ".join(f"{key}={x!r}" for key, x in arguments.items())
    reply = f"<|tool_call_start|>[get({text})]<|tool_call_end|>"
    assert stage.accepts(prompt, reply) and stage.read(prompt, reply)["calls"] == [("get", arguments)]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string", "format": "date"}, '"1"', '"1"'),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({}, '[1, {"a": 2}]', [1, {"a": 2}]),
        ({"type": "string"}, "\n  a\n", "\n  a\n"),
    ],
)
def test_the_schema_decides_the_type_of_an_xml_value(schema, text, value):
    stage = Stage(XML)
    reply = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert stage.read(stage.prompt(tools=[function("f", x=schema)]), reply)["calls"] == [("f", {"x": value})]


REASONING = {
    "think": (teaching("</think>"), "<think>\nHm, <tool_call>?\n</think>\n\n"),
    "opened": (TURNS + "<think>\n", "Hm, <tool_call>?\n</think>\n\n"),
    "mistral": (teaching("[THINK]"), "[THINK]Hm, <tool_call>?[/THINK]"),
    "gemma": (teaching("<channel|>"), "<|channel>thought\nHm, <tool_call>?\n<channel|>"),
    "harmony": (HARMONY, f"<|channel|>analysis<|message|>Hm, <tool_call>?{NEXT}<|channel|>final<|message|>"),
}


@pytest.mark.parametrize(("template", "thought"), REASONING.values(), ids=REASONING)
@pytest.mark.parametrize(
    "fields", [{}, {"tools": TOOLS}, {"response_format": schema_format(DIGIT)}, {"grammar": 'root ::= "7"'}]
)
def test_reasoning_comes_before_any_answer(template, thought, fields):
    stage = Stage(template)
    prompt, thought = stage.prompt(**fields), thought if fields else thought.replace("<tool_call>", "so")
    expected = {"reasoning_content": "Hm, <tool_call>?" if fields else "Hm, so?", "content": "7"}
    assert stage.read(prompt, thought + "7") == expected
    assert not fields or stage.accepts(prompt, thought + "7")


def test_reasoning_is_not_allowed_once_the_template_has_closed_it():
    stage = Stage(TURNS + "<think>\n\n</think>\n\n")
    prompt = stage.prompt(response_format=schema_format(DIGIT))
    assert stage.accepts(prompt, "7") and not stage.accepts(prompt, "<think>a</think>7")


@pytest.mark.parametrize("template", [TURNS + "<think>\n", HARMONY])
def test_endless_reasoning_is_closed_in_time_for_the_answer(template):
    stage = Stage(template, make_tokenizer(False))
    prompt = stage.prompt(response_format=schema_format(DIGIT))
    messages = [stage.message(prompt, stage.sample(prompt, seed, 200)) for seed in range(6)]
    assert all(message["content"].isdigit() for message in messages)
    assert any("reasoning_content" in message for message in messages)


def test_a_plain_reply_is_text_and_its_raw_form_has_no_special_tokens():
    stage = Stage(teaching("[THINK]"))
    prompt = stage.prompt()
    assert stage.read(prompt, " \n[THIN a [THINK] \n") == {"content": " \n[THIN a [THINK] \n"}
    assert prompt.new_parser().raw_text("[THINK]a[/THINK]b") == "ab"


def test_harmony_has_text_beside_a_call():
    stage = Stage(HARMONY)
    reply = f"<|channel|>analysis<|message|>Hm{NEXT}<|channel|>commentary<|message|>Wait{NEXT}"
    prompt, reply = stage.prompt(tools=TOOLS), reply + FORMATS["harmony"][1]
    assert stage.accepts(prompt, reply)
    assert stage.read(prompt, reply) == {"reasoning_content": "Hm", "content": "Wait", "calls": [GET]}


UNSUPPORTED = function("g", a={"not": {"type": "string"}})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": "f"}, "tools must be a list"),
        ({"tools": [3]}, r"tools\[0\] must be an object"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\].type is 'web_search'"),
        ({"tools": [{"type": "function"}]}, r"tools\[0\].function must be an object, and it is missing"),
        ({"tools": [function('a"b')]}, r"tools\[0\].function.name must be 1 to 128 letters"),
        (
            {"tools": [{"function": {"name": "f", "parameters": {"type": "array"}}}]},
            "parameters.type must be",
        ),
        ({"tools": TOOLS * 2}, "two functions named 'get'"),
        ({"tools": TOOLS * 300}, "600 entries, and the limit is 512"),
        ({"tools": [len]}, "tools must be made of JSON"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": named("put")}, "'put', which is not in tools"),
        ({"tools": TOOLS, "parallel_tool_calls": "no"}, "parallel_tool_calls must be true or false"),
        (
            {"tools": [*TOOLS, UNSUPPORTED], "tool_choice": "required"},
            r"tools\[2\].function.parameters .*not",
        ),
    ],
)
def test_bad_tools_are_refused_by_name(fields, message):
    with pytest.raises(sh.ShoalError, match=message):
        Stage(XML).prompt(HELLO, **fields)


def test_a_schema_that_cannot_be_enforced_may_still_be_offered():
    stage = Stage(HERMES)
    reply = '<tool_call>{"name": "g", "arguments": {"a": 1}}</tool_call>'
    assert stage.accepts(stage.prompt(tools=[UNSUPPORTED]), reply)
