"""Does a halved model do better with its teacher than without, at equal steps and at equal time?

    python benchmarks/distilling.py corpus.jsonl

The student is the teacher with half its layers and the corpus's vocabulary. It trains three times on the same
sequence of batches, each time with a whole schedule: with the teacher, alone for as many steps, and alone for as long.
Time is one thread's CPU seconds in the training steps (time.process_time), so waiting for a core does not count.
"""

import argparse
import time
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from common import machine, require_finished
from transformers import AutoConfig

from fasthugs import lm


class CpuClock(lm.Callback):
    "Adds up the CPU seconds of the training batches."

    run_valid, seconds = False, 0.0

    def before_batch(self):
        self.started = time.process_time()

    def after_step(self):
        self.seconds += time.process_time() - self.started


def learner(args, texts, folder, **options):
    sizes = {"max_seq_len": args.max_seq_len, "bs": args.bs, "join": True, "seed": args.seed, "valid_pct": 0}
    dls = lm.MLMDataLoaders.from_texts(texts, folder / "student", device="cpu", cache_dir=folder / "cache", **sizes)
    return lm.mlm_learner(dls, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--teacher", default="distilbert/distilroberta-base")
    parser.add_argument("--documents", type=int, default=1500, help="how many to take; each tenth is held out")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--bs", type=int, default=8)
    parser.add_argument("--max-seq-len", type=int, default=64)
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--seed", type=int, default=42)
    args = parser.parse_args()
    torch.set_num_threads(1)

    documents = list(islice(lm.read_documents(args.corpus), args.documents))
    texts, held_out = [text for n, text in enumerate(documents) if n % 10], documents[::10]
    scratch, rows = TemporaryDirectory(), []
    folder, half = Path(scratch.name), AutoConfig.from_pretrained(args.teacher).num_hidden_layers // 2
    sizes = lm.shrink(args.teacher, documents, folder / "student", layers=half, cache_dir=folder / "cache")
    lm.shrink(args.teacher, documents, folder / "whole", cache_dir=folder / "cache")

    def measure(name, learn, steps=0):
        clock = CpuClock()
        if steps:
            require_finished(learn.pretrain(folder / f"run-{len(rows)}", steps=steps, lr=args.lr, cbs=clock))
        with learn.no_bar():
            loss, accuracy, _ = learn.test(held_out, seed=0)
        rows.append(f"| {name} | {steps} | {clock.seconds:.0f} | {loss:.3f} | {accuracy:.1%} |")
        print(rows[-1], flush=True)
        return clock.seconds

    measure("all layers, on the student's vocabulary", learner(args, texts, folder, model=folder / "whole"))
    measure("half the layers, untrained", learner(args, texts, folder))
    taught = measure("with its teacher", learner(args, texts, folder, teacher=args.teacher), args.steps)
    alone = measure("alone, equal steps", learner(args, texts, folder), args.steps)
    measure("alone, equal time", learner(args, texts, folder), round(args.steps * taught / alone))

    print(f"\n{machine()}; one thread\n\n{sizes.T}\n")
    print("| | steps | CPU seconds | held-out loss | accuracy |\n|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
