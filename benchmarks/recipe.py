"How soon the from-scratch recipe reaches the loss of Trainer's usual one, and what each ingredient brings."

import argparse
from functools import partial

from common import machine
from ingredients import BatchRamp, FallingMaskRate, ShortRowsFirst
from matplotlib.figure import Figure
from race import OUR_TOKENS, Track, peer_config

from fasthugs.model.presets import PRESETS, look_at_neighbours, scale_to_width

PEER_RATES = (5e-4, 1e-3, 2e-3)


def tiny_with(*starts, **changes) -> dict:
    "The tiny preset with a changed config, and only some of its first weights."
    config = PRESETS["tiny"].config()
    config.update(changes)
    return {"model": config, "change": lambda learn: [start(learn.hf_model) for start in starts]}


def adding(callback) -> dict:
    return {"change": lambda learn: learn.add_cb(callback)}


DROPOUTS = dict.fromkeys(("embedding_dropout", "attention_dropout", "mlp_dropout"), 0.1)
NO_BIAS = {"change": lambda learn: learn.hf_model.get_output_embeddings().bias.data.zero_()}
ABLATION = {
    "the baseline": {},
    "another seed": {"data": {"seed": 1, "valid_seed": 42}},
    "no heads on the neighbours": tiny_with(scale_to_width),
    "transformers' weight scale": tiny_with(look_at_neighbours),
    "no unigram bias": NO_BIAS,
    "AdamW": {"optimizer": "adamw", "lr": 3e-3},
    "15% masking throughout": {"train_mlm_probability": 0.15, "cbs": []},
    "30% masking throughout": {"cbs": []},
    "linear decay": {"schedule": "linear"},
    "dropout 0.1": tiny_with(scale_to_width, look_at_neighbours, **DROPOUTS),
    "batch ramp": adding(BatchRamp(most=3)) | {"data": {"max_tokens": OUR_TOKENS // 2}},
    "short rows first": adding(ShortRowsFirst(length=32, share=0.5)),
    "the peer's BERT": {"model": peer_config()},
    "the peer's BERT, no bias": {"model": peer_config()} | NO_BIAS,
}


def plot(peer: list, ours: list, unigram: float, path: str) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*peer), marker=".", label="Trainer, BERT 4 x 128")
    axes.plot(*zip(*ours), marker=".", label="fasthugs, tiny")
    axes.axhline(unigram, color="grey", linestyle=":", label="token frequencies alone")
    axes.set(xlabel="seconds of training", ylabel="validation loss", xscale="log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend()
    figure.savefig(path)


def race(track: Track, seconds: int, peer_seconds: int, trial_seconds: int) -> None:
    trials = {lr: track.kept(f"peer-{trial_seconds}s-{lr}", track.peer, trial_seconds, lr) for lr in PEER_RATES}
    lr = min(trials, key=lambda lr: trials[lr]["curve"][-1][1])
    peer = track.kept(f"peer-{peer_seconds}s", track.peer, peer_seconds, lr, points=20)
    ours, unigram = track.kept(f"ours-{seconds}s", track.ours, seconds, points=24), track.unigram_loss()
    print(f"token frequencies alone: {unigram:.3f}")
    for name, run in ((f"Trainer (lr {lr})", peer), ("fasthugs", ours)):
        took, loss = run["curve"][-1]
        print(f"{name}: {loss:.3f} after {took:.0f} s and {run['steps']:,} steps, {run['params']:,} parameters")
    peer_took, goal = peer["curve"][-1]
    reached = next((took for took, loss in ours["curve"] if loss <= goal), None)
    print(f"fasthugs is there by {reached} s, {peer_took / reached:.0f} times sooner" if reached else "not reached")
    plot(peer["curve"], ours["curve"], unigram, f"{track.out}/time-to-loss.png")


def ablate(track: Track, seconds: int, steps: int | None, only: list[str]) -> None:
    "Each row changes one thing in a baseline, which is the defaults but for a falling mask rate."
    length = f"{steps}steps" if steps else f"{seconds}s"
    ours = partial(track.ours, seconds, steps=steps, cbs=[FallingMaskRate()])
    runs = {name: track.kept(f"{name}-{length}", partial(ours, **ABLATION[name])) for name in only}
    for name, run in runs.items():
        print(f"{name:<30}{run['curve'][-1][1]:>7.3f}{run['steps']:>7} steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["race", "ablate"])
    parser.add_argument("--corpus", nargs="+", required=True)
    parser.add_argument("--out", required=True, help="keeps the tokenizer and each finished run")
    parser.add_argument("--seconds", type=int, default=120, help="for each of our runs")
    parser.add_argument("--peer-seconds", type=int, default=1200)
    parser.add_argument("--trial-seconds", type=int, default=60, help="for each of the peer's learning rates")
    parser.add_argument(
        "--steps", type=int, help="size the ablation's runs by steps, which takes out the clock's noise"
    )
    parser.add_argument("--only", nargs="+", choices=ABLATION, default=list(ABLATION), help="rows of the ablation")
    args = parser.parse_args()
    print(machine())
    if args.job == "race":
        race(Track(args.corpus, args.out), args.seconds, args.peer_seconds, args.trial_seconds)
    else:
        ablate(Track(args.corpus, args.out), args.seconds, args.steps, args.only)
