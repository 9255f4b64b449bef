"""The validation loss after adapting for a few steps, with the defaults and without the least warm-up.

python benchmarks/short_runs.py medical.csv wikipedia.jsonl
"""

import argparse
import sys
from contextlib import redirect_stdout
from tempfile import TemporaryDirectory

from common import machine, require_finished

from fasthugs.lm import MLMDataLoaders, TrainingState, mlm_learner


def adapt(corpus: str, model: str, steps: int, min_warmup: int | None) -> TrainingState:
    dls = MLMDataLoaders.from_files(corpus, model, max_seq_len=128, max_tokens=2048)
    with TemporaryDirectory() as run, redirect_stdout(sys.stderr):
        require_finished(state := mlm_learner(dls).pretrain(run, steps=steps, eval_every=steps, min_warmup=min_warmup))
    return state


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--steps", nargs="+", type=int, default=[10, 40, 400])
    args = parser.parse_args()
    print(machine())
    for corpus in args.corpora:
        for steps in args.steps:
            ours, without = (adapt(corpus, args.model, steps, least) for least in (None, 0))
            losses = (figures["valid_loss"] for figures in (ours.first_metrics, ours.metrics, without.metrics))
            print(
                "{}, {} steps: {:.2f} before, {:.2f} after ({:.2f} without)".format(corpus, steps, *losses), flush=True
            )
