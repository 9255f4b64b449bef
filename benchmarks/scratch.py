"""The race from scratch: how soon do our defaults reach the loss that a well-tuned Trainer ends on?

python benchmarks/scratch.py novels.txt novels-test.txt --out race --plot race.png

Each run has one thread and a whole schedule of its own. Finished runs are kept in --out, so parts can run side by side.
"""

import argparse
import time
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
import torch
from common import machine
from contenders import Job, peer_rows, peer_trainer
from matplotlib.figure import Figure
from race import LENGTH, Track, Trial
from transformers import AutoTokenizer, DataCollatorForLanguageModeling, ModernBertForMaskedLM, TrainerCallback

from fasthugs.lm import PRESETS, read_documents
from fasthugs.train.placement import Placement
from fasthugs.train.schedule import lr_factor


class PeerSchedule(TrainerCallback):
    "Lays warm-up, a stable rate and decay over `steps`, or else over `seconds`, so that the peer uses all of its time."

    def __init__(self, peak: float, steps: int | None, seconds: float) -> None:
        self.peak, self.steps, self.seconds = peak, steps, seconds

    def on_train_begin(self, *args, **kwargs):
        self.began = time.perf_counter()

    def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
        elapsed = time.perf_counter() - self.began
        self.done = min((state.global_step + 1) / self.steps if self.steps else elapsed / self.seconds, 1)
        for group in optimizer.param_groups:
            group["lr"] = self.peak * lr_factor("wsd", self.done, 0.06)

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = self.done >= 1


def peer(track: Track, seconds: float, steps: int | None, lr: float, seed: int) -> dict:
    "A stock ModernBERT of `tiny`'s size with sparse prediction, 30% masking and 16 full rows."
    tok, config = AutoTokenizer.from_pretrained(track.tok), PRESETS["tiny"].config()
    ids = {"pad_token_id": tok.pad_token_id} | dict.fromkeys(["bos_token_id", "cls_token_id"], tok.cls_token_id)
    ids |= dict.fromkeys(["eos_token_id", "sep_token_id"], tok.sep_token_id)
    config.update({"vocab_size": len(tok), "sparse_prediction": True, "attention_bias": False, **ids})
    torch.manual_seed(seed)
    model = ModernBertForMaskedLM(config)
    rows, bs = peer_rows(read_documents(track.corpus), tok, "concatenated", 16 * LENGTH, LENGTH)
    precision = Placement.default_precision(torch.device("cpu"))
    model.set_attn_implementation("eager" if precision == "bf16" else "sdpa")
    job = Job("", "", 0, steps=10**7, lr=lr, precision=precision, compile=seconds >= 300)
    collate = DataCollatorForLanguageModeling(tok, mlm_probability=0.3)
    with TemporaryDirectory() as out:
        trainer = peer_trainer(job, model, rows, bs, collate, PeerSchedule(lr, steps, seconds), out, "random")
        steps = trainer.train().global_step
    return {"seconds": seconds, "steps": steps, "loss": track.judged(model, f"peer-{seconds:g}-{lr:g}-{seed}")}


def ours(track: Track, seconds: float, steps: int | None, max_tokens: int | None, seed: int) -> dict:
    trial = Trial(data={"max_tokens": max_tokens} if max_tokens else {})
    model, done, took = track.trained(trial, seed, steps, seconds)
    loss = track.judged(model, f"ours-{seconds:g}-{seed}")
    return {"seconds": seconds if steps else took, "steps": done, "loss": loss}


def plot(results: dict[str, list[dict]], path: str) -> None:
    axes = (figure := Figure(figsize=(7, 4), layout="constrained")).subplots()
    for label, runs in results.items():
        seconds, losses = np.array([(run["settings"]["seconds"], run["loss"]) for run in runs]).T
        lengths = np.unique(seconds)
        (line,) = axes.plot(lengths, [losses[seconds == length].mean() for length in lengths])
        axes.scatter(seconds, losses, color=line.get_color(), label=label)
    ticks = sorted({run["settings"]["seconds"] for runs in results.values() for run in runs})
    axes.set(xscale="log", xlabel="seconds on one thread; each point is a whole run", ylabel="loss on the test text")
    axes.set_xticks(ticks, [f"{tick:,g}" for tick in ticks])
    axes.minorticks_off()
    axes.grid(axis="y", linestyle=":")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("test")
    parser.add_argument("--out", required=True, help="keeps the tokenizer, each finished run and its model")
    parser.add_argument("--peer-seconds", nargs="+", type=float, default=[900])
    parser.add_argument("--peer-rates", nargs="*", type=float, default=[2e-3, 4e-3, 8e-3])
    parser.add_argument("--seconds", nargs="*", type=float, default=[225, 300], help="of our runs")
    parser.add_argument("--seeds", nargs="+", type=int, default=[42], help="of our runs")
    parser.add_argument("--max-tokens", type=int, help="of our batches")
    for side in ("--peer-steps", "--steps"):
        parser.add_argument(side, type=int, help="those that fit in the seconds, for a run on a busy machine")
    parser.add_argument("--plot")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(machine())
    track = Track(args.corpus, args.test, args.out)
    runs = [
        (f"Trainer at {lr:g}", partial(peer, seconds=seconds, steps=args.peer_steps, lr=lr, seed=42))
        for lr in args.peer_rates
        for seconds in args.peer_seconds
    ]
    runs += [
        ("fasthugs", partial(ours, seconds=seconds, steps=args.steps, max_tokens=args.max_tokens, seed=seed))
        for seconds in args.seconds
        for seed in args.seeds
    ]
    results: dict[str, list[dict]] = {}
    for label, run in runs:
        result = track.kept({"side": label, **run.keywords}, partial(run, track))
        results.setdefault(label, []).append(result)
        figures = "{seconds:>6.0f} s{steps:>6} steps{loss:>7.3f}".format(**result)
        print(f"{label:<20} seed {run.keywords['seed']:<3}{figures}", flush=True)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
