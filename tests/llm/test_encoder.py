"""Tests of `Embedder` and `Reranker`, against ONNX Runtime on one unpadded text at a time."""

import concurrent.futures

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import tiny_encoders as tiny
import tokenizers
from testing_utils import assert_close
from tiny_encoders import HIDDEN, INPUTS, MAX_TOKENS, STATES, write_json

import shoal as sh
from shoal.llm import encoder
from shoal.llm.encoder import Embedder, Reranker

TEXTS = ["Fish swim in shoals.", "", "The soup needs salt, hello world!", "zebra", "salt " * 30, "hello"]
SESSION = sh.Session("reference")


@pytest.fixture
def folder(tmp_path):
    return tiny.save_embedder(tmp_path)


def onnxruntime_outputs(folder, texts, max_tokens=MAX_TOKENS, first_position=0, output=0):
    """An output of the graph for each text or pair, which the `tokenizers` library truncates and joins."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(max_tokens)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(folder / "onnx/model.onnx", options)
    results = []
    for text in texts:
        row = tokenizer.encode(text) if isinstance(text, str) else tokenizer.encode(*text)
        feeds = {"input_ids": row.ids, "attention_mask": row.attention_mask, "token_type_ids": row.type_ids}
        feeds["position_ids"] = np.arange(len(row.ids)) + first_position
        feeds = {each.name: np.int64([feeds[each.name]]) for each in session.get_inputs()}
        results.append(session.run(None, feeds)[output][0])
    return results


def unit(vectors):
    return np.float32(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def mean_embeddings(folder, texts, **options):
    return unit(np.array([states.mean(0) for states in onnxruntime_outputs(folder, texts, **options)]))


def use_pooling(folder, *later_modules, **config):
    tiny.save_modules(folder, "Pooling", *later_modules)
    write_json(folder / "1_Pooling/config.json", config)


def use_dense(folder, in_features=HIDDEN, **config):
    use_pooling(folder, "Dense", "Normalize", pooling_mode="cls")
    write_json(folder / "2_Dense/config.json", {"in_features": in_features, "out_features": 3, **config})
    random = np.random.default_rng(1)
    weights = {"linear.weight": random.normal(0, 0.3, (3, in_features)), "linear.bias": random.normal(size=3)}
    safetensors.numpy.save_file(weights, folder / "2_Dense/model.safetensors")
    return weights.values()


def test_a_model_that_names_no_pooling_gets_the_normalised_mean(folder, device, capsys):
    embedder = Embedder(folder, sh.Session(device))
    embeddings, tokens = embedder.embed(TEXTS)
    assert_close(embeddings, mean_embeddings(folder, TEXTS))
    assert tokens == sum(len(tiny.make_tokenizer().encode(text).ids) for text in TEXTS)
    assert (embedder.name, embeddings.dtype) == (str(folder), np.float32)
    assert embedder.embed([])[0].shape == (0, HIDDEN)
    assert "using mean pooling" in capsys.readouterr().err


def test_a_causal_model_that_names_no_pooling_gets_its_last_token(folder):
    write_json(folder / "config.json", {"architectures": ["Qwen3ForCausalLM"]})
    expected = unit(np.array([states[-1] for states in onnxruntime_outputs(folder, TEXTS)]))
    assert_close(Embedder(folder, SESSION).embed(TEXTS)[0], expected)


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
        ({"pooling_mode_lasttoken": True}, lambda x: x[-1]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda x: x.mean(0) * len(x) ** 0.5),
        (
            {"pooling_mode_weightedmean_tokens": True},
            lambda x: sum((i + 1) * row for i, row in enumerate(x)) / sum(range(len(x) + 1)),
        ),
        (
            {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True},
            lambda x: np.r_[x.max(0), x.mean(0)],
        ),
        ({"pooling_mode": "max", "pooling_mode_cls_token": True}, lambda x: x.max(0)),
        ({"pooling_mode": ["lasttoken", "cls"]}, lambda x: np.r_[x[-1], x[0]]),
    ],
)
def test_the_repository_chooses_the_pooling(folder, config, pool):
    use_pooling(folder, **config)
    expected = np.array([pool(states) for states in onnxruntime_outputs(folder, TEXTS)])
    assert_close(Embedder(folder, SESSION).embed(TEXTS)[0], expected)


def test_dense_and_normalize_modules_follow_the_pooling(folder):
    weight, bias = use_dense(folder)
    first = np.array([states[0] for states in onnxruntime_outputs(folder, TEXTS)])
    assert_close(Embedder(folder, SESSION).embed(TEXTS)[0], unit(np.tanh(first @ weight.T + bias)))


def test_a_graph_that_pools_is_not_pooled_again(tmp_path):
    outputs, tail = (
        f"{STATES}, float[batch, 5] sentence_embedding",
        "sentence_embedding = MatMul(first, head)",
    )
    tiny.save_encoder(tmp_path, outputs=outputs, tail=tail, labels=5)
    expected = np.array(onnxruntime_outputs(tmp_path, TEXTS, output=1))
    assert_close(Embedder(tmp_path, SESSION).embed(TEXTS)[0], expected)
    tiny.save_modules(tmp_path, "Pooling", "LayerNorm", "Normalize")
    assert_close(Embedder(tmp_path, SESSION).embed(TEXTS)[0], unit(expected))


def test_a_default_prompt_lower_case_and_truncate_dim_are_applied(folder):
    tokenizer = tiny.make_tokenizer()
    tokenizer.normalizer = tokenizers.normalizers.NFC()
    tokenizer.save(str(folder / "tokenizer.json"))
    use_pooling(folder, "Normalize")
    write_json(folder / "sentence_bert_config.json", {"do_lower_case": True})
    prompts = {"prompts": {"query": "fish ", "document": "soup "}, "default_prompt_name": "document"}
    write_json(folder / "config_sentence_transformers.json", prompts | {"truncate_dim": 5})
    assert_close(Embedder(folder, SESSION).embed(["SALT"])[0], mean_embeddings(folder, ["soup salt"])[:, :5])


@pytest.mark.parametrize(("model_type", "first_position"), [("bert", 0), ("xlm-roberta", 2)])
def test_position_ids_are_numbered_as_the_model_type_does(tmp_path, model_type, first_position):
    tiny.save_encoder(tmp_path, inputs=f"{INPUTS}, int64[batch, length] position_ids")
    config = {"model_type": model_type, "pad_token_id": 1, "max_position_embeddings": MAX_TOKENS}
    write_json(tmp_path / "config.json", config)
    use_pooling(tmp_path, "Normalize")
    limit = MAX_TOKENS - first_position
    expected = mean_embeddings(tmp_path, TEXTS, max_tokens=limit, first_position=first_position)
    assert_close(Embedder(tmp_path, SESSION).embed(TEXTS)[0], expected)


def test_a_decoders_export_gets_an_empty_kv_cache(folder, tmp_path_factory, device):
    decoder = tiny.save_encoder(
        tmp_path_factory.mktemp("decoder"),
        inputs=f'{INPUTS}, float[batch, past, {HIDDEN}] "past_key_values.0.key"',
        outputs=f"float[batch, total, {HIDDEN}] states",
        tail='states = Concat<axis = 1>("past_key_values.0.key", last_hidden_state)',
    )
    assert_close(Embedder(decoder, sh.Session(device)).embed(TEXTS)[0], mean_embeddings(folder, TEXTS))


def test_a_long_text_is_refused_with_the_counts(folder):
    tokenizer = tiny.make_tokenizer()
    tokenizer.enable_truncation(4)  # a leftover of training, which transformers overrides too
    tokenizer.enable_padding(length=16)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"model_max_length": 10})
    embedder = Embedder(folder, SESSION)
    assert embedder.embed(["salt " * 8])[1] == 10
    with pytest.raises(sh.ShoalError, match="input 1: it has 11 tokens, and the model takes at most 10"):
        embedder.embed(["salt", "salt " * 9])
    with pytest.raises(sh.ShoalError, match="it has 50000004 characters"):
        embedder.embed([" " * 50_000_000 + "salt"])


def test_sentence_transformers_models_truncate(folder):
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 6})
    write_json(folder / "tokenizer_config.json", {"model_max_length": 10**30})
    embeddings, tokens = Embedder(folder, SESSION).embed(["fish swim in the soup " * 2_000_000])
    assert_close(embeddings, mean_embeddings(folder, ["fish swim in the"]))
    assert tokens == 6


def test_token_ids_are_used_as_they_are(folder):
    ids = tiny.make_tokenizer().encode(TEXTS[0]).ids
    embeddings, tokens = Embedder(folder, SESSION).embed([ids, TEXTS[2]])
    assert_close(embeddings, mean_embeddings(folder, [TEXTS[0], TEXTS[2]]))
    assert tokens == len(ids) + len(tiny.make_tokenizer().encode(TEXTS[2]).ids)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("salt", "inputs must be a list"),
        ([None], "expected text or a list of token ids"),
        ([[]], "input 0: it has no tokens"),
        ([[1], [2, 10**30]], "input 1: .* another tokenizer"),
        ([[-1]], "another tokenizer"),
        ([[1.5]], "must be a whole number"),
        ([[1] * 33], "it has 33 tokens, and the model takes at most 32"),
        (["a\ud800"], "not valid Unicode at character 1"),
    ],
)
def test_bad_inputs_are_named(folder, inputs, message):
    with pytest.raises(sh.ShoalError, match=message):
        Embedder(folder, SESSION).embed(inputs)


def test_batches_are_bounded_and_have_little_padding():
    lengths = [5000, *np.random.default_rng(0).integers(1, 250, 1000)]
    batches = list(encoder._batches(lengths))
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert batches[0] == [0]
    for batch in batches[1:]:
        sizes = [lengths[index] for index in batch]
        assert len(sizes) * max(sizes) <= min(encoder.BATCH_TOKENS, sum(sizes) + encoder.MAX_PADDING)
    assert len(batches) < 1.2 * sum(lengths) / encoder.BATCH_TOKENS


def test_threads_get_their_own_results_in_order(folder, monkeypatch):
    monkeypatch.setattr(encoder, "BATCH_TOKENS", 24)
    embedder = Embedder(folder, sh.Session("cpu"))
    requests = [TEXTS[start:] + TEXTS[:start] for start in range(len(TEXTS))] * 4
    alone = [embedder.embed(texts)[0] for texts in requests]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        together = [embeddings for embeddings, _ in pool.map(embedder.embed, requests)]
    np.testing.assert_array_equal(together, alone)
    assert_close(together[1], mean_embeddings(folder, requests[1]))


@pytest.mark.parametrize("labels", [1, 2])
@pytest.mark.parametrize("query_words", [0, 3, 14, 15, 20])
def test_pairs_are_truncated_and_scored_as_cross_encoders_do(tmp_path, labels, query_words):
    folder = tiny.save_reranker(tmp_path, labels)
    query = " ".join((tiny.WORDS * 3)[:query_words])
    documents = [" ".join((tiny.WORDS[::-1] * 4)[:count]) for count in (2, 14, 15, 16, 20, 0, 31, 40)]
    scores, tokens = Reranker(folder, SESSION).score(query, documents)
    odds = np.exp(onnxruntime_outputs(folder, [(query, document) for document in documents]))
    assert_close(scores, odds[:, -1] / (odds.sum(1) + (labels == 1)))
    assert tokens == sum(min(3 + query_words + len(each.split()), MAX_TOKENS) for each in documents)


@pytest.mark.parametrize(
    "processor",
    [
        None,
        tokenizers.processors.ByteLevel(),
        tokenizers.processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2)),
        tokenizers.processors.TemplateProcessing("$A [SEP]", "$B:1 [SEP] $A [SEP]:1", [("[SEP]", 3)]),
    ],
)
def test_special_tokens_go_where_the_tokenizer_puts_them(tmp_path, processor):
    folder, tokenizer = tiny.save_reranker(tmp_path), tiny.make_tokenizer()
    tokenizer.post_processor = processor
    tokenizer.save(str(folder / "tokenizer.json"))
    odds = np.exp(onnxruntime_outputs(folder, [("fish swim", "the soup needs salt")]))[0]
    assert_close(Reranker(folder, SESSION).score("fish swim", ["the soup needs salt"])[0], odds / (1 + odds))


def test_bad_documents_are_named(tmp_path):
    reranker = Reranker(tiny.save_reranker(tmp_path), SESSION)
    assert reranker.score("fish", [])[0].shape == (0,)
    with pytest.raises(sh.ShoalError, match="document 1: expected text, and got dict"):
        reranker.score("fish", ["soup", {}])
    with pytest.raises(sh.ShoalError, match="the query: the text is not valid Unicode"):
        reranker.score("\udc80", ["soup"])


def test_a_model_is_found_by_its_folder_or_its_file(folder, monkeypatch):
    expected = mean_embeddings(folder, TEXTS)
    monkeypatch.chdir(folder / "onnx")
    for name in ("..", ".", "model.onnx"):
        assert_close(Embedder(name, SESSION).embed(TEXTS)[0], expected)
    (folder / "onnx/model.onnx").rename(folder / "model.onnx")
    for name in (folder, folder / "model.onnx"):
        assert_close(Embedder(name, SESSION).embed(TEXTS)[0], expected)


POOLING = {"type": "sentence_transformers.models.Pooling", "path": "../elsewhere"}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: (x / "onnx/model.onnx").unlink(), "neither onnx/model.onnx nor model.onnx.*optimum-cli"),
        (lambda x: (x / "tokenizer.json").unlink(), "it has no tokenizer.json"),
        (lambda x: write_json(x / "tokenizer.json", {}), "tokenizer.json: the tokenizer is malformed"),
        (lambda x: write_json(x / "modules.json", {}), "modules.json: Expected `array`"),
        (lambda x: (x / "modules.json").write_text("[,]"), "modules.json: JSON is malformed"),
        (
            lambda x: write_json(x / "config_sentence_transformers.json", {"default_prompt_name": "query"}),
            "prompts.query is missing",
        ),
        (lambda x: write_json(x / "config.json", {"max_position_embeddings": 3}), "no room for text"),
        (
            lambda x: write_json(x / "sentence_bert_config.json", {"max_seq_length": "256"}),
            "sentence_bert_config.json: max_seq_length is '256', and it must be a whole number",
        ),
        (lambda x: tiny.save_modules(x, "Pooling"), "1_Pooling/config.json, which .* is missing"),
        (lambda x: tiny.save_modules(x, "Pooling", "LayerNorm"), "lists Transformer, Pooling, LayerNorm"),
        (
            lambda x: write_json(
                x / "modules.json", [{"type": "sentence_transformers.Transformer"}, POOLING]
            ),
            "not the name of a folder beside it",
        ),
        (lambda x: use_pooling(x, pooling_mode="median"), "pooling_mode is 'median'"),
        (lambda x: use_dense(x, activation_function="os.system"), "activation_function is 'os.system'"),
        (lambda x: use_dense(x, out_features=4), "2_Dense: its configuration calls for the weights"),
        (lambda x: use_dense(x, in_features=5), "2_Dense takes 5 features, and its input has 8"),
        (lambda x: tiny.save_encoder(x, inputs=f"{INPUTS}, int64 task_id"), "its graph takes task_id"),
        (lambda x: tiny.save_encoder(x, inputs=INPUTS.replace("batch", "1")), "with a dynamic batch size"),
        (tiny.save_reranker, "not an embedding model.* --rerank"),
        (
            lambda x: tiny.save_encoder(x, outputs="float[batch, length, 8] y", tail="y = Log(x)"),
            "is not finite",
        ),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_at_load(folder, damage, message):
    damage(folder)
    with pytest.raises(sh.ShoalError, match=f"cannot load .*{message}"):
        Embedder(folder, SESSION)


def test_wrong_names_and_kinds_are_explained(folder):
    with pytest.raises(sh.ShoalError, match=r"not a cross-encoder.* --embed"):
        Reranker(folder, SESSION)
    with pytest.raises(sh.ShoalError, match="there is no such file"):
        Embedder(folder / "missing.onnx", SESSION)
    for name in (folder / "missing", folder / "config.json", ""):
        with pytest.raises(sh.ShoalError, match=r"not a folder, a \.onnx file or a hub id"):
            Embedder(name, SESSION)
