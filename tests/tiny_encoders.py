"""Tiny ONNX text encoders with random weights, saved as folders for `--embed` and `--rerank`.

The tokenizer knows `WORDS`, and spells any other lower-case word letter by letter.
"""

import json
import string

import numpy as np
import onnx
import tokenizers

HIDDEN = 8
MAX_TOKENS = 32
WORDS = ["the", "fish", "swim", "in", "shoals", "soup", "needs", "salt", "hello", "world"]
SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
CHARACTERS = string.ascii_lowercase + string.digits
VOCABULARY = [*SPECIAL_TOKENS, *WORDS, *CHARACTERS, *(f"##{each}" for each in CHARACTERS), *".,?!"]

INPUTS = "int64[batch, length] input_ids, int64[batch, length] attention_mask"
TYPE_IDS = "int64[batch, length] token_type_ids"
STATES = f"float[batch, length, {HIDDEN}] last_hidden_state"

_ATTENTION_LAYER = """
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    axis = Constant<value_ints = [1]>()
    blocked = Constant<value_float = -1e9>()
    shape = Shape(input_ids)
    size = Gather(shape, one)
    counted = Range(zero, size, one)
    zeros = Mul(input_ids, zero)
    word = Gather(words, input_ids)
    place = Gather(places, {positions})
    segment = Gather(segments, {type_ids})
    x = Sum(word, place, segment)
    queries = MatMul(x, query)
    keys = Transpose<perm = [0, 2, 1]>(x)
    scores = MatMul(queries, keys)
    visible = Cast<to = 9>(attention_mask)
    visible_keys = Unsqueeze(visible, axis)
    masked = Where(visible_keys, scores, blocked)
    attention = Softmax(masked)
    mixed = MatMul(attention, x)
    last_hidden_state = Add(x, mixed)
    first = Gather<axis = 1>(last_hidden_state, zero)
"""


def make_tokenizer():
    """A WordPiece tokenizer like BERT's."""
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))


def save_encoder(folder, inputs=f"{INPUTS}, {TYPE_IDS}", outputs=STATES, tail="", labels=1):
    """Save one attention layer as onnx/model.onnx, with a tokenizer and nothing about pooling.

    `tail` has more nodes in ONNX's text form. They may use [CLS]'s state `first` and the weight `head`.
    """
    layer = _ATTENTION_LAYER.format(
        positions="position_ids" if "position_ids" in inputs else "counted",
        type_ids="token_type_ids" if "token_type_ids" in inputs else "zeros",
    )
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 17]> encoder ({inputs}) => ({outputs}) {{ {layer} {tail} }}'
    )
    shapes = {"words": len(VOCABULARY), "places": MAX_TOKENS, "segments": 2, "query": HIDDEN}
    shapes = {name: (rows, HIDDEN) for name, rows in shapes.items()} | {"head": (HIDDEN, labels)}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        weight = np.float32(random.normal(0, 0.4, shape))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    write_json(folder / "config.json", {"model_type": "bert", "max_position_embeddings": MAX_TOKENS})
    make_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "onnx").mkdir(exist_ok=True)
    onnx.save(model, folder / "onnx/model.onnx")
    return folder


def save_modules(folder, *kinds):
    """Write the modules.json of sentence-transformers, with these modules after the Transformer."""
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds, 1))]
    types = [f"sentence_transformers.models.{kind}" for kind in ("Transformer", *kinds)]
    modules = [{"idx": i, "name": str(i), "path": paths[i], "type": types[i]} for i in range(len(paths))]
    write_json(folder / "modules.json", modules)


def save_embedder(folder):
    """An embedding model with `HIDDEN` dimensions. It refuses a text of more than `MAX_TOKENS` tokens."""
    return save_encoder(folder)


def save_reranker(folder, labels=1):
    """A cross-encoder that gives `labels` logits for a pair."""
    outputs = f"float[batch, {labels}] logits"
    return save_encoder(folder, outputs=outputs, tail="logits = MatMul(first, head)", labels=labels)
