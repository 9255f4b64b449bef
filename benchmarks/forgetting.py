"""What adapting to a domain forgets, and how much of that a share of general text prevents.

python benchmarks/forgetting.py --domain medical.csv --general wikipedia.jsonl --watch novels.txt
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from common import require_finished

from fasthugs.lm import MLMDataLoaders, TrainingState, mlm_learner, read_documents


def split(path: str) -> tuple[list[str], list[str]]:
    "The last tenth is held out in one piece, since neighbouring paragraphs share their subject."
    texts = list(dict.fromkeys(read_documents(path)))
    return texts[: len(texts) * 9 // 10], texts[len(texts) * 9 // 10 :]


def adapt(args: argparse.Namespace, share: float) -> TrainingState:
    (domain, valid), (general, watched) = split(args.domain), split(args.general)
    source, weights = ([domain, general], [1 - share, share]) if share else (domain, None)
    dls = MLMDataLoaders.from_source(
        source, args.model, weights=weights, valid=valid, max_seq_len=128, max_tokens=2048, seed=args.seed
    )
    watch = {"general": watched} | {Path(path).stem: path for path in args.watch}
    with TemporaryDirectory() as run, redirect_stdout(sys.stderr):
        return mlm_learner(dls).pretrain(
            run, steps=args.steps, eval_every=args.steps, lr=args.lr, watch=watch, restore_best=False
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--domain", required=True)
    parser.add_argument("--general", required=True)
    parser.add_argument("--watch", nargs="*", default=[], help="texts of which no run trains on any")
    parser.add_argument("--shares", nargs="+", type=float, default=[0, 0.1, 0.25], help="of general text")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--seed", type=int, default=42)
    args, rows = parser.parse_args(), {}
    for share in args.shares:
        require_finished(state := adapt(args, share))
        rows.setdefault("before", state.first_metrics | {"tokens": 0})
        rows[f"{share:.0%} general"] = state.metrics | {"tokens": state.tokens}
    print(pd.DataFrame.from_dict(rows, orient="index").filter(regex="loss|tokens").to_string(float_format="%.3f"))
