"""Tests that a response format or a grammar holds a reply, and that a bad one is refused safely."""

import gc
import json
import re
import subprocess
import sys
import weakref

import jsonschema
import numpy as np
import pytest
import tiny_language_models as tiny
from chat_replies import HELLO, Stage, function, make_tokenizer, schema_format

import shoal as sh
from shoal import llm
from shoal.llm.tokenizer import from_gguf

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 2, "maxLength": 4},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["é", "the dog", None]}, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}


def sentence_piece():
    tokens = [*tiny.SENTENCE_PIECE_BASE, *'▁{}":abn', "▁{", '▁{"', '":', "▁a", "na", '▁"']
    types = np.array([2, 3, 3, *[6] * 256, *[1] * (len(tokens) - 259)])
    keys = {"model": "llama", "tokens": tokens, "token_type": types, "bos_token_id": 1, "eos_token_id": 2}
    return Stage(tokenizer=from_gguf.from_metadata({f"tokenizer.ggml.{k}": x for k, x in keys.items()}))


STAGES = {"byte-level": Stage, "SentencePiece": sentence_piece}


@pytest.mark.parametrize("make_stage", STAGES.values(), ids=STAGES)
def test_random_tokens_match_the_schema_with_little_white_space(make_stage):
    stage = make_stage()
    prompt = stage.prompt(response_format=schema_format(PERSON))
    for seed in range(20):
        text = stage.message(prompt, stage.sample(prompt, seed))["content"]
        jsonschema.validate(json.loads(text), PERSON)
        assert not re.search(r"^\s|\s\s", re.sub(r'"(\\.|[^"\\])*"', '""', text))


@pytest.mark.parametrize("make_stage", STAGES.values(), ids=STAGES)
@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('start: " a" NUMBER ("," NUMBER)~0..2\nNUMBER: /[0-9]{2}/', r" a\d\d(,\d\d){0,2}"),
        ('root ::= ("yes" | "a") mark{1,2}\nmark ::= [!?é]', "(yes|a)[!?é]{1,2}"),
    ],
)
def test_random_tokens_match_a_grammar_in_a_chat_and_in_a_text(make_stage, grammar, pattern):
    stage = make_stage()
    for prompt in (stage.prompt(grammar=grammar), stage.encoder.text_prompt([0], grammar=grammar)):
        for seed in range(5):
            assert re.fullmatch(pattern, stage.message(prompt, stage.sample(prompt, seed))["content"])


@pytest.mark.parametrize("make_stage", STAGES.values(), ids=STAGES)
def test_forced_text_is_drafted(make_stage):
    stage = make_stage()
    constraint = stage.encoder.text_prompt([0], schema_format(PERSON)).new_constraint(None)
    draft = constraint.forced()
    assert b"".join(map(stage.tokenizer.piece, draft)).startswith(b'{"name')
    for token in draft:
        assert constraint.allowed()[token]
        constraint.accept(token)


def test_stop_tokens_are_allowed_only_at_an_end_and_textless_tokens_never():
    stage = Stage(tokenizer=make_tokenizer.__wrapped__(False), stop_ids=[1, tiny.VOCABULARY + 2])
    constraint = stage.prompt(grammar="start: /.+/").new_constraint(None)
    textless = [0, 1, *range(tiny.VOCABULARY, tiny.VOCABULARY + 5)]
    assert constraint.allowed().shape == (tiny.VOCABULARY + 5,) and not constraint.allowed()[textless].any()
    constraint.accept(*stage.ids("a"))
    assert [token for token in textless if constraint.allowed()[token]] == [1, tiny.VOCABULARY + 2]
    with pytest.raises(sh.ShoalError, match="the reply cannot follow its grammar"):
        constraint.accept(*stage.ids("\n"))


def test_json_object_is_any_object_and_text_is_unconstrained():
    stage = Stage()
    prompt = stage.prompt(response_format={"type": "json_object"})
    assert stage.accepts(prompt, '{"a": [1, {"b":null}]}')
    assert not any(stage.accepts(prompt, text) for text in ("[]", '{"a":  1}', "{}\n", '{"a": 1'))
    assert stage.prompt(response_format={"type": "text"}).new_constraint(None) is None


def nested(depth, schema=None):
    schema = schema or {"type": "integer"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def chain_of_references(length, depth):
    definitions = {f"a{i}": nested(depth, {"$ref": f"#/$defs/a{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/a0", "$defs": definitions | {f"a{length}": {}}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "strung"}, "strung"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "format": "shoe-size"}, "shoe-size"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "nsatisfiable"),
        ({"$ref": "http://127.0.0.1:9/schema.json"}, "127.0.0.1:9/schema.json"),
        ({"$ref": "#"}, "cannot be used"),
        ({"const": float("nan")}, "is not JSON"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"const": "a" * 300_000}, "the limit is 262144"),
        (nested(5000), "deeper than the limit of 50"),
        (chain_of_references(150, 40), "too long a chain"),
        ({"type": "object", "required": list(map(str, range(20000)))}, "too long a chain"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_schema_is_refused(schema, message):
    with pytest.raises(sh.ShoalError, match=f"^response_format.*{message}"):
        Stage().prompt(response_format=schema_format(schema))


def test_a_large_or_recursive_schema_is_taken():
    stage, tree = Stage(), {"type": "array", "items": {"$ref": "#"}}
    assert stage.accepts(stage.prompt(response_format=schema_format(tree)), "[[], [[]]]")
    assert stage.accepts(stage.prompt(response_format=schema_format(chain_of_references(30, 2))), "[[[]]]")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"response_format": "json"}, "response_format must be an object"),
        ({"response_format": {"type": "xml"}}, "response_format.type must be"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema must be an object"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "has no member 'schema'"),
        ({"response_format": {"type": "json_object"}, "grammar": "start: /a/"}, "not both"),
        ({"grammar": 3}, "grammar must be text"),
        ({"grammar": ""}, "not valid GBNF"),
        ({"grammar": "root ::= " + "(" * 5000}, "not valid GBNF"),
        ({"grammar": "start: other"}, "grammar cannot be used.*other"),
        ({"grammar": 'start: "\ud800"'}, "grammar cannot be used"),
        ({"grammar": "start[temperature=2]: /a/"}, "temperature"),
        ({"grammar": "start: /a/" * 7000}, "the limit is 65536"),
        ({"grammar": "start: A\nA: " + '"a"?' * 16000}, "compiling it takes longer than the limit of 2 s"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_format_or_grammar_is_refused(fields, message):
    with pytest.raises(sh.ShoalError, match=message):
        Stage().encoder.text_prompt([0], **fields)


def test_a_model_follows_a_schema_and_makes_a_required_call(folder):
    tiny.edit_json(folder / "config.json", max_position_embeddings=1024)
    model, format = llm.load(folder, "reference"), schema_format(PERSON)
    for method, prompt in [(model.chat, HELLO), (model.generate, "the")]:
        jsonschema.validate(json.loads("".join(method(prompt, response_format=format))), PERSON)
        assert model.usage.finish == "end"
    tool = function("f", ["a"], a={"type": "boolean"})
    (call,) = model.chat(HELLO, tools=[tool], tool_choice="required").message["tool_calls"]
    assert json.loads(call["function"]["arguments"]) in ({"a": True}, {"a": False})


def test_a_vocabulary_is_freed_with_its_tokenizer():
    gc.disable()
    try:
        stage = Stage(tokenizer=make_tokenizer.__wrapped__())
        constraint = stage.prompt(response_format={"type": "json_object"}).new_constraint(None)
        references = [weakref.ref(constraint._vocabulary), weakref.ref(constraint._vocabulary.encode)]
        del stage, constraint
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


def test_a_plain_chat_does_not_import_llguidance(saved):
    script = (
        "import sys; from shoal import llm;"
        f"list(llm.load({str(saved)!r}, 'reference').chat({HELLO}, max_tokens=1));"
        "sys.exit('llguidance' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
