"""Tests that a Hugging Face folder's chat prompts get the same ids as from `apply_chat_template`."""

import json

import pytest
import tiny_language_models as tiny
import tokenizers
import transformers

import shoal as sh
from shoal.formats.hf_checkpoint import HfCheckpoint
from shoal.llm.chat.template import render
from shoal.llm.tokenizer import from_hf

NAMES = ["bos", "eos", "unk", "sep", "pad", "cls", "mask", "image"]
TEMPLATE = "".join(f"{{{{ {name}_token }}}} the " for name in NAMES) + "{{ messages[0].content }}"
MESSAGES = [
    {"role": "user", "content": f"the <a> dog's  12345<b> cafe\u0301 <c> {tiny.END} the{tiny.START}fox"}
]
FLAGS = {"lstrip": True, "rstrip": True, "normalized": False, "single_word": False}
LISTED = {
    "0": {"content": tiny.START, "special": True},
    "1": {"content": tiny.END, "special": True, **FLAGS},
    "289": {"content": "<a>", "special": False},
    "288": {"content": "<b>", "special": True, **FLAGS},
}


def write(folder, family="llama", tokenizer=None, **files):
    (tokenizer or tiny.make_tokenizer()).save(str(folder / "tokenizer.json"))
    files["tokenizer_config"] = {"chat_template": TEMPLATE} | files.get("tokenizer_config", {})
    for name, content in (files | {"config": {"model_type": family}}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def prompt_ids(path):
    folder = HfCheckpoint(str(path / "config.json"))
    tokenizer = from_hf.from_folder(folder, folder.json("config.json"))
    text = render(from_hf.chat_template(folder), MESSAGES, tokenizer.named)
    return tokenizer.encode_prompt(text, 1000, is_chat=True)


def assert_like_transformers(path):
    theirs = transformers.AutoTokenizer.from_pretrained(path)
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    assert prompt_ids(path) == expected


def sentence_piece():
    """A tiny SentencePiece tokenizer, in the form to which transformers 4 converted Llama 2's."""
    pieces = [*tiny.SENTENCE_PIECE_BASE, *"▁the", "▁t", "he", "▁the"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    steps = tokenizers.normalizers
    tokenizer.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    tokenizer.add_special_tokens(pieces[:3])
    return tokenizer


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"bos_token": tiny.START, "add_bos_token": True, "sep_token": "<c>", "mask_token": "<a>"},
        {"cls_token": {"__type": "AddedToken", "content": "<b>", **FLAGS}, "pad_token": None},
        {"image_token": "<b>", "additional_special_tokens": ["<c>", "<a>"]},
        {"extra_special_tokens": {"image_token": "<c>"}, "additional_special_tokens": ["<a>"]},
        {"extra_special_tokens": ["<b>"], "additional_special_tokens": ["<a>"]},
        {"extra_special_tokens": {}, "additional_special_tokens": []},
        {"added_tokens_decoder": LISTED, "eos_token": "<a>", "additional_special_tokens": ["<c>"]},
        {"eos_token": tiny.END, "split_special_tokens": True},
    ],
)
@pytest.mark.parametrize(
    "files",
    [
        {},
        {"special_tokens_map": {"bos_token": {"content": "<a>", **FLAGS}, "eos_token": tiny.END}},
        {"special_tokens_map": {"image_token": "<a>", "additional_special_tokens": ["<b>"]}},
        {"special_tokens_map": {"extra_special_tokens": ["<c>"]}, "added_tokens": {"<c>": 289, "<b>": 288}},
        {"special_tokens_map": {"extra_special_tokens": {"image_token": "<a>"}}},
    ],
)
def test_special_tokens_are_gathered_from_every_file(tmp_path, config, files):
    assert_like_transformers(write(tmp_path, tokenizer_config=config, **files))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    "declared", [None, "PreTrainedTokenizerFast", "LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer"]
)
def test_the_tokenizer_class_has_its_own_splitting_and_defaults(tmp_path, family, declared):
    config = {"tokenizer_class": declared, "added_tokens_decoder": LISTED, "eos_token": tiny.END}
    assert_like_transformers(write(tmp_path, family, tokenizer_config=config))


@pytest.mark.parametrize(
    "family",
    [
        *("phi3", "granite", "granitemoe", "smollm3", "olmo2", "mixtral", "gpt_oss", "lfm2"),
        *("qwen3_moe", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    ],
)
@pytest.mark.parametrize("declared", [None, "GPT2Tokenizer", "Qwen2Tokenizer"])
def test_a_family_may_override_the_declared_class(tmp_path, family, declared):
    config = {"tokenizer_class": declared, "added_tokens_decoder": LISTED, "eos_token": tiny.END}
    assert_like_transformers(write(tmp_path, family, tokenizer_config=config))


@pytest.mark.parametrize("family", ["gemma3", "gemma3_text", "gemma4", "gemma4_text", "phi3", "mixtral"])
@pytest.mark.parametrize("declared", [None, "GemmaTokenizer", "LlamaTokenizer"])
def test_a_sentence_piece_family_uses_the_class_that_transformers_does(tmp_path, family, declared):
    config = {"tokenizer_class": declared}
    assert_like_transformers(write(tmp_path, family, sentence_piece(), tokenizer_config=config))


def test_a_byte_level_decoder_inside_a_sequence_gives_partial_characters(tmp_path):
    stored = tiny.make_tokenizer()
    stored.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteLevel()])
    tokenizer = from_hf.from_folder(HfCheckpoint(str(write(tmp_path, "lfm2", stored) / "config.json")), {})
    assert list(map(tokenizer.piece, tokenizer.encode("€")[1:])) == [b"\xe2", b"\x82", b"\xac"]


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_sentence_piece_adds_a_space_where_transformers_does(tmp_path, family, settings):
    config = {"tokenizer_class": "LlamaTokenizer", **settings}
    assert_like_transformers(write(tmp_path, family, sentence_piece(), tokenizer_config=config))


@pytest.mark.parametrize("declared", [None, "LlamaTokenizer", "GemmaTokenizer"])
@pytest.mark.parametrize("adds_bos", [False, True])
def test_tokenizer_json_and_not_the_config_decides_whether_a_text_gets_bos(tmp_path, declared, adds_bos):
    stored = sentence_piece()
    if adds_bos:
        stored.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
    config = {"tokenizer_class": declared, "bos_token": "<s>", "add_bos_token": not adds_bos}
    folder = HfCheckpoint(str(write(tmp_path, "llama", stored, tokenizer_config=config) / "config.json"))
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode("the")
    assert from_hf.from_folder(folder, {}).encode("the") == expected
    assert (expected[0] == 1) == adds_bos


def test_a_padding_token_may_come_from_the_vocabulary_file(tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.enable_padding(pad_token=tiny.END, pad_id=1, length=500)
    tokenizer.enable_truncation(3)
    assert_like_transformers(write(tmp_path, tokenizer=tokenizer))


def test_a_template_is_found_wherever_transformers_saves_one(tmp_path):
    named = [{"name": "tool_use", "template": "?"}, {"name": "default", "template": "the"}]
    for inline in (named, {"tool_use": "?", "default": "dog"}):
        assert_like_transformers(write(tmp_path, tokenizer_config={"chat_template": inline}))
    (tmp_path / "additional_chat_templates").mkdir()
    for name in ("chat_template", "additional_chat_templates/tool_use", "additional_chat_templates/default"):
        (tmp_path / f"{name}.jinja").write_bytes(f"{name}\r\n.\n".encode())
        assert_like_transformers(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"eos_token": 2}, "eos_token must be text, or an object with content, not 2"),
        ({"added_tokens_decoder": ["<a>"]}, "added_tokens_decoder must be a JSON object"),
        ({"added_tokens_decoder": {"x": {"content": "<a>"}}}, "'<a>' has the id 'x'"),
    ],
)
def test_a_malformed_token_is_named(tmp_path, config, message):
    with pytest.raises(sh.ShoalError, match=message):
        prompt_ids(write(tmp_path, tokenizer_config=config))
