"""Seconds for every command, start-up included, and for its Python call, on a small and a large input.

python benchmarks/interfaces.py labelled.csv

The file needs the columns `text` and `label`. The small input is its first 40 texts, and the large one all of it.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from common import in_fresh_process, machine

from fasthugs import lm

TEXT = "The patient was given [MASK]."
# In an order in which each finds what it needs. M is the model.
INTERFACES = {
    "tokenizer data.csv --vocab-size 2000 --out tok": lambda M: lm.train_tokenizer("data.csv", 2000).save_pretrained(
        "tok"
    ),
    "prepare data.csv --model M --out store": lambda M: lm.prepare("data.csv", M, "store"),
    "inspect data.csv --model M": None,
    "pretrain data.csv --model M --epochs 1 --out run": lambda M: lm.mlm_learner(
        lm.MLMDataLoaders.from_files("data.csv", M)
    ).pretrain("run", epochs=1),
    "evaluate M data.csv": lambda M: lm.evaluate(M, "data.csv", intervals=True),
    "probe M --retrieval data.csv": lambda M: lm.probe(M, retrieval="data.csv"),
    "compare run": lambda M: lm.compare_runs(["run"]),
    "classify data.csv --model M --epochs 1 --folds 1 --out clf": lambda M: lm.classifier_learner(
        lm.ClassifierDataLoaders.from_files("data.csv", M)
    ).fit_run("clf", epochs=1),
    "tag data.conll --model M --epochs 1 --folds 1 --out ner": lambda M: lm.tagger_learner(
        lm.TaggerDataLoaders.from_files("data.conll", M)
    ).fit_run("ner", epochs=1),
    "predict clf data.csv --out out.csv": lambda M: (
        lm.load_pretrained("clf").predict(Path("data.csv")).to_csv("out.csv")
    ),
    "fill M TEXT": lambda M: lm.load_pretrained(M).fill_mask(TEXT),
    "score M TEXT": lambda M: lm.pseudo_log_likelihood(lm.load_pretrained(M), TEXT),
    "shrink M data.csv --out small": lambda M: lm.shrink(M, "data.csv", "small"),
    "transplant M data.csv --vocab-size 2000 --out moved": lambda M: lm.transplant(
        M, "data.csv", "moved", vocab_size=2000
    ),
    "cache list": lambda M: lm.list_cache(),
}
WITHOUT_INPUT = {"doctor": lambda M: lm.doctor(), "demo --steps 30": None, "--help": None}


def write_inputs(table: pd.DataFrame) -> None:
    "Each text's first sentence is its query, and is tagged where a word is long."
    queries = table["text"].str.split(". ", regex=False).str[0]
    table.assign(query=queries).to_csv("data.csv", index=False)
    tagged = ("".join(f"{word} {'B-LONG' if len(word) > 9 else 'O'}\n" for word in text.split()) for text in queries)
    Path("data.conll").write_text("\n".join(tagged), encoding="utf-8")


def command_seconds(line: str, model: str) -> float:
    words, began = [{"M": model, "TEXT": TEXT}.get(word, word) for word in line.split()], time.perf_counter()
    cache = {"FASTHUGS_CACHE": os.path.abspath("cache")}
    subprocess.run([sys.executable, "-m", "fasthugs", *words], env=os.environ | cache, check=True, capture_output=True)
    return time.perf_counter() - began


def _call_seconds(line: str, model: str, folder: str) -> float:
    os.environ["FASTHUGS_CACHE"], began = f"{folder}/cache", time.perf_counter()
    with chdir(folder), redirect_stdout(StringIO()):
        (INTERFACES | WITHOUT_INPUT)[line](model)
    return time.perf_counter() - began


def call_seconds(line: str, model: str) -> float | None:
    "In a process that has imported fasthugs, and done nothing else."
    return (INTERFACES | WITHOUT_INPUT)[line] and in_fresh_process(_call_seconds, line, model, os.getcwd())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    args = parser.parse_args()
    table, columns = pd.read_csv(args.data)[["text", "label"]], {}
    for size, rows, lines in (("small", table[:40], INTERFACES | WITHOUT_INPUT), ("large", table, INTERFACES)):
        for interface, seconds in (("command", command_seconds), ("call", call_seconds)):
            with TemporaryDirectory() as folder, chdir(folder):
                write_inputs(rows)
                columns[f"{size}, {interface}"] = {line.split()[0]: seconds(line, args.model) for line in lines}
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import os, fasthugs.lm; os._exit(0)"], check=True)
    print(machine(), f"A script takes {time.perf_counter() - began:.1f} s to import fasthugs.lm.", sep="\n")
    print(pd.DataFrame(columns).to_string(float_format="{:.1f}".format, na_rep=""))


if __name__ == "__main__":
    main()
