"""Tests of tokenizers built from GGUF metadata, and of streaming detokenization."""

import types

import numpy as np
import pytest
import tiny_language_models as tiny
from tiny_language_models import tokenizer_keys

import shoal as sh
from shoal.llm.tokenizer import base as tokenizing
from shoal.llm.tokenizer import from_gguf
from shoal.llm.tokenizer.detokenizer import Detokenizer

TEXTS = ["", "the dog's  12345\n\n friends", " naïve € 🐟\t", f"the{tiny.END} other"]
PIECES = ["▁", "a", "b", "c", "bc", "ab", "▁a", "▁abc"]
"""SentencePiece tokens in order of descending score."""


def byte_level(**changes):
    metadata, key = tiny.vocabulary_metadata(**changes), "tokenizer.ggml.token_type"
    return from_gguf.from_metadata(metadata | {key: np.array(metadata[key])})  # GGUF numbers load as arrays


@pytest.fixture
def sentence_piece():
    tokens, types = tiny.SENTENCE_PIECE_BASE + PIECES, np.array([2, 3, 3] + [6] * 256 + [1] * len(PIECES))
    scores = -np.arange(len(tokens), dtype=np.float32)
    metadata = tokenizer_keys(model="llama", tokens=tokens, token_type=types, scores=scores, bos_token_id=1)
    return from_gguf.from_metadata(metadata), tokens, from_gguf.stop_ids(metadata)


def test_a_byte_level_vocabulary_encodes_as_its_original():
    tokenizer, original = byte_level(), tiny.make_tokenizer()
    for text in TEXTS:
        ids = tokenizer.encode(text)
        assert ids == original.encode(text).ids
        assert b"".join(map(tokenizer.piece, ids)).decode() == text.replace(tiny.END, "")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", ["I", "'", "M", " camelCase", " 12345", "!", "\n"]),
        ("smollm", ["I", "'", "M", " camelCase", " ", "1", "2", "3", "4", "5", "!", "\n"]),
        ("llama-bpe", ["I", "'M", " camelCase", " ", "123", "45", "!\n"]),
        ("qwen2", ["I", "'M", " camelCase", " ", "1", "2", "3", "4", "5", "!\n"]),
        ("default", ["I", "'", "M", " camelCase", " ", "123", "45", "!", "\n"]),
        ("gpt-4o", ["I'M", " camel", "Case", " ", "123", "45", "!\n"]),
        ("superbpe", ["I'M camelCase ", "12", "345", "!\n"]),
        ("tekken", ["I", "'M", " camel", "Case", " ", "1", "2", "3", "4", "5", "!\n"]),
    ],
)
def test_the_named_pre_tokenizer_cuts_the_words(name, words):
    text = "".join(words)
    cuts = byte_level(pre=name).inner.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:stop] for _, (start, stop) in cuts] == words


def test_a_file_without_a_pre_tokenizer_gets_the_default_and_a_warning():
    with pytest.warns(UserWarning, match="names no pre-tokenizer"):
        tokenizer = byte_level(pre=None)
    assert tokenizer.encode(TEXTS[1]) == byte_level(pre="default").encode(TEXTS[1])


def with_tokens(extra, kind, **changes):
    """The metadata of a SentencePiece vocabulary that has these tokens, of one type, and then PIECES."""
    tokens, types = [*extra, *PIECES], np.array([kind] * len(extra) + [1] * len(PIECES))
    return tokenizer_keys(model="llama", tokens=tokens, token_type=types, **changes)


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|return|>", "<|call|>", "<|endoftext|>"], ["<|end|>", "<|start|>"]),
        (["<|end|>", "</s>"], ["<|user|>", "<|start|>"]),
        (["<eos>", "<end_of_turn>"], ["</s>", "<start_of_turn>"]),
        (["<eos>", "<turn|>", "<|tool_response>"], ["</s>", "<|turn>"]),
        (["<|im_end|>", "<|file_sep|>", "<|fim_pad|>"], ["<|fim_prefix|>"]),
    ],
    ids=["gpt-oss", "Phi-3", "Gemma 3", "Gemma 4", "Qwen"],
)
@pytest.mark.parametrize("kind", [1, 3, 4])
def test_end_tokens_are_known_by_their_spelling_whatever_their_type(ends, others, kind):
    metadata = with_tokens(ends + others, kind)
    assert from_gguf.stop_ids(metadata) == set(range(len(ends)))
    tokenizer = from_gguf.from_metadata(metadata)
    assert (tokenizer.encode(ends[0]), tokenizer.piece(0)) == ([0], b"")


def test_the_markers_inside_a_harmony_reply_are_visible():
    tokenizer = from_gguf.from_metadata(with_tokens(["<|channel|>", "<|end|>", "<|call|>", "<|return|>"], 3))
    assert b"".join(map(tokenizer.piece, range(4))) == b"<|channel|><|end|>"


@pytest.mark.parametrize(("name", "expected"), [("Phi3", ["▁a"]), ("Llama", ["▁", "▁a"])])
def test_phi3s_special_tokens_absorb_the_space_after_them(name, expected):
    tokenizer = from_gguf.from_metadata(with_tokens(["<|user|>"], 3) | {"general.name": name})
    assert tokenizer.spellings(tokenizer.encode("<|user|> a")) == ["<|user|>", *expected]


def test_a_reply_keeps_its_first_space_if_the_tokenizer_adds_none():
    tokenizer = from_gguf.from_metadata(with_tokens([], 1, add_space_prefix=False))
    assert "".join(map(Detokenizer(tokenizer, begins_text=True).feed, tokenizer.encode(" abc"))) == " abc"


def test_sentence_piece_merges_by_score_and_falls_back_to_bytes(sentence_piece):
    tokenizer, tokens, stop_ids = sentence_piece
    ids = tokenizer.encode("abc cab€")
    assert [tokens[each] for each in ids] == ["<s>", "▁abc", "▁", "c", "ab", "<0xE2>", "<0x82>", "<0xAC>"]
    assert "".join(map(Detokenizer(tokenizer).feed, ids)) == " abc cab€"
    assert "".join(map(Detokenizer(tokenizer, begins_text=True).feed, ids)) == "abc cab€"
    assert stop_ids == {2}


def test_a_text_of_many_windows_encodes_as_it_does_whole(sentence_piece, monkeypatch):
    monkeypatch.setattr(tokenizing, "WINDOW", 512)
    monkeypatch.setattr(tokenizing, "_MARGIN", 32)
    rng = np.random.default_rng(0)
    parts = [*TEXTS, "abc ", "ab", "1", " ", "\n", "e\u0301"]
    text = "".join(
        parts[i] * rng.choice([1, 2, 3, 300], p=[0.6, 0.2, 0.19, 0.01]) for i in rng.integers(10, size=3000)
    )
    for tokenizer in (sentence_piece[0], byte_level(), byte_level(pre="llama-bpe"), byte_level(pre="qwen2")):
        assert tokenizer.encode(text)[1:] == tokenizer.inner.encode(text).ids


def test_a_run_that_cannot_be_cut_has_a_limit(monkeypatch):
    monkeypatch.setattr(tokenizing, "MAX_WINDOW", tokenizing.WINDOW)
    metadata = tokenizer_keys(model="llama", tokens=["▁", "a", "▁a", "aa"], scores=np.array([0, 0, 2, 1]))
    with pytest.raises(sh.ShoalError, match="the limit for such a run is 65536 characters"):
        from_gguf.from_metadata(metadata).encode("a" * 100_000)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "chameleon"}, "pre is 'chameleon', and Shoal supports only .*'gpt-2'"),
        ({"model": "bert"}, "model is 'bert'"),
        ({"tokens": None}, "no vocabulary"),
        ({"merges": ["no such"]}, "the tokenizer is malformed"),
        ({"token_type": [1]}, "has 1 entries for 288 tokens"),
        ({"bos_token_id": 288}, "from 0 to 287"),
    ],
)
def test_a_vocabulary_that_is_unsupported_or_malformed_is_refused(changes, message):
    with pytest.raises(sh.ShoalError, match=message):
        byte_level(**changes)


def streamed(pieces, stops=()):
    """The text that each of these tokens' bytes releases, up to a stop string, and then the rest."""
    detokenizer = Detokenizer(types.SimpleNamespace(piece=pieces.__getitem__), stops)
    texts = [detokenizer.feed(token) for token in range(len(pieces)) if detokenizer.match is None]
    return [*texts, detokenizer.flush()]


def test_a_characters_first_bytes_wait_for_its_last():
    assert streamed([b"\xe2", b"\x82", b"\xac"]) == ["", "", "€", ""]
    assert "".join(streamed([b"\xff", b"a\xe2"])) == "\ufffda\ufffd"


@pytest.mark.parametrize(
    ("texts", "stops", "expected"),
    [
        (["a", "", "b"], [], ["a", "b"]),
        (["one E", "N", "D two"], ["END"], ["one "]),
        (["one E", "N", "ough E"], ["END"], ["one ", "ENough ", "E"]),
        (["aa", "ab"], ["aab"], ["a"]),
        (["x; y. z"], [".", ";"], ["x"]),
    ],
)
def test_a_partial_stop_string_is_held_back(texts, stops, expected):
    assert list(filter(None, streamed([text.encode() for text in texts], stops))) == expected
