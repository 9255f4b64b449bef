"""The loader alone beside the peer's, and what the loop and callbacks add to a step of the smallest model.

python benchmarks/overheads.py --corpus wikipedia.jsonl
python benchmarks/overheads.py --corpus wikipedia.jsonl --logging
"""

import argparse
import os
import time
from collections import Counter
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from common import machine
from contenders import BATCHINGS, LENGTH, Job, our_learner, peer_rows, run_ours
from speed import MODELS, write_model
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

from fasthugs.lm import Callback, MLMDataLoaders, ShuffledSortedDL, read_documents
from fasthugs.model.fast.logits import DeferredLogits
from fasthugs.model.heads import MLMModel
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


def logging_share(job: Job, report_to: list[str], folder: str) -> None:
    "What a step spends in the callbacks that log and report, with all that they have held back sent at the end."
    learn, spent, marks, call = our_learner(job), Counter(), [], Callback.__call__

    def timed_call(callback, event):
        began = time.perf_counter()
        result = call(callback, event)
        spent[type(callback).__module__.startswith("fasthugs.runs.reports.")] += time.perf_counter() - began
        return result

    class Mark(Callback):
        order, run_valid = 99, False

        def after_step(self):
            if (step := self.learn.state.step) in (5, job.steps):
                began = time.perf_counter()
                self.learn.run_log._flush()
                self.learn.run_log.tracking._send()
                spent[True] += time.perf_counter() - began
                marks.append((step, time.perf_counter(), spent[True]))
                assert list(self.learn.run_log.tracking.trackers) == report_to, "a tracker has failed"

    with patch.object(Callback, "__call__", timed_call):
        learn.pretrain(
            folder, steps=job.steps, optimizer="adamw", train_mlm_probability=0.15, report_to=report_to, cbs=Mark
        )
    steps, seconds, logging = (last - first for first, last in zip(*marks))
    name, step_ms, logging_ms = " + ".join(["the log", *report_to]), seconds / steps * 1e3, logging / steps * 1e3
    print(f"{name:<42}{logging_ms:5.2f} ms of a step of {step_ms:.0f} ms: {logging / seconds:.2%}")


def keep_trackers_local(folder: str) -> None:
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true", WANDB_DIR=folder)
    os.environ.update(MLFLOW_TRACKING_URI=f"sqlite:///{folder}/mlflow.db", MLFLOW_DISABLE_TELEMETRY="true")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--logging", action="store_true", help="measure the log and each tracker instead")
    parser.add_argument("--steps", type=int, default=150, help="for each of those")
    args = parser.parse_args()
    print(machine())
    with TemporaryDirectory() as folder:
        write_model(MODELS["bert-2x128"].config, folder, args.corpus)
        if args.logging:
            keep_trackers_local(folder)
            for number, names in enumerate([[], ["tensorboard"], ["wandb"], ["mlflow"]]):
                logging_share(Job(args.corpus, folder, tokens=4096, steps=args.steps), names, f"{folder}/run-{number}")
        else:
            loaders(job := Job(args.corpus, folder, tokens=4096, steps=45))
            loop_share(job)
