"""The validation loss that fasthugs and Trainer reach from one checkpoint in the same steps.

python benchmarks/convergence.py --corpus medical.csv
"""

import argparse

from common import machine
from contenders import Job, our_learner, run_ours, run_peer

from fasthugs.lm import read_documents

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    job, ours, peers = Job(args.corpus, args.model, tokens=768, steps=args.steps, lr=2e-4), [], []
    learn, judge = (our_learner(job, pretrained=True, valid_pct=0.05) for _ in range(2))
    with learn.no_bar(), judge.no_bar():
        print(machine(), f"before: {learn.validate()[0]:.3f}", sep="\n")
        run_ours(job, learn, ours.append)
        print(f"fasthugs: {learn.validate()[0]:.3f} after {sum(ours):,} tokens")
        texts, [(_, training)] = list(read_documents(args.corpus)), judge.dls.train_ds.parts
        run_peer(job, "length-grouped", peers.append, judge.hf_model, [texts[index] for index in training])
        print(f"Trainer: {judge.validate()[0]:.3f} after {sum(peers):,} tokens")
