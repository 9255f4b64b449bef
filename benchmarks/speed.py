"""Real tokens a second and peak memory of whole training steps, beside transformers' Trainer.

It needs no network: the weights are random, which take as long to train as any, and the text ships with Python.

fasthugs has its defaults, for a run of 100,000 steps. The peers have the best precision of the device and full rows.

python benchmarks/speed.py --models bert-2x128 tiny
"""

import argparse
import os
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
import torch
from common import PROCESSES, PeakMemory, in_fresh_process, machine
from contenders import BATCHINGS, Job, our_learner, run_bare, run_ours, run_peer
from transformers import AutoConfig, BertConfig, ModernBertConfig, PretrainedConfig, RobertaConfig, XLMRobertaConfig
from transformers.utils.logging import disable_progress_bar

from fasthugs.lm import PRESETS, train_tokenizer
from fasthugs.model.fast.kernels import product
from fasthugs.text.sample import python_reference
from fasthugs.train.pace import keeping_memory
from fasthugs.train.placement import Placement


class Model(NamedTuple):
    config: PretrainedConfig
    tokens: int  # in a step, on a CPU
    steps: int  # in a round, on a CPU
    length: int = 256


def bert(layers: int, width: int) -> BertConfig:
    return BertConfig(
        num_hidden_layers=layers, hidden_size=width, num_attention_heads=width // 64, intermediate_size=4 * width
    )


def preset(name: str) -> ModernBertConfig:
    config = PRESETS[name].config()
    config.vocab_size = PRESETS[name].vocab_size
    return config


ROBERTA = {"max_position_embeddings": 514, "type_vocab_size": 1}
MODELS = {
    "bert-2x128": Model(bert(2, 128), 4096, 10),
    "bert-4x256": Model(bert(4, 256), 4096, 2),
    "distilroberta-base": Model(RobertaConfig(num_hidden_layers=6, vocab_size=50265, **ROBERTA), 1024, 2),
    "bert-base": Model(bert(12, 768), 1024, 2),
    "xlm-roberta-base": Model(XLMRobertaConfig(vocab_size=250002, **ROBERTA), 1024, 2),
    "tiny": Model(preset("tiny"), 2048, 24),
    "mini": Model(preset("mini"), 2048, 4),
    "small": Model(preset("small"), 2048, 3),
    "ModernBERT-base": Model(ModernBertConfig(), 1024, 2),
    "small-long": Model(preset("small"), 4096, 1, length=4096),
}
TRAINER, BARE, OURS = "Trainer", "bare loop", "fasthugs"


class Side(NamedTuple):
    kind: str
    batching: str
    job: Job


def write_model(config: PretrainedConfig, folder: str, corpus: str) -> None:
    tok = train_tokenizer(corpus, min(config.vocab_size, 4096))
    tok.add_tokens([f"[unused{i}]" for i in range(config.vocab_size - len(tok))])  # so that the head keeps its size
    roles = {"pad": tok.pad_token_id, "bos": tok.cls_token_id, "eos": tok.sep_token_id}
    roles |= {"cls": tok.cls_token_id, "sep": tok.sep_token_id}
    config.update({f"{role}_token_id": index for role, index in roles.items()})
    config.save_pretrained(folder), tok.save_pretrained(folder)


def train(side: Side, after_step) -> None:
    disable_progress_bar()
    tempfile.tempdir = os.environ["FASTHUGS_CACHE"] = str(Path(side.job.model).parent)  # which outlives a kill
    if side.kind == OURS:
        run_ours(side.job, our_learner(side.job, join=side.batching == "concatenated"), after_step)
        return
    with keeping_memory() if side.job.keeps_memory else nullcontext():
        if side.kind == BARE:
            run_bare(side.job, after_step)
        else:
            run_peer(side.job, side.batching, after_step, targets_only=True)


def sides_for(job: Job, batching: str, compiles: list[bool]) -> list[Side]:
    "`Trainer` as it is usually set up, then with whatever else has helped it, a bare loop, and fasthugs."
    on_cpu = job.device == "cpu"
    usual = replace(job, precision=Placement.default_precision(torch.device(job.device)), workers=1 if on_cpu else 3)
    tuned = replace(usual, attention="eager", keeps_memory=True, workers=0) if on_cpu else usual
    jobs = dict.fromkeys(replace(one, compile=compiled) for one in (usual, tuned) for compiled in compiles)
    ours = replace(job, precision="auto", compile=None if True in compiles else False)
    bare = Side(BARE, BATCHINGS[0], replace(tuned, compile=True in compiles, workers=0))
    return [*(Side(TRAINER, batching, one) for one in jobs), bare, Side(OURS, batching, ours)]


def contend(side: Side, steps_a_round: int, warm_up: int, pipe) -> None:
    "Train in a process of its own, and stand still between rounds while the other sides run."
    memory, done, tokens, began = PeakMemory(), -warm_up, 0, 0.0

    def after_step(count: int) -> None:
        nonlocal done, tokens, began
        done, tokens = done + 1, tokens + count
        if done >= 0 and done % steps_a_round == 0:
            if side.job.device == "cuda":
                torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated() if side.job.device == "cuda" else memory.bytes
            pipe.send((tokens / (time.perf_counter() - began), peak))
            pipe.recv()
            tokens, began = 0, time.perf_counter()

    train(side, after_step)


def race(sides: list[Side], rounds: int, steps: int) -> list[tuple[list[float], int]]:
    "For each side, the tokens a second of each round, and the peak memory. The sides take turns."
    pipes, processes = [], []
    for side in sides:
        (pipe, theirs), warm_up = PROCESSES.Pipe(), max(steps, 4)
        processes.append(PROCESSES.Process(target=contend, args=(side, steps, warm_up, theirs)))
        processes[-1].start()
        theirs.close()
        pipes.append(pipe)
    try:
        for pipe in pipes:  # they compile side by side, and nothing is timed until all have
            pipe.recv()
        results = [[pipe.send("go") or pipe.recv() for pipe in pipes] for _ in range(rounds)]
    finally:
        for process in processes:
            for child in psutil.Process(process.pid).children() if process.is_alive() else ():  # loader workers
                child.kill()
            process.kill()
            process.join()
    return [([rate for rate, _ in own], own[-1][1]) for own in zip(*results)]


def flops_per_token(job: Job) -> float:
    "The matrix products that a token of a full row needs from us, forward and backward."
    config, targets = AutoConfig.from_pretrained(job.model), 0.15
    width, is_modern = config.hidden_size, config.model_type == "modernbert"
    kinds = config.layer_types if is_modern else ["full_attention"] * config.num_hidden_layers
    keys = [job.length if kind == "full_attention" else min(job.length, config.local_attention) for kind in kinds]
    *layers, last = [4 * width**2 + (2 + is_modern) * width * config.intermediate_size + 2 * width * n for n in keys]
    always = (2 + is_modern) * width**2  # the last layer's keys and values, and ModernBERT's queries
    return 6 * (sum(layers) + always + targets * (last - always + width * (width + config.vocab_size)))


def matmul_rate(device: str, precision: str) -> float:
    "The best rate of large products by either of torch's libraries, in operations a second."
    size, dtype = 8192 if device == "cuda" else 1536, torch.bfloat16 if precision == "bf16" else torch.float32
    a, seconds = torch.randn(size, size, device=device, dtype=dtype), []
    for multiply in [torch.nn.functional.linear, *([product] if device == "cpu" else [])] * 24:
        began = time.perf_counter()
        multiply(a, a)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def profile(side: Side) -> str:
    "Where torch spends one of our steps on a CPU."
    kinds = {
        "CompiledFxGraph": "compiled loops",
        "mm": "products",
        "softmax": "the loss",
        "_linear_pointwise": "products",
        "adam": "optimizer",
    }
    seconds, schedule = Counter(), torch.profiler.schedule(wait=3, warmup=1, active=1, repeat=1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], schedule=schedule) as profiler:
        train(
            side._replace(job=replace(side.job, steps=5, compile=side.job.compile is None)),
            lambda tokens: profiler.step(),
        )
    for event in profiler.key_averages():
        seconds[next((kind for part, kind in kinds.items() if part in event.key), "the rest")] += (
            event.self_cpu_time_total
        )
    return ", ".join(f"{kind} {spent / seconds.total():.0%}" for kind, spent in seconds.most_common())


def report(name: str, sides: list[Side], results: list[tuple[list[float], int]]) -> None:
    "A line for each side, with ours, which is the last, beside it."
    ours, (rates, _) = sides[-1], results[-1]
    for side, (theirs, peak) in zip(sides, results):
        ratios = [a / b for a, b in zip(rates, theirs)]
        job = side.job
        used = {"compiled": job.compile, f"{job.workers} worker(s)": job.workers, "tuned malloc": job.keeps_memory}
        how = ", ".join([job.precision, job.attention, *filter(used.get, used)]) if side is not ours else "defaults"
        ratio = "" if side is ours else f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"| {name} | {side.kind} | {how} | {median(theirs):,.0f} | {ratio} | {peak / 1e6:,.0f} |")
    limit = max(in_fresh_process(matmul_rate, job.device, sides[0].job.precision) for _ in range(3))  # it drifts
    share = median(rates) * flops_per_token(ours.job) / limit
    print(f"| {name} | our share of the matmul rate | {share:.0%} of {limit / 1e9:,.0f} GFLOP/s |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", help="in place of the built-in text")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, help="in a step")
    parser.add_argument("--profile", action="store_true", help="also show where our step goes, on a CPU")
    parser.add_argument("--batching", choices=BATCHINGS, default=BATCHINGS[0], help="ours are joined or sorted")
    parser.add_argument("--no-compile", action="store_true", help="on any side")
    args = parser.parse_args()
    card = f"; {in_fresh_process(torch.cuda.get_device_name)}" if args.device == "cuda" else ""
    print(
        machine() + card,
        "",
        "| model | side | how | tokens/s | ours over it (range) | peak MB |",
        "|---" * 6 + "|",
        sep="\n",
    )
    for name in args.models:
        config, tokens, steps, length = MODELS[name]
        tokens, steps = (16384, 20) if args.device == "cuda" else (tokens, steps)
        with tempfile.TemporaryDirectory() as folder:
            if not (corpus := args.corpus):
                lines = (" ".join(text.split()) for text in python_reference() * (20 if args.device == "cuda" else 1))
                Path(corpus := f"{folder}/text.txt").write_text("\n".join(lines), encoding="utf-8")
            write_model(config, f"{folder}/model", corpus)
            job = Job(corpus, f"{folder}/model", args.tokens or tokens, 100_000, args.device, length=length)
            sides = in_fresh_process(sides_for, job, args.batching, [False] if args.no_compile else [False, True])
            report(name, sides, race(sides, args.rounds, steps))
            if args.profile:
                print(f"| {name} | our step | {in_fresh_process(profile, sides[-1])} |", flush=True)


if __name__ == "__main__":
    main()
