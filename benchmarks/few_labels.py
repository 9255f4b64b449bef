"""What `classify` and `tag` make of a few labels, with and without the rest of the training text as unlabelled.

python benchmarks/few_labels.py medical.csv
python benchmarks/few_labels.py train.conll --test test.conll

Each draw takes other labels. A table needs the columns `text` and `label`, and gives each draw a test set of its own.
Both sides run as commands with no other flag, and are timed whole.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from common import machine


def write_table_draw(data: Path, labels: int, seed: int, folder: Path) -> list[str]:
    table = pd.read_csv(data).drop_duplicates("text").sample(frac=1, random_state=seed)
    tested = len(table) // 6
    table[:tested].to_csv(folder / "test.csv", index=False)
    table[tested : tested + labels].to_csv(folder / "few.csv", index=False)
    table[tested + labels :][["text"]].to_csv(folder / "rest.csv", index=False)
    return ["classify", "few.csv", "--test", "test.csv", "--unlabelled", "rest.csv"]


def write_tagged_draw(data: Path, test: Path, labels: int, seed: int, folder: Path) -> list[str]:
    sentences = [one.strip() for one in data.read_text("utf-8").split("\n\n") if one.strip()]
    sentences = [sentences[at] for at in np.random.default_rng(seed).permutation(len(sentences))]
    (folder / "few.conll").write_text("\n\n".join(sentences[:labels]), "utf-8")
    rest = (" ".join(line.split()[0] for line in one.splitlines()) for one in sentences[labels:])
    (folder / "rest.txt").write_text("\n".join(rest), "utf-8")
    return ["tag", "few.conll", "--test", str(test.absolute()), "--unlabelled", "rest.txt"]


def outcome(words: list[str], folder: Path, out: str) -> tuple[dict, float]:
    began, command = time.perf_counter(), [sys.executable, "-m", "fasthugs", *words, "--out", out]
    subprocess.run(command, cwd=folder, check=True, stdout=sys.stderr)
    return json.loads((folder / out / "verdict.json").read_bytes()), time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--test", type=Path, help="for tagged sentences")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--labels", type=int, default=200)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="one for each draw")
    parser.add_argument("--time-limit", help="for the side with unlabelled text")
    args, rows = parser.parse_args(), {}
    for seed in args.seeds:
        with TemporaryDirectory() as name:
            draw = args.labels, seed, (folder := Path(name))
            words = write_tagged_draw(args.data, args.test, *draw) if args.test else write_table_draw(args.data, *draw)
            plain, _ = outcome([*words[:-2], "--model", args.model], folder, "plain")
            limit = ["--time-limit", args.time_limit] if args.time_limit else []
            best, seconds = outcome([*words, "--model", args.model, *limit], folder, "best")
        rows[seed] = {
            "TF-IDF": 100 * (best["estimate"] - best["leads"]["TF-IDF"]["value"]),
            "fine-tuned": 100 * plain["estimate"],
            "with unlabelled": 100 * best["estimate"],
            "seconds": seconds,
            "chosen": best["chosen"],
        }
    table = pd.DataFrame(rows).T.infer_objects()
    table.loc["mean"] = table.mean(numeric_only=True)
    print(machine(), table.to_string(float_format="{:.1f}".format, na_rep=""), sep="\n")


if __name__ == "__main__":
    main()
