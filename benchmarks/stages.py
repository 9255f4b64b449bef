"""Stages against the plain recipe of `tiny`, and a longer context.

python benchmarks/stages.py race novels.txt novels-test.txt --out trials
python benchmarks/stages.py context novels.txt novels-test.txt --out trials

In the race, each run has one thread and the same time limit, which includes all that happens between its stages.
"""

import argparse
import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from common import machine
from race import LENGTH, Track, Trial
from transformers import AutoModelForMaskedLM

from fasthugs.lm import PRESETS, MLMDataLoaders, mlm_learner, read_documents

RECIPES = {
    "the recipe": None,
    "short rows first": [dict(share=0.5, max_seq_len=32), dict(max_seq_len=128)],
    "a growing batch": [dict(share=0.3, max_tokens=1024), dict(share=0.4, max_tokens=2048), dict(max_tokens=4096)],
    "falling masks": [
        dict(share=0.5, mlm_probability=0.4),
        dict(share=0.35, mlm_probability=0.3),
        dict(mlm_probability=0.15),
    ],
    "all three": [
        dict(share=0.4, max_seq_len=64, max_tokens=1024, mlm_probability=0.4),
        dict(share=0.4, max_seq_len=128, max_tokens=2048, mlm_probability=0.3),
        dict(max_tokens=4096, mlm_probability=0.2),
    ],
    "all three, constant until the last": [
        dict(share=0.3, max_seq_len=64, max_tokens=1024, mlm_probability=0.4, schedule="constant"),
        dict(share=0.3, max_seq_len=128, max_tokens=2048, mlm_probability=0.3),
        dict(max_tokens=4096, mlm_probability=0.2, schedule="linear"),
    ],
}


def race(track: Track, args: argparse.Namespace) -> None:
    def run(stages: list[dict] | None, seed: int) -> dict:
        model, steps, _ = track.trained(Trial(run={"stages": stages}), seed, seconds=args.seconds)
        return {"loss": track.judged(model), "steps": steps}

    for name in args.only or RECIPES:
        job = {"row": name, "seconds": args.seconds}
        runs = [track.kept(job | {"seed": seed}, partial(run, RECIPES[name], seed)) for seed in args.seeds]
        print(f"{name:<36}" + "".join(f"{run['loss']:>8.3f} ({run['steps']} steps)" for run in runs), flush=True)


def long_and_cut(folder: Path, track: Track, length: int) -> tuple[float, float]:
    "The stock model's loss on the test text in rows of `length`, and with the same masks in rows of `LENGTH`."
    model, room = AutoModelForMaskedLM.from_pretrained(folder), LENGTH - 2
    vocab = MLMDataLoaders.from_files(track.test, track.tok).train.vocab
    ids = np.concatenate([[*row, vocab.tok.sep_token_id] for row in vocab.encode(list(read_documents(track.test)))])
    whole = (length - 2) // room * room
    ids = torch.from_numpy(ids[: len(ids) - len(ids) % whole]).long()
    hidden = (torch.rand(len(ids), generator=torch.Generator().manual_seed(0)) < 0.15) & (ids != vocab.tok.sep_token_id)
    losses = []
    for size in (whole, room):
        x = ids.masked_fill(hidden, vocab.mask_id).view(-1, size)
        x = torch.cat(
            [x.new_full((len(x), 1), vocab.tok.cls_token_id), x, x.new_full((len(x), 1), vocab.tok.sep_token_id)], 1
        )
        with torch.no_grad():
            logits = [model(row[None]).logits[0, 1:-1][own] for row, own in zip(x, hidden.view(-1, size))]
        losses.append(torch.nn.functional.cross_entropy(torch.cat(logits), ids[hidden]).item())
    return losses[0], losses[1]


def context(track: Track, args: argparse.Namespace) -> None:
    dls = MLMDataLoaders.from_files(track.corpus, track.tok, valid_pct=0, join=True, **PRESETS["tiny"].sizes())
    first, longer = dict(tokens=args.tokens), dict(tokens=args.tokens // 10, max_seq_len=1024)
    with TemporaryDirectory() as out:
        for name, stages in {
            "in one run, under one schedule": [first, longer],
            "before": [first],
            "extended at the first stage's rate": [first, longer],
            "extended at a fifth of it": [first, longer | {"lr": 1e-3, "max_tokens": 4096}],
        }.items():
            if name.startswith("extended"):  # as a stage that is appended to the finished run
                shutil.copytree(Path(out, "before"), Path(out, name))
            mlm_learner(dls, "tiny").pretrain(Path(out, name), stages=stages)
            long, cut = long_and_cut(Path(out, name, "model"), track, 1024)
            print(f"{name}: {long:.3f} on long rows, {cut:.3f} cut short", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["race", "context"])
    parser.add_argument("corpus")
    parser.add_argument("test")
    parser.add_argument("--out", required=True, help="keeps the tokenizer and each finished run of the race")
    parser.add_argument("--seconds", type=float, default=120, help="for each run of the race")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--only", nargs="+", choices=RECIPES)
    parser.add_argument("--tokens", type=int, default=10_000_000, help="before the context is extended")
    args = parser.parse_args()
    if args.what == "race":
        torch.set_num_threads(1)
    print(machine())
    {"race": race, "context": context}[args.what](Track(args.corpus, args.test, args.out), args)


if __name__ == "__main__":
    main()
