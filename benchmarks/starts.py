"""Which start to choose, and what each ingredient of a transplant brings.

python benchmarks/starts.py choice --corpus TRAIN --test TEST --steps 0 100 300
python benchmarks/starts.py transplant --corpus TRAIN --test TEST --out DIR
python benchmarks/starts.py embeddings-first --corpus TRAIN --test TEST --model DIR
"""

import argparse
import random
import re
import time
from contextlib import redirect_stdout
from io import StringIO
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from common import machine, require_finished
from transformers import AutoTokenizer

from fasthugs.lm import (
    Callback,
    MLMDataLoaders,
    Schedule,
    extend_tokenizer,
    mlm_learner,
    read_documents,
    train_tokenizer,
    transplant,
)
from fasthugs.model.fast.attention import Targets
from fasthugs.model.fitting import vocabulary_weights

SMALL, MULTILINGUAL = "google/bert_uncased_L-2_H-128_A-2", "distilbert/distilbert-base-multilingual-cased"


def cloze(test: str, passages: int) -> list[tuple[str, list[tuple[int, int]]]]:
    "The first 40 words of some documents, each with the spans of the 15% of its words that are to be guessed."
    rng, texts = random.Random(0), [" ".join(text.split()[:40]) for text in read_documents(test)]
    chosen = rng.sample(texts, min(passages, len(texts)))
    return [(text, [m.span() for m in re.finditer(r"[^\W\d_]+", text) if rng.random() < 0.15]) for text in chosen]


@torch.no_grad()
def loss_per_word(learn, passages) -> float:
    """Nats for a whole hidden word, which unlike those for a token compare between tokenizers.

    A word's pieces are guessed from the left, each given those before it. The number of masks is a hint.
    """
    model, vocab, total = learn.model.eval(), learn.model.vocab, 0.0
    for text, spans in passages:
        encoded = vocab.tok(text, return_offsets_mapping=True)
        ids, place = torch.tensor(encoded["input_ids"]), torch.full((len(encoded["input_ids"]),), -1)
        for start, end in spans:
            inside = [n for n, (a, b) in enumerate(encoded["offset_mapping"]) if a < end and b > start]
            place[inside] = torch.arange(len(inside))
        if spans:
            rounds = torch.arange(int(place.max()) + 1)[:, None]
            logits = model(torch.where(place >= rounds, vocab.mask_id, ids), Targets.where(place == rounds))
            total += F.cross_entropy(logits, ids.expand(len(rounds), -1)[place == rounds], reduction="sum").item()
    return total / sum(len(spans) for _, spans in passages)


def trained(args, tok, model, steps, **settings):
    dls = MLMDataLoaders.from_source(
        args.corpus, tok, valid=args.test, max_seq_len=128, max_tokens=args.max_tokens, device="cpu"
    )
    learn = mlm_learner(dls, model)
    dls.loaders[1] = dls.test_dl(list(read_documents(args.test))[: args.documents])
    if steps:
        with TemporaryDirectory() as run, redirect_stdout(StringIO()):
            learn.pretrain(run, steps=steps, eval_every=steps, restore_best=False, precision=args.precision, **settings)
        require_finished(learn.state)
    return learn


def choice(args) -> None:
    "Each start after the same numbers of steps and tokens."
    model, passages, size = args.model or SMALL, cloze(args.test, 400), args.vocab_size or 8192
    uncased = AutoTokenizer.from_pretrained(model).tokenize("A") == ["a"]  # which makes a word easier to guess
    with TemporaryDirectory() as moved:
        transplant(model, args.corpus, moved, vocab_size=size)
        starts = {
            "adapt": (model, model, args.lr),
            "extend": (extend_tokenizer(model, args.corpus), model, args.lr),
            "transplant": (moved, moved, args.lr),
            "scratch": (train_tokenizer(args.corpus, size, "wordpiece", lowercase=uncased), "tiny", None),
        }
        print(f"{'nats a word, at step':<20}" + "".join(f"{steps:>8}" for steps in args.steps))
        for name in args.only or starts:
            tok, start, lr = starts[name]
            losses = (loss_per_word(trained(args, tok, start, steps, lr=lr), passages) for steps in args.steps)
            print(f"{name:<20}" + "".join(f"{loss:>8.2f}" for loss in losses), flush=True)


def transplanting(args) -> None:
    "The report and the time of one transplant."
    began, cpu = time.perf_counter(), time.process_time()
    size = args.vocab_size or 16_384
    print(transplant(args.model or MULTILINGUAL, args.corpus, args.out, vocab_size=size, valid=args.test))
    print(f"{time.perf_counter() - began:.0f} s, and {time.process_time() - cpu:.0f} s of CPU")


class EmbeddingsFirst(Callback):
    "Trains only the tables with a row for each token, at `factor` times the rate, for the first `steps`."

    order, run_valid = Schedule.order + 1, False

    def __init__(self, steps: int, factor: float) -> None:
        self.steps, self.factor = steps, factor

    def before_batch(self) -> None:
        is_first, tables = self.learn.state.step < self.steps, set(map(id, vocabulary_weights(self.learn.hf_model)))
        for weight in self.learn.hf_model.parameters():
            weight.requires_grad_(not is_first or id(weight) in tables)
        if is_first:
            self.learn.opt.set_hyper("lr", [hyper["lr"] * self.factor for hyper in self.learn.opt.hypers])


def embeddings_first(args) -> None:
    "A transplanted model with and without a first third in which only the embeddings train."
    steps = max(args.steps)
    phases = {"none": None, "same-rate": 1, "tenfold-rate": 10}
    for name in args.only or phases:
        cbs = [EmbeddingsFirst(steps // 3, phases[name])] if phases[name] else []
        cpu = time.process_time()
        loss = trained(args, args.model, args.model, steps, lr=args.lr, cbs=cbs).state.metrics["valid_loss"]
        print(f"{name:<14}{loss:>7.3f}{time.process_time() - cpu:>6.0f} s of CPU", flush=True)


if __name__ == "__main__":
    parts = {"choice": choice, "transplant": transplanting, "embeddings-first": embeddings_first}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--test", required=True, help="text that the corpus lacks")
    parser.add_argument("--model")
    parser.add_argument("--out", help="for the transplanted model")
    parser.add_argument("--vocab-size", type=int)
    parser.add_argument("--steps", type=int, nargs="+", default=[0, 300])
    parser.add_argument("--max-tokens", type=int, default=2048)
    parser.add_argument("--lr", type=float, default=1e-3, help="for the pretrained starts")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--documents", type=int, default=100, help="of the test text, for a loss by tokens")
    parser.add_argument("--only", nargs="+", help="rows of the table")
    args = parser.parse_args()
    print(machine())
    parts[args.part](args)
