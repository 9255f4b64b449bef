"""Time and memory of `fasthugs prepare` with workers, beside one thread and beside `datasets.map`.

python benchmarks/preparing.py novels.txt --megabytes 200 2000

The corpus is generated from the paragraphs of the given text, as gzipped JSON lines. Each side is a whole command, and
its memory is the peak of all its processes together, without mapped files.
"""

import argparse
import gzip
import json
import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

LENGTH, FILE_BYTES = 512, 25e6


def generate(folder: Path, paragraphs: list[str], megabytes: int) -> None:
    "Documents of a dozen paragraphs, drawn at random."
    draw = random.Random(0)
    folder.mkdir()
    for number in range(round(megabytes * 1e6 / FILE_BYTES)):
        with gzip.open(folder / f"{number:04d}.jsonl.gz", "wb", compresslevel=1) as file:
            while file.tell() < FILE_BYTES:
                text = "\n".join(draw.choices(paragraphs, k=12))
                file.write(json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n")


def peer(corpus: str, model: str, out: str) -> None:
    "What `run_mlm.py` does before it trains, without the columns that its collator can do without."
    from datasets import load_dataset
    from transformers import AutoTokenizer

    tok = AutoTokenizer.from_pretrained(model)

    def tokenized(batch: dict) -> dict:
        return tok(batch["text"], return_attention_mask=False, return_token_type_ids=False, verbose=False)

    def grouped(batch: dict) -> dict:
        ids = list(chain(*batch["input_ids"]))
        return {"input_ids": [ids[start : start + LENGTH] for start in range(0, len(ids) - LENGTH + 1, LENGTH)]}

    texts = load_dataset("json", data_files=f"{corpus}/*", split="train", cache_dir=out, num_proc=2)
    texts.map(tokenized, batched=True, num_proc=2, remove_columns=["text"]).map(grouped, batched=True, num_proc=2)


def measured(command: list[str], one_core: bool = False) -> tuple[float, int]:
    began, peak, return_code = time.perf_counter(), 0, None
    pin = (lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])) if one_core else None
    process = psutil.Popen(command, preexec_fn=pin, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while return_code is None:
        with suppress(psutil.Error):
            memories = [one.memory_info() for one in (process, *process.children(recursive=True))]
            peak = max(peak, sum(memory.rss - memory.shared for memory in memories))
        with suppress(psutil.TimeoutExpired):  # seldom, or looking would take a part of the second core
            return_code = process.wait(1)
    if return_code:
        raise SystemExit(f"{' '.join(command)} failed.")
    return time.perf_counter() - began, peak


def seconds_to_start(store: Path, model: str) -> str:
    from fasthugs.lm import MLMDataLoaders
    from fasthugs.text.vocabulary.vocab import Vocab

    vocab, began = Vocab(model), time.perf_counter()
    (dls := MLMDataLoaders.from_files(store, vocab, max_seq_len=LENGTH)).one_batch()
    seconds, own = time.perf_counter() - began, dls.train.plan.parts[0][0]
    return f"{len(own):,} documents, {len(own.tokens):,} tokens; the first batch after {seconds:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--model", default="FacebookAI/roberta-base", help="whose tokenizer to use")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--near-dedupe", action="store_true", help="time that too")
    args = parser.parse_args()
    from common import machine

    from fasthugs.lm import read_documents

    print(machine(), flush=True)
    for megabytes in args.megabytes:
        with TemporaryDirectory() as scratch:
            generate(corpus := Path(scratch, "corpus"), list(read_documents(args.text)), megabytes)
            out = Path(scratch, "out")
            ours = [sys.executable, "-m", "fasthugs", "prepare", str(corpus), "--model", args.model, "--out", str(out)]
            call = f"from preparing import peer; peer({str(corpus)!r}, {args.model!r}, {str(out)!r})"
            sides = {
                "two workers": [*ours, "--workers", "2"],
                "one thread": ours,
                "datasets.map": [
                    sys.executable,
                    "-c",
                    f"import sys; sys.path += [{str(Path(__file__).parent)!r}]; {call}",
                ],
            } | ({"two workers, near-copies": [*ours, "--workers", "2", "--near-dedupe"]} if args.near_dedupe else {})
            for name, command in sides.items():
                seconds, memory = measured(command, one_core=name == "one thread")
                note = f"; {seconds_to_start(out, args.model)}" if name == "two workers" else ""
                print(f"{megabytes} MB, {name}: {seconds:.1f} s, {memory / 1e6:,.0f} MB{note}", flush=True)
                shutil.rmtree(out)


if __name__ == "__main__":
    main()
