"""Drives a prompt's constraint and parser without a model: with a given reply, or with random tokens."""

import functools
import json
import types

import numpy as np
import tiny_language_models as tiny

from shoal.llm.chat import formats
from shoal.llm.chat.reply import assistant_message
from shoal.llm.checkpoint import ModelCheckpoint
from shoal.llm.prompts import Chat, PromptEncoder
from shoal.llm.tokenizer.base import Tokenizer
from shoal.llm.tokenizer.detokenizer import Detokenizer

CONTEXT = 1 << 16
HELLO = [{"role": "user", "content": "Hello"}]
NAMED = {"bos_token": tiny.START, "eos_token": tiny.END}
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"


def function(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def teaching(*texts):
    """A template that mentions some markers, as one does whose model was trained to write them."""
    return f"{{# {' '.join(texts)} #}}{TURNS}"


@functools.cache
def make_tokenizer(special_markers=True):
    inner = tiny.make_tokenizer()
    if special_markers:
        inner.add_special_tokens(sorted(formats.ALL_MARKERS))
    return Tokenizer(inner, [0], NAMED, bos_in_chat=False)


class Stage:
    """A chat template and a tokenizer, for a model with a few more tokens than the tokenizer."""

    def __init__(self, template=TURNS, tokenizer=None, stop_ids=(1,)):
        self.tokenizer = tokenizer = tokenizer or make_tokenizer()
        sizes = types.SimpleNamespace(vocab_size=tokenizer.inner.get_vocab_size() + 5, context=CONTEXT)
        checkpoint = ModelCheckpoint(sizes, {}, set(stop_ids), lambda: tokenizer, lambda: template)
        self.encoder = PromptEncoder("tiny", checkpoint, CONTEXT)

    def prompt(self, messages=HELLO, **fields):
        return self.encoder.chat_prompt(Chat(messages, **fields))

    def text(self, messages=HELLO, **fields):
        return self.tokenizer.inner.decode(self.prompt(messages, **fields).tokens, skip_special_tokens=False)

    def ids(self, text):
        return self.tokenizer.inner.encode(text, add_special_tokens=False).ids

    def accepts(self, prompt, text):
        """Whether the constraint allows a whole reply, and its end."""
        constraint = prompt.new_constraint(None)
        for token in self.ids(text):
            if constraint.is_complete() or not constraint.allowed()[token]:
                return False
            constraint.accept(token)
        return constraint.is_complete() or constraint.allowed()[list(self.encoder.stop_ids)].all()

    def sample(self, prompt, seed, max_tokens=4000):
        """The tokens of a model that takes any allowed token with equal chance, and ends in time."""
        constraint, random, tokens = prompt.new_constraint(max_tokens), np.random.default_rng(seed), []
        while not constraint.is_complete():
            token = int(random.choice(np.flatnonzero(constraint.allowed())))
            if token in self.encoder.stop_ids:
                break
            constraint.accept(token)
            tokens.append(token)
            assert len(tokens) <= max_tokens, self.tokenizer.inner.decode(tokens, False)
        return tokens

    def message(self, prompt, tokens):
        shown = prompt.new_parser().special_tokens
        detokenizer = Detokenizer(self.tokenizer, begins_text=prompt.is_chat, shown=shown)
        return parsed(prompt, [*map(detokenizer.feed, tokens), detokenizer.flush()])

    def read(self, prompt, text):
        """The message of a reply, which must be the same however its text is cut into pieces."""
        message = self.message(prompt, self.ids(text))
        for size in (1, 2, 3, 7, len(text) or 1):
            assert parsed(prompt, [text[i : i + size] for i in range(0, len(text), size)]) == message
        return message


def parsed(prompt, pieces):
    """A reply as a message, with its calls as pairs of a name and arguments."""
    parser = prompt.new_parser()
    message = assistant_message(
        [*(part for piece in pieces for part in parser.feed(piece)), *parser.finish()]
    )
    if calls := [call["function"] for call in message.pop("tool_calls", [])]:
        message["calls"] = [(call["name"], json.loads(call["arguments"])) for call in calls]
    del message["role"]
    return message
