"""Memory, speed, disk and forgetting of LoRA beside full training, for the same steps on the same batches.

python benchmarks/lora.py --domain medical.csv --general wikipedia.jsonl
"""

import argparse
import statistics
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from common import PeakMemory, in_fresh_process, machine, require_finished

from fasthugs.lm import MLMDataLoaders, mlm_learner, read_documents


def adapt(args, rank, lr):
    domain, general = (list(dict.fromkeys(read_documents(path))) for path in (args.domain, args.general))
    sizes = {"max_seq_len": 128, "max_tokens": args.max_tokens}
    dls = MLMDataLoaders.from_source(domain[args.held_out :], args.model, valid=domain[: args.held_out], **sizes)
    memory = PeakMemory()
    with TemporaryDirectory() as run, redirect_stdout(sys.stderr):
        watch = {"general": general[:: len(general) // (2 * args.held_out)]}
        state = mlm_learner(dls, lora=rank or None).pretrain(
            run, steps=args.steps, eval_every=args.steps, lr=lr, watch=watch, restore_best=False
        )
        require_finished(state)
        rates = pd.read_json(Path(run, "metrics.jsonl"), lines=True)["tokens_per_second"].dropna()
        files = max(Path(run).glob("checkpoints/step-*")).rglob("*")
        costs = {"tokens/s": statistics.median(rates), "checkpoint MB": sum(f.stat().st_size for f in files) / 1e6}
    return state.first_metrics, state.metrics | costs | {"peak MB": memory.bytes / 1e6}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--domain", required=True)
    parser.add_argument("--general", required=True)
    parser.add_argument("--model", default="distilbert/distilroberta-base")
    parser.add_argument("--runs", nargs="+", default=["0", "8"], help="RANK or RANK:LR; rank 0 is full training")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--max-tokens", type=int, default=1024)
    parser.add_argument("--held-out", type=int, default=50, help="documents of the domain")
    args, rows = parser.parse_args(), {}
    for run in args.runs:
        rank, _, lr = run.partition(":")
        rows["before"], rows[run] = in_fresh_process(adapt, args, int(rank), float(lr) if lr else None)
    table = pd.DataFrame.from_dict(rows, orient="index").filter(regex="loss|/s|MB")
    print(machine(), table.to_string(float_format="%.3f"), sep="\n")
