"""Tests what chat templates receive: tools, earlier calls, content parts, roles, variables and a prefill."""

import json

import pytest
import tiny_language_models as tiny
import transformers
from chat_replies import HELLO, NAMED, TURNS, Stage, function, make_tokenizer, teaching

import shoal as sh

TOOL = function("get", city={"type": "string"})
PARTS = [{"type": "text", "text": text} for text in ("one ", "two", "three")]
NATIVE = (
    "{{ tools | tojson }}{{ mood }}{% for m in messages %}<{{ m.role }}>"
    "{% if m.content is string %}{{ m.content | trim }}"
    "{% else %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endif %}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}{% endfor %}</>{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)


def round_trip(*cities, encode=json.dumps):
    functions = [{"name": "get", "arguments": encode({"city": city})} for city in cities]
    calls = [{"id": f"call_{i}", "type": "function", "function": each} for i, each in enumerate(functions)]
    results = [{"role": "tool", "tool_call_id": f"call_{i}", "content": f"{i}°"} for i in range(len(calls))]
    return [*HELLO, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def their_ids(template, messages, **options):
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=tiny.make_tokenizer(), **NAMED)
    return theirs.apply_chat_template(messages, chat_template=template, return_dict=False, **options)


def test_ids_are_those_of_transformers_where_the_template_handles_everything():
    stage, last = Stage(NATIVE, make_tokenizer(False)), {"role": "user", "content": PARTS}
    messages = [*round_trip("Oslo", "Köln", encode=dict), last]
    expected = their_ids(NATIVE, messages, tools=[TOOL], mood="calm", add_generation_prompt=True)
    for given in (messages, [*round_trip("Oslo", "Köln"), last]):
        assert stage.prompt(given, tools=[TOOL], template_args={"mood": "calm"}).tokens == expected


@pytest.mark.parametrize("template", [NATIVE, NATIVE.replace(" | trim", "")])
@pytest.mark.parametrize("content", ["It is ", PARTS])
def test_a_final_message_is_continued_as_in_transformers(template, content):
    messages = [*HELLO, {"role": "assistant", "content": content}]
    prompt = Stage(template, make_tokenizer(False)).prompt(messages, continue_final_message=True)
    assert prompt.tokens == their_ids(template, messages, continue_final_message=True) and not prompt.is_chat


@pytest.mark.parametrize(
    ("prefill", "expected"),
    [("<think>So", {"reasoning_content": "a", "content": "b"}), ("So", {"content": "a</think>b"})],
)
def test_a_prefill_may_open_the_reasoning(prefill, expected):
    stage = Stage()
    prompt = stage.prompt([*HELLO, {"role": "assistant", "content": prefill}], continue_final_message=True)
    assert stage.read(prompt, "a</think>b") == expected


def test_parts_are_joined_for_a_template_that_takes_only_text():
    assert Stage().text([{"role": "user", "content": PARTS}]) == "<user>one two\nthree<assistant>"


def test_a_template_without_tools_gets_them_and_the_earlier_calls_as_text():
    text = Stage().text(
        [{"role": "system", "content": "Be brief."}, *round_trip("Oslo", "Köln")], tools=[TOOL]
    )
    assert text.startswith("<system>Be brief.\n\nYou can call") and json.dumps(TOOL["function"]) in text
    assert text.endswith(
        '<assistant><tool_call>\n{"name": "get", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "get", "arguments": {"city": "Köln"}}\n</tool_call>'
        "<user>Here is the result of get:\n0°\n\nHere is the result of get:\n1°\n\n"
        "Now answer my question.<assistant>"
    )


def test_a_template_without_a_system_role_gets_the_tools_in_the_first_message():
    text = Stage("{{ raise_exception('no') if messages[0].role == 'system' }}" + TURNS).text(tools=[TOOL])
    assert text.startswith("<user>You can call") and text.endswith("\n\nHello<assistant>")


def test_granite_gets_calls_in_its_own_format_and_results_in_its_own_role():
    assert Stage(teaching("<|tool_call|>", "<|start_of_role|>")).text(round_trip("Oslo")) == (
        '<user>Hello<assistant><|tool_call|>[{"name": "get", "arguments": {"city": "Oslo"}}]'
        "<tool_response>0°<assistant>"
    )


def test_phi_gets_the_tools_in_its_system_message():
    text = Stage("{{ messages[0].content }}<|tool|>{{ messages[0].tools }}<|/tool|>").text(tools=[TOOL])
    assert text.endswith(f"some tools.<|tool|>{json.dumps([TOOL['function']])}<|/tool|>")


def test_parallel_calls_are_split_for_a_template_that_shows_only_one():
    template = "{% for m in messages %}{{ m.tool_calls[0].function.arguments.values() | join if m.tool_calls"
    text = Stage(template + " else m.content }};{% endfor %}").text(round_trip("Oslo", "Köln"))
    assert text == "Hello;Oslo;0°;Köln;1°;"


def test_ids_have_nine_characters_for_mistral_and_still_match():
    template = "{# [TOOL_CALLS] #}{% for m in messages %}{{ m | tojson }}\n{% endfor %}"
    _, calls, *results = map(json.loads, Stage(template).text(round_trip("Oslo", "Köln")).splitlines())
    ids = [call["id"] for call in calls["tool_calls"]]
    assert ids == [result["tool_call_id"] for result in results] and ids[0] != ids[1]
    assert all(len(each) == 9 and each.isalnum() for each in ids)


def test_the_developer_role_is_the_system_role_unless_the_template_has_it():
    messages = [{"role": "developer", "content": "A"}, *HELLO, {"role": "developer", "content": "B"}]
    assert Stage().text(messages) == "<system>A<user>Hello<system>B<assistant>"
    assert Stage(teaching("'developer'")).text(messages[:2]) == "<developer>A<user>Hello<assistant>"
    only_first = TURNS.replace("messages %}", "messages %}{{ 1 / 0 if m.role == 'system' and loop.index0 }}")
    assert Stage(only_first).text(messages) == "<system>A\n\nB<user>Hello<assistant>"


def with_call(**function):
    return [{"role": "assistant", "content": None, "tool_calls": [{"function": function}]}]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": []}, "messages must be a list"),
        ({"messages": [{"content": "a"}]}, r"messages\[0\] has no role"),
        ({"messages": [*HELLO, {"role": "user"}]}, r"messages\[1\].content is missing"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "template lacks: .'wizard'"),
        *(
            (
                {"messages": [{"role": "user", "content": [*PARTS, {"type": kind}]}]},
                rf"content\[3\].*'{kind}'",
            )
            for kind in ("image_url", "input_audio", "file")
        ),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, r"content\[0\].text must be text"),
        ({"messages": [{"role": "assistant", "tool_calls": "f"}]}, "tool_calls must be a list"),
        ({"messages": with_call(arguments="{}")}, r"tool_calls\[0\].function.name must be text"),
        ({"messages": with_call(name="f", arguments="{")}, "arguments is not JSON"),
        ({"messages": with_call(name="f", arguments="[" * 99999)}, "arguments is not JSON"),
        ({"messages": with_call(name="f", arguments="[1]")}, "arguments must be a JSON object"),
        ({"template_args": [1]}, "chat_template_kwargs. must be an object"),
        *(({"template_args": {name: 1}}, f"may not set '{name}'") for name in ("messages", "tools", "range")),
        ({"continue_final_message": True}, "needs a last message from the assistant"),
        (
            {
                "messages": [{"role": "assistant", "content": "{"}],
                "continue_final_message": True,
                "response_format": {"type": "json_object"},
            },
            "cannot be combined with response_format",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_chat_is_refused_by_name(fields, message):
    with pytest.raises(sh.ShoalError, match=message):
        Stage(TURNS.replace("messages %}", "messages if m.role in ['user', 'assistant'] %}")).prompt(**fields)
