"""Compares real encoders with transformers. It downloads MiniLM, so only `make test-models` runs it."""

import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

import shoal as sh
from shoal.llm.encoder import Embedder, Reranker

pytestmark = pytest.mark.real_model

ORIGINAL, CONVERTED = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
LONG = "Herring gather in shoals of millions, which turn as one. " * 60
TEXTS = [
    "Berlin has about 3.7 million inhabitants.",
    "In 1998 a café sold 12,345 fish 🐟 at €2 each.\n\n\t鱼群 [SEP] ÉCOLE",
    "",
    "Berlin is well known for its museums.",
    LONG[:1500],
]


def run_transformers(kind, repository, *texts, max_length=512):
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    inputs = tokenizer(*texts, padding=True, truncation=True, max_length=max_length, return_tensors="pt")
    with torch.no_grad():
        return kind.from_pretrained(repository).eval()(**inputs)[0], inputs["attention_mask"]


def assert_embeds_as_the_model_card_says(embedder, texts, max_length):
    states, mask = run_transformers(transformers.AutoModel, ORIGINAL, texts, max_length=max_length)
    embeddings, tokens = embedder.embed(texts)
    expected = torch.nn.functional.normalize((states * mask[..., None]).sum(1))
    np.testing.assert_allclose(embeddings, expected, atol=1e-5)
    assert tokens == mask.sum()


def download_settings(repository, folder):
    for name in huggingface_hub.list_repo_files(repository):
        if name.endswith(".json"):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(huggingface_hub.hf_hub_download(repository, name), folder / name)


def test_a_conversion_without_pooling_files_matches_its_original():
    embedder = Embedder(CONVERTED, sh.Session())
    assert_embeds_as_the_model_card_says(embedder, TEXTS, 512)
    with pytest.raises(sh.ShoalError, match=r"it has \d+ tokens, and the model takes at most 512"):
        embedder.embed([LONG])


def test_sentence_transformers_files_set_the_pooling_and_the_length(tmp_path):
    download_settings(ORIGINAL, tmp_path)
    (tmp_path / "model.onnx").symlink_to(huggingface_hub.hf_hub_download(CONVERTED, "onnx/model.onnx"))
    assert_embeds_as_the_model_card_says(Embedder(tmp_path, sh.Session()), [*TEXTS, LONG], 256)


@pytest.mark.filterwarnings("ignore")  # PyTorch's exporter warns of many things that do not apply
def test_a_cross_encoder_matches_transformers(tmp_path):
    kind, names = (
        transformers.AutoModelForSequenceClassification,
        ["input_ids", "attention_mask", "token_type_ids"],
    )
    download_settings(CROSS_ENCODER, tmp_path)
    sample = transformers.AutoTokenizer.from_pretrained(CROSS_ENCODER)(
        TEXTS, padding=True, return_tensors="pt"
    )
    torch.onnx.export(
        kind.from_pretrained(CROSS_ENCODER, attn_implementation="eager").eval(),
        tuple(sample[name][:2, :20] for name in names),
        tmp_path / "model.onnx",
        input_names=names,
        output_names=["logits"],
        dynamic_axes={name: {0: "batch", 1: "length"} for name in names},
        dynamo=False,
    )
    reranker, documents = Reranker(tmp_path, sh.Session()), [*TEXTS, LONG]
    for query in (LONG[:2000], "How many people live in Berlin?"):
        logits, mask = run_transformers(kind, CROSS_ENCODER, [query] * len(documents), documents)
        scores, tokens = reranker.score(query, documents)
        np.testing.assert_allclose(scores, torch.sigmoid(logits[:, 0]), rtol=1e-3)
        assert tokens == mask.sum()
    assert scores.argmax() == 0 and scores[0] > 0.99
