"""Size and speed of models before and after `shrink`, and what other text pays for the smaller vocabulary.

    python benchmarks/shrinking.py corpus.txt other.txt

Each result is loaded by transformers alone, and has to cut every document of the corpus as the original does.
"""

import argparse
from itertools import chain
from tempfile import TemporaryDirectory

import torch
from common import machine
from transformers import AutoTokenizer

from fasthugs import lm

MODELS = ["distilbert/distilbert-base-multilingual-cased", "FacebookAI/xlm-roberta-base"]


def cut(tok, texts):
    return [row.tokens for row in tok.backend_tokenizer.encode_batch(texts, add_special_tokens=False)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("other", help="text of the same kind that is not in the corpus")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--layers", type=int)
    args = parser.parse_args()

    corpus, other = list(lm.read_documents(args.corpus)), list(lm.read_documents(args.other))
    for model in args.models:
        with TemporaryDirectory() as folder:
            table = lm.shrink(model, corpus, f"{folder}/small", args.layers, cache_dir=f"{folder}/cache")
            toks = [AutoTokenizer.from_pretrained(name) for name in (model, f"{folder}/small")]
        for start in range(0, len(corpus), 2000):
            before, after = (cut(tok, corpus[start : start + 2000]) for tok in toks)
            assert before == after, f"{model} cuts the corpus differently after shrinking"
        pieces = [list(chain(*cut(tok, other))) for tok in toks]
        table["tokens of the other text"] = list(map(len, pieces))
        table["unknown among them"] = [each.count(tok.unk_token) for each, tok in zip(pieces, toks)]
        print(f"\n{model}\n{table.T}", flush=True)
    print(f"\n{machine()}; {torch.get_num_threads()} thread(s)")


if __name__ == "__main__":
    main()
