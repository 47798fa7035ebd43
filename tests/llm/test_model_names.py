"""Tests of choosing a GGUF file from a local folder. Names on the hub are tested in formats/test_hub.py."""

from pathlib import Path

import pytest

import shoal as sh
from shoal.llm.model_names import is_language_model, locate


@pytest.fixture
def choose(tmp_path):
    """A function that creates GGUF files with these stems, and returns the stem that a suffix picks."""

    def call(stems, suffix=""):
        for path in (tmp_path / f"{stem}.gguf" for stem in stems.split()):
            path.parent.mkdir(exist_ok=True)
            path.write_text("GGUF")
        source = locate(f"{tmp_path}{suffix}").source
        return Path(source).relative_to(tmp_path).as_posix().removesuffix(".gguf")

    return call


@pytest.mark.parametrize(
    ("suffix", "expected", "others"),
    [
        ("", "model", "mmproj-model-Q4_K_M imatrix ._model"),
        ("", "m.Q4_K_M", "m.Q4_0 m.Q4_K_S m.IQ4_XS m.Q8_0 m-UD-Q4_K_M"),
        ("", "m-q5_k_m", "m-q3_k_m m-q8_0 m-fp16 m-q5_0"),
        ("", "gpt-oss-20b-mxfp4", "gpt-oss-20b-F16"),
        ("", "Q3-coder-Q8_0", "Q3-coder-BF16 Q3-coder-IQ2_XXS"),
        (":f16", "m-F16", "m-BF16 mmproj-F16"),
        (":Q4_0", "m_q4_0", "m_q4_0_4_4 m-Q4_K_M"),
        (":Q4_K_M", "m-q4_k_m", "m-q4_k_m-00001-of-00002 m-q4_k_m-00002-of-00002"),
        (":Q8_0", "Q8_0/m-00001-of-00002", "Q8_0/m-00002-of-00002 m-Q4_K_M"),
        (":Q4_K_XL", "m-UD-Q4_K_XL", "m-Q4_K_M"),
        (":ud-q2_k", "m-UD-Q2_K", "m-Q2_K"),
        (":b-Q4_0.gguf", "b-Q4_0", "a-Q4_0 a-b-Q4_0"),
    ],
)
def test_a_suffix_or_else_the_nearest_to_q4_k_m_picks_the_file(choose, suffix, expected, others):
    assert choose(f"{expected} {others}", suffix) == expected


@pytest.mark.parametrize(
    ("stems", "suffix", "message"),
    [
        ("a-Q4_0 b-Q4_0", "", "several GGUF models: add a colon and one of a-Q4_0.gguf, b-Q4_0.gguf"),
        ("m-Q4_K_M m-Q8_0 mmproj-F16", ":F16", "the choices are Q4_K_M, Q8_0$"),
        ("mmproj-F16", "", "no config.json and no GGUF model"),
        ("", ":Q4_0", "leave the suffix out and pass quantize"),
        ("m", "/m.gguf:Q4_0", "is one file"),
    ],
)
def test_a_name_that_picks_no_single_file_is_refused(choose, stems, suffix, message):
    with pytest.raises(sh.ShoalError, match=message):
        choose(stems, suffix)


def test_a_default_choice_is_announced(choose, capsys):
    choose("m-Q8_0 m-Q5_K_M")
    assert capsys.readouterr() == (
        "",
        "Using m-Q5_K_M.gguf. To choose, add a colon and one of Q5_K_M, Q8_0.\n",
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("owner/Qwen2.5-0.5B", True),
        ("hf.co/owner/repo.v1:Q4_0", True),
        ("absent.gguf", True),
        ("hf://owner/repo/v1.5", True),
        ("https://huggingface.co/owner/repo/resolve/main/m.onnx?download=true", False),
        ("absent", False),
    ],
)
def test_a_language_model_is_told_from_a_graph_file_by_its_name(name, expected):
    assert is_language_model(name) == expected
