"""Real tokens a second and peak memory of whole training steps, beside transformers' Trainer.

python benchmarks/speed.py --corpus wikipedia.jsonl
"""

import argparse
import time
from dataclasses import replace
from statistics import median
from tempfile import TemporaryDirectory

import torch
from common import PROCESSES, PeakMemory, machine
from contenders import BATCHINGS, Job, our_learner, run_ours, run_peer
from transformers import AutoConfig, AutoTokenizer, BertConfig, ModernBertConfig, RobertaConfig, XLMRobertaConfig
from transformers.utils.logging import disable_progress_bar

from fasthugs.lm import read_documents, train_tokenizer
from fasthugs.model.kernels import product


def bert(layers: int, width: int) -> BertConfig:
    return BertConfig(
        num_hidden_layers=layers, hidden_size=width, num_attention_heads=width // 64, intermediate_size=4 * width
    )


ROBERTA = {"max_position_embeddings": 514, "type_vocab_size": 1}
# The architecture, whose tokenizer it has, and on a CPU the tokens in a step and the steps in a round.
MODELS = {
    "bert-2x128": (bert(2, 128), "google/bert_uncased_L-2_H-128_A-2", 4096, 3),
    "bert-4x256": (bert(4, 256), "google/bert_uncased_L-2_H-128_A-2", 4096, 2),
    "distilroberta-base": (
        RobertaConfig(num_hidden_layers=6, vocab_size=50265, **ROBERTA),
        "distilbert/distilroberta-base",
        2048,
        1,
    ),
    "bert-base": (bert(12, 768), "google/bert_uncased_L-2_H-128_A-2", 2048, 1),
    "ModernBERT-base": (ModernBertConfig(), "answerdotai/ModernBERT-base", 1024, 1),
    "xlm-roberta-base": (XLMRobertaConfig(vocab_size=250002, **ROBERTA), "FacebookAI/xlm-roberta-base", 1024, 1),
}


def write_model(name: str, folder: str, corpus: str, offline: bool) -> None:
    "Both sides start from random weights, which take as long to train as any."
    config, source = MODELS[name][:2]
    if offline:
        tok = train_tokenizer(corpus, config.vocab_size)
        tok.add_tokens([f"[unused{i}]" for i in range(config.vocab_size - len(tok))])  # so that the head keeps its size
    else:
        tok = AutoTokenizer.from_pretrained(source)
    config.pad_token_id = tok.pad_token_id
    config.save_pretrained(folder), tok.save_pretrained(folder)


def contend(job: Job, batching: str | None, steps_a_round: int, warm_up: int, pipe) -> None:
    "Train in a process of its own, and stand still between rounds while the other side runs."
    disable_progress_bar()
    memory, done, tokens, began = PeakMemory(), -warm_up, 0, 0.0

    def after_step(count: int) -> None:
        nonlocal done, tokens, began
        done, tokens = done + 1, tokens + count
        if done >= 0 and done % steps_a_round == 0:
            if job.device == "cuda":
                torch.cuda.synchronize()
            pipe.send((tokens, time.perf_counter() - began))
            pipe.recv()
            tokens, began = 0, time.perf_counter()

    run_peer(job, batching, after_step) if batching else run_ours(job, our_learner(job), after_step)
    pipe.send(torch.cuda.max_memory_allocated() if job.device == "cuda" else memory.bytes)


def race(sides: list[tuple[Job, str | None]], rounds: int, steps: int) -> list[tuple[list[tuple[int, float]], int]]:
    "For each side, the tokens and seconds of each round, and the peak memory. The sides take turns."
    pipes, processes, timings = [], [], [[] for _ in sides]
    for job, batching in sides:
        pipe, theirs = PROCESSES.Pipe()
        job = replace(job, steps=steps * (rounds + 1))  # the first round warms up
        processes.append(PROCESSES.Process(target=contend, args=(job, batching, steps, steps, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        pipe.recv()
        pipes.append(pipe)
    for _ in range(rounds):
        for pipe, timing in zip(pipes, timings):
            pipe.send("go")
            timing.append(pipe.recv())
    peaks = [pipe.send("finish") or pipe.recv() for pipe in pipes]
    for process in processes:
        process.join()
    return list(zip(timings, peaks))


def flops_per_token(job: Job) -> float:
    "The matrix products that a real token needs from us, forward and backward."
    config, tok = AutoConfig.from_pretrained(job.model), AutoTokenizer.from_pretrained(job.model)
    lengths = [min(len(ids), 256) for ids in tok(list(read_documents(job.corpus)), verbose=False)["input_ids"]]
    width, layers, targets = config.hidden_size, config.num_hidden_layers, 0.15
    attention = 2 * width * sum(n * n for n in lengths) / sum(lengths)
    layer = (
        4 * width**2 + (3 if config.model_type == "modernbert" else 2) * width * config.intermediate_size + attention
    )
    last = 2 * width**2 + targets * (layer - 2 * width**2)
    return 6 * ((layers - 1) * layer + last + targets * width * (width + config.vocab_size))


def matmul_rate(device: str) -> float:
    "The best rate of large products by either of torch's libraries, in operations a second."
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (1536, torch.float32)
    a, seconds = torch.randn(size, size, device=device, dtype=dtype), []
    for multiply in [torch.nn.functional.linear, *([product] if device == "cpu" else [])] * 8:
        began = time.perf_counter()
        multiply(a, a)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--batchings", nargs="+", choices=BATCHINGS, default=BATCHINGS, help="the peer's, to choose from"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--compile", action="store_true", help="compile both sides")
    parser.add_argument("--offline", action="store_true", help="train the tokenizers on the corpus")
    args = parser.parse_args()
    print(
        machine(),
        "",
        "| model | tokens a step | peer's batches | peer tokens/s | ours | ratio (range) | peer MB | ours | share of "
        "matmul rate |",
        "|---" * 9 + "|",
        sep="\n",
        flush=True,
    )
    batchings, notes = args.batchings, []
    for name in args.models:
        tokens, steps = (16384, 30) if args.device == "cuda" else MODELS[name][2:]
        with TemporaryDirectory() as folder:
            write_model(name, folder, args.corpus, args.offline)
            job, best = Job(args.corpus, folder, tokens, 0, args.device, args.compile), batchings[0]
            if len(batchings) > 1:
                trials = {batching: race([(job, batching)], 2, steps)[0][0] for batching in batchings}
                rates = {
                    batching: sum(n for n, _ in trial) / sum(s for _, s in trial) for batching, trial in trials.items()
                }
                best = max(rates, key=rates.get)
                notes.append(
                    f"{name}, the peer's trials in tokens/s: "
                    + ", ".join(f"{b} {rate:,.0f}" for b, rate in rates.items())
                )
                batchings = [
                    batching for batching in batchings if rates[batching] > 0.6 * rates[best]
                ]  # the rest never catch up
            (peer, peer_memory), (ours, our_memory) = race([(job, best), (job, None)], args.rounds, steps)
            peer, ours, limit = [n / s for n, s in peer], [n / s for n, s in ours], matmul_rate(args.device)
            ratios, share = [a / b for a, b in zip(ours, peer)], median(ours) * flops_per_token(job) / limit
        speeds = (
            f"{median(peer):,.0f} | {median(ours):,.0f} | {median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        )
        memories = f"{peer_memory / 1e6:,.0f} | {our_memory / 1e6:,.0f}"
        print(
            f"| {name} | {tokens} | {best} | {speeds} | {memories} | {share:.0%} of {limit / 1e9:,.0f} GFLOP/s |",
            flush=True,
        )
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
