"""The loader alone beside the peer's, and what the loop and callbacks add to a step of the smallest model.

python benchmarks/overheads.py --corpus wikipedia.jsonl
"""

import argparse
import time
from collections import Counter
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from common import machine
from contenders import BATCHINGS, LENGTH, Job, our_learner, peer_rows, run_ours
from speed import write_model
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

from fasthugs.lm import MLMDataLoaders, ShuffledSortedDL, read_documents
from fasthugs.model.deferred import DeferredLogits
from fasthugs.objectives.masked_model import MLMModel
from fasthugs.train.optimizer import AdamW


def epoch_seconds(loader) -> float:
    began = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - began


def loaders(job: Job) -> None:
    tok, texts, contenders = AutoTokenizer.from_pretrained(job.model), list(read_documents(job.corpus)), {}
    for batching in BATCHINGS:
        rows, bs = peer_rows(texts, tok, batching, job.tokens)
        loader = DataLoader(rows, bs, collate_fn=DataCollatorForLanguageModeling(tok))
        contenders[f"peer, {batching}"] = loader, sum(len(row["input_ids"]) for row in rows)
    for strategy in ("token", "word", "span"):
        dl = MLMDataLoaders.from_texts(
            texts, tok, max_seq_len=LENGTH, max_tokens=job.tokens, valid_pct=0, strategy=strategy, device="cpu"
        ).train
        contenders[f"ours, {strategy}"] = dl, sum(int((x != tok.pad_token_id).sum()) for x, _ in dl)
    rounds = [{name: tokens / epoch_seconds(loader) for name, (loader, tokens) in contenders.items()} for _ in range(3)]
    rates = {name: median(rates[name] for rates in rounds) for name in contenders}
    peer = max(rate for name, rate in rates.items() if name.startswith("peer"))
    for name, rate in rates.items():
        print(f"{name:<22}{rate / 1e6:6.2f} M tokens/s{rate / peer:7.1f} x the peer's best")


def loop_share(job: Job) -> None:
    "Whatever a step spends outside the work that any loop has to do."
    seconds, marks = Counter(), []

    def timed(owner, name):
        original = getattr(owner, name)

        def call(*args, **kwargs):
            began = time.perf_counter()
            result = original(*args, **kwargs)
            seconds[name] += time.perf_counter() - began
            return result

        return patch.object(owner, name, call)

    with (
        timed(ShuffledSortedDL, "make_batch"),
        timed(MLMModel, "forward"),
        timed(DeferredLogits, "cross_entropy"),
        timed(torch.Tensor, "backward"),
        timed(torch.nn.utils, "get_total_norm"),
        timed(AdamW, "step"),
    ):
        run_ours(job, our_learner(job), lambda _: marks.append((time.perf_counter(), seconds.copy())))
    (began, before), (ended, after) = marks[4], marks[-1]
    shares = {name: spent / (ended - began) for name, spent in (after - before).items()}
    print(
        f"A step of {(ended - began) / (len(marks) - 5) * 1e3:.0f} ms:",
        ", ".join(f"{name} {share:.1%}" for name, share in shares.items()),
    )
    print(f"The loop and callbacks: {1 - sum(shares.values()):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--offline", action="store_true", help="train the tokenizer on the corpus")
    args = parser.parse_args()
    print(machine())
    with TemporaryDirectory() as folder:
        write_model("bert-2x128", folder, args.corpus, args.offline)
        loaders(job := Job(args.corpus, folder, tokens=4096, steps=45))
        loop_share(job)
