"""Classifying, tagging and embedding beside a plain loop over the stock model, on one text and on many.

python benchmarks/predicting.py texts.csv

The stock loop sorts its texts, takes 32 at a time, and stops at the tensors. fasthugs also makes its table.
"""

import argparse
import time
from functools import partial
from itertools import islice
from statistics import median
from tempfile import TemporaryDirectory

import pandas as pd
import torch
from common import machine
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification, AutoTokenizer
from transformers.utils.logging import disable_progress_bar, set_verbosity_error

from fasthugs import lm
from fasthugs.probes.retrieval import Embedder
from fasthugs.train.pace import predicting

WORDS = 120  # so that no text is cut, or tagged in several windows


@torch.inference_mode()
def stock(model, tok, texts: list[str]) -> None:
    texts = sorted(texts, key=len)
    for start in range(0, len(texts), 32):
        inputs = tok(texts[start : start + 32], padding=True, truncation=True, return_tensors="pt")
        output = model(**inputs)
        output.logits.softmax(-1) if "logits" in output else (output[0] * inputs.attention_mask[..., None]).sum(1)


def embedded(learn, texts: list[str]) -> None:
    "As the probe for retrieval does."
    with predicting(learn.model, learn.precision_with(), is_long=len(texts) > 1):
        Embedder(learn.model)(texts)


def jobs(name: str, texts: list[str]) -> dict:
    "For each job: its learner, our call, and the stock class. The tagger learns that entities are rare."
    table = pd.DataFrame({"text": texts[:40], "label": ["a", "b"] * 20})
    classifier = lm.classifier_learner(lm.ClassifierDataLoaders.from_df(table, name))
    sentences = [(words := text.split()[:20], ["B-X", *["O"] * (len(words) - 1)]) for text in texts[:64]]
    tagger, encoder = lm.tagger_learner(lm.TaggerDataLoaders.from_source(sentences, name)), lm.load_pretrained(name)
    with tagger.no_bar(), tagger.no_logging():
        tagger.fit(2, 3e-4)
    return {
        "classify": (classifier, classifier.predict, AutoModelForSequenceClassification),
        "tag": (tagger, tagger.predict, AutoModelForTokenClassification),
        "retrieval": (encoder, partial(embedded, encoder), AutoModel),
    }


def seconds(call, requests: list[list[str]]) -> float:
    began = time.perf_counter()
    for texts in requests:
        call(texts)
    return (time.perf_counter() - began) / len(requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    disable_progress_bar(), set_verbosity_error()  # of the heads that a bare encoder leaves unused
    texts = [" ".join(text.split()[:WORDS]) for text in islice(lm.read_documents(args.data), 400)]
    sentences, tok = [text.split(". ")[0] for text in texts], AutoTokenizer.from_pretrained(args.model)
    inputs = {"one sentence": [[one] for one in sentences[:60]], "one text": [[one] for one in texts[:30]]}
    inputs |= {f"{len(texts)} sentences": [sentences], f"{len(texts)} texts": [texts]}
    print(machine(), "", "| job | input | ours, ms | over stock in fp32 | in bf16 |", "|---" * 5 + "|", sep="\n")
    for job, (learn, ours, auto_class) in jobs(args.model, texts).items():
        with TemporaryDirectory() as folder:
            learn.hf_model.save_pretrained(folder)
            models = [auto_class.from_pretrained(folder, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
        sides = [ours, *(partial(stock, model, tok) for model in models)]
        for label, requests in inputs.items():
            rounds = [[seconds(side, requests) for side in sides] for _ in range(args.rounds)]
            ratios = (f"{median(times[side] / times[0] for times in rounds):.2f}" for side in (1, 2))
            print(
                f"| {job} | {label} | {1000 * median(times[0] for times in rounds):,.1f}",
                *ratios,
                sep=" | ",
                end=" |\n",
                flush=True,
            )


if __name__ == "__main__":
    main()
