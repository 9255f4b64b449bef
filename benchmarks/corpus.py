"""Time and memory of building token stores, and the wait for the first batch of a huge one.

python benchmarks/corpus.py --corpus wikipedia.jsonl
"""

import argparse
import hashlib
import itertools
import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import PeakMemory, in_fresh_process, machine
from tokenizers import Tokenizer

from fasthugs.folders import digest
from fasthugs.lm import MLMDataLoaders, list_cache, prepare, read_documents
from fasthugs.text.vocabulary.vocab import Vocab


def write_text(path: Path, texts: list[str], megabytes: int) -> None:
    "The corpus over and over, numbered so that no two documents are the same."
    with path.open("wb") as file:
        for number, text in enumerate(itertools.cycle(texts)):
            file.write(f"{number} {' '.join(text.split())}\n".encode())
            if file.tell() >= megabytes * 1e6:
                return


def build(path: Path, model: str) -> dict:
    vocab, cache = Vocab(model), path.with_suffix(".cache")
    memory, began = PeakMemory(), time.perf_counter()
    dls = MLMDataLoaders.from_files(path, vocab, max_seq_len=256, cache_dir=cache)
    seconds = time.perf_counter() - began
    for _ in itertools.islice(dls.train, 2000):
        pass
    [store] = list_cache(cache)
    size = sum(file.stat().st_size for file in store.path.iterdir())
    return {
        "seconds": seconds,
        "memory": memory.bytes,
        "rows": dls.train.n + dls.valid.n,
        "tokens": len(store.tokens),
        "size": size,
    }


def bare_tokenizer(path: Path, model: str) -> float:
    "Seconds for `tokenizers` alone, by its faster call, on text already in memory and without fetching the ids."
    backend, lines = Tokenizer.from_str(Vocab(model).tok.backend_tokenizer.to_str()), path.read_text().splitlines()
    began = time.perf_counter()
    for start in range(0, len(lines), 2000):
        backend.encode_batch_fast(lines[start : start + 2000], add_special_tokens=False)
    return time.perf_counter() - began


def write_synthetic(folder: Path, model: str, rows: int) -> None:
    "A store of `rows` random documents of 4 to 28 tokens."
    generator, vocab = np.random.default_rng(0), Vocab(model)
    store = prepare(["a seed for the manifest"], vocab, folder)
    offsets = np.concatenate([[0], np.cumsum(generator.integers(4, 29, rows))])
    offsets.tofile(folder / "offsets.bin")
    for name in ("hashes", "keys"):
        generator.integers(1 << 63, size=rows).tofile(folder / f"{name}.bin")
    np.resize(generator.choice(vocab.ordinary_ids, 1 << 20).astype(store.dtypes["tokens"]), offsets[-1]).tofile(
        folder / "tokens.bin"
    )
    sums = {file.stem: hashlib.sha256(file.read_bytes()).hexdigest() for file in folder.glob("*.bin")}
    checks = {"content": digest([sums[name] for name in store.dtypes]), "keys": sums["keys"]}
    (folder / "fasthugs-store.json").write_text(
        json.dumps(store.manifest | {"documents": rows, "tokens": int(offsets[-1])} | checks)
    )


def first_batch(folder: Path, model: str) -> tuple[float, int]:
    vocab = Vocab(model)
    memory, began = PeakMemory(), time.perf_counter()
    MLMDataLoaders.from_files(folder, vocab, max_seq_len=256, bs=64).one_batch()
    return time.perf_counter() - began, memory.bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2", help="whose tokenizer to use")
    parser.add_argument("--megabytes", type=int, nargs="*", default=[100, 1000])
    parser.add_argument("--rows", type=int, default=50_000_000, help="in the synthetic store")
    args, results = parser.parse_args(), []
    print(machine(), flush=True)
    with TemporaryDirectory() as scratch:
        for megabytes in args.megabytes:
            write_text(path := Path(scratch, f"{megabytes}.txt"), list(read_documents(args.corpus)), megabytes)
            results.append(r := in_fresh_process(build, path, args.model))
            print(
                f"{megabytes} MB: {r['seconds']:.1f} s, {r['rows']:,} rows, "
                f"{r['size'] / r['tokens']:.2f} bytes a token, peak memory {r['memory'] / 1e6:.0f} MB",
                flush=True,
            )
            if len(results) == 1:
                bare = in_fresh_process(bare_tokenizer, path, args.model)
                print(
                    f"  tokenizers alone: {bare:.1f} s, so we run at {bare / r['seconds']:.0%} of its speed", flush=True
                )
            else:
                growth = (r["memory"] - results[0]["memory"]) / (r["rows"] - results[0]["rows"])
                print(f"  memory grew by {growth:.0f} bytes for each further row", flush=True)
        in_fresh_process(write_synthetic, Path(scratch, "store"), args.model, args.rows)
        seconds, memory = in_fresh_process(first_batch, Path(scratch, "store"), args.model)
        print(
            f"{args.rows:,} rows: first batch after {seconds:.1f} s, peak memory {memory / args.rows:.0f} bytes a row"
        )


if __name__ == "__main__":
    main()
