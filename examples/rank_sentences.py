"""Rank sentences by how close their meaning is to a query's, with MiniLM.

python examples/rank_sentences.py "a query" "a sentence" "another sentence"
"""

import argparse
import sys
import time

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import shoal as sh

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
QUERY = "How can I make my program run faster?"
SENTENCES = [
    "The soup needs a little more salt.",
    "Profile the code first, then optimise the slowest loop.",
    "She ran the marathon in under four hours.",
    "A compiler turns source code into machine instructions.",
    "Fish swim in shoals to confuse predators.",
]


def tokenize(texts):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    encoded = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([text.ids for text in encoded]),
        "attention_mask": np.array([text.attention_mask for text in encoded]),
        "token_type_ids": np.array([text.type_ids for text in encoded]),
    }


def embed(program, tokens):
    """Return a unit-length embedding for each text, by mean pooling over its tokens' hidden states."""
    (states,) = program.run(tokens)
    sums = (states * tokens["attention_mask"][..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main(options):
    program = sh.Session().compile(sh.load(options.model))
    tokens = tokenize([options.query, *options.sentences])
    started = time.perf_counter()
    vectors = embed(program, tokens)
    milliseconds = (time.perf_counter() - started) * 1000

    print(f"\n{options.query}\n")
    for similarity, sentence in sorted(zip(vectors[1:] @ vectors[0], options.sentences), reverse=True):
        print(f"  {similarity:5.2f}  {sentence}")
    print(f"\nEmbedded {len(vectors)} texts in {milliseconds:.1f} ms.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument(
        "--model", default=f"hf://{REPOSITORY}/onnx/model.onnx", help="an ONNX or .shoal file"
    )
    try:
        main(parser.parse_args())
    except (sh.ShoalError, OSError) as error:
        sys.exit(f"error: {error}")
