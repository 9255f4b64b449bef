"""Three ways to use the cores of one machine: threads, ranks over gloo, and Hogwild.

python benchmarks/processes.py --corpus wikipedia.jsonl
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

from common import machine
from transformers.utils.logging import disable_progress_bar

from fasthugs.lm import MLMDataLoaders, launch, mlm_learner
from fasthugs.runs.reports.records import read_metrics


def train(corpus: str, model: str, out: Path, steps: int, hogwild: int | None = None) -> None:
    disable_progress_bar()
    learn = mlm_learner(
        MLMDataLoaders.from_files(corpus, model, max_seq_len=256, max_tokens=1024, valid_pct=0.02, device="cpu")
    )
    learn.say = lambda message: None
    learn.pretrain(out, steps=steps, lr=2e-4, hogwild=hogwild, eval_every=steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--batches", type=int, default=120, help="the same for each way")
    parser.add_argument("--cores", type=int, default=os.cpu_count())
    args = parser.parse_args()
    print(machine())
    with TemporaryDirectory() as scratch:
        runs = {name: Path(scratch, name) for name in ("threads", "gloo", "hogwild")}
        train(args.corpus, args.model, runs["threads"], args.batches)
        launch(train, args.corpus, args.model, runs["gloo"], args.batches // args.cores, processes=args.cores)
        train(args.corpus, args.model, runs["hogwild"], args.batches, args.cores)
        for name, run in runs.items():
            records = read_metrics(run / "metrics.jsonl")
            warm, last = records[len(records) // 10], records[-1]
            rate = (last["tokens"] - warm["tokens"]) / (last["elapsed"] - warm["elapsed"])
            print(
                f"{name:<8}{rate:>9,.0f} tokens/s, "
                f"validation loss {records[0]['valid_loss']:.3f} to {last['valid_loss']:.3f}"
            )
