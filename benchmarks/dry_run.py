"""What a dry run predicts, beside what the run then takes. Each has a fresh process, as on the command line.

python benchmarks/dry_run.py --corpus wikipedia.jsonl
"""

import argparse
import io
import time
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from common import PeakMemory, in_fresh_process, machine

from fasthugs.lm import MLMDataLoaders, mlm_learner, read_documents
from fasthugs.runs.dry_run import dry_run

SMALL = "google/bert_uncased_L-2_H-128_A-2"
CASES = {  # the model, the options of the data, and the settings of the run
    "2 x 128 BERT, 16 rows, an epoch": (SMALL, {"max_seq_len": 128}, {"epochs": 1}),
    "the same, long rows, accumulated, often validated": (
        SMALL,
        {"max_tokens": 1024},
        {"steps": 40, "accumulate": 4, "eval_every": 5},
    ),
    "preset tiny from scratch, Muon": ("tiny", {"max_seq_len": 128, "max_tokens": 2048}, {"steps": 100}),
    "DistilRoBERTa, 512 tokens": (
        "distilbert/distilroberta-base",
        {"max_seq_len": 128, "max_tokens": 512, "valid_pct": 0.01},
        {"steps": 30, "save_every": 15},
    ),
}


def measure(case: str, corpus: str, documents: int, is_dry: bool) -> dict[str, float]:
    model, options, settings = CASES[case]
    texts = list(islice(read_documents(corpus), documents))
    with TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
        dls = MLMDataLoaders.from_texts(texts, SMALL if model == "tiny" else model, cache_dir=scratch, **options)
        learn, out = mlm_learner(dls, model), Path(scratch) / "run"
        memory, began = PeakMemory(), time.perf_counter()
        if is_dry:
            report = dry_run(learn, out, **settings)
            return {"seconds": report.seconds, "memory": report.peak_memory, "took": time.perf_counter() - began}
        learn.pretrain(out, **settings)
        return {"seconds": time.perf_counter() - began, "memory": memory.start + memory.bytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--documents", type=int, default=3000)
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)), help="by position, from 0")
    args = parser.parse_args()
    print(machine(), "\n\n| run | dry run took | predicted | run took | error | memory predicted | memory used |")
    print("|---|---|---|---|---|---|---|")
    for case in (list(CASES)[position] for position in args.cases):
        dry, real = (in_fresh_process(measure, case, args.corpus, args.documents, is_dry) for is_dry in (True, False))
        seconds = [f"{value:.1f} s" for value in (dry["took"], dry["seconds"], real["seconds"])]
        memory = [f"{each['memory'] / 1e6:,.0f} MB" for each in (dry, real)]
        print(
            "|", " | ".join([case, *seconds, f"{dry['seconds'] / real['seconds'] - 1:+.0%}", *memory]), "|", flush=True
        )


if __name__ == "__main__":
    main()
