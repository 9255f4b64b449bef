"""What each ingredient of the from-scratch recipe brings, at equal time.

python benchmarks/recipe.py novels.txt novels-test.txt --out trials

Each row changes one thing. Its steps are timed first, on one thread, and its runs then get as many as fit in --seconds.
So only the timing, which --timing-only does alone, needs an idle machine.
"""

import argparse
import re
from dataclasses import replace
from functools import partial

import torch
from common import machine
from race import Track, Trial

from fasthugs.lm import PRESETS, Callback
from fasthugs.options import scratch_lr
from fasthugs.train.schedule import run_fraction


def zeroing(*names: str):
    def change(learn) -> None:
        for name, weight in learn.hf_model.named_parameters():
            if name.endswith(names):
                weight.data.zero_()

    return change


class Averaging(Callback):
    "Ends on the mean of the weights over the last fifth of the run."

    run_valid, mean = False, None

    def after_step(self) -> None:
        if run_fraction(self.learn) > 0.8:
            self.mean = self.mean or torch.optim.swa_utils.AveragedModel(self.learn.hf_model)
            self.mean.update_parameters(self.learn.hf_model)

    def after_fit(self) -> None:
        self.learn.hf_model.load_state_dict(self.mean.module.state_dict())


def rows(preset: str, base: Trial) -> tuple[dict[str, Trial], dict[str, Trial]]:
    "Those whose steps take as long as the recipe's, and those that have to be timed."
    lr = scratch_lr(PRESETS[preset].width, recipe=2)

    def running(**settings) -> Trial:
        return replace(base, run=base.run | settings)

    alike = {
        "half the rate": running(lr=lr / 2),
        "twice the rate": running(lr=lr * 2),
        "random embeddings": replace(running(schedule="linear", warmup=0.03, lr=lr), learner={"recipe": 1}),
        "no heads on the neighbours": replace(base, change=zeroing("Wqkv.bias")),
        "no bias from the frequencies": replace(base, change=zeroing("decoder.bias")),
        "warm-up-stable-decay": running(schedule="wsd", warmup=0.1),
        "output projections at zero": replace(base, change=zeroing("Wo.weight")),
        "weight averaging": replace(base, change=lambda learn: learn.add_cb(Averaging())),
    }
    return alike, {
        "the recipe": base,
        "AdamW": running(optimizer="adamw", lr=lr * 0.6),
        "15% masking": running(train_mlm_probability=0.15),
        "40% masking": running(train_mlm_probability=0.4),
        "full rows": replace(base, data={"join": True}),
        "batches of 1,024": replace(base, data={"max_tokens": 1024}),
        "batches of 4,096": replace(base, data={"max_tokens": 4096}),
    }


def loss_of(track: Track, name: str, trial: Trial, steps: int, seed: int) -> dict:
    folder = re.sub(r"\W+", "-", f"{trial.preset} {name} {steps} {seed}")
    return {"loss": track.judged(track.trained(trial, seed, steps)[0], folder)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("test")
    parser.add_argument("--out", required=True, help="keeps the tokenizer, each finished run and its model")
    parser.add_argument("--preset", choices=PRESETS, default="tiny")
    parser.add_argument("--accumulate-tokens", type=int, help="the least in a step, in place of the preset's")
    parser.add_argument("--seconds", type=float, default=60, help="for the steps of each run")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--only", nargs="+", help="the names of some rows")
    parser.add_argument("--timing-only", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(machine())
    track, step = Track(args.corpus, args.test, args.out), {"accumulate_tokens": args.accumulate_tokens}
    job, (alike, timed) = {"preset": args.preset, **step}, rows(args.preset, Trial(args.preset, run=step))
    for name in args.only or [*timed, *alike]:
        like, trial = name if name in timed else "the recipe", (alike | timed)[name]
        pace = track.kept(job | {"pace": like}, partial(track.pace, timed[like], 30 if args.preset == "tiny" else 4))
        steps = round(args.seconds / pace["step"])
        run_with = partial(loss_of, track, name, trial, steps)
        losses = [
            track.kept(job | {"row": name, "steps": steps, "seed": seed}, partial(run_with, seed))
            for seed in ([] if args.timing_only else args.seeds)
        ]
        figures = "".join(f"{run['loss']:>8.3f}" for run in losses)
        print(f"{name:<30}{steps:>6} steps, {pace['optimizer']:>4.0%} in the optimizer{figures}", flush=True)


if __name__ == "__main__":
    main()
