"""Minimal pairs, beside a loop over stock transformers that batches the masked copies of each sentence.

python benchmarks/probing.py blimp.jsonl --model google/bert_uncased_L-2_H-128_A-2 --every 10
"""

import argparse
import json
import statistics
import time

import torch

from fasthugs.lm import load_pretrained
from fasthugs.probes.likelihood import Pairs
from fasthugs.probes.options import ProbeOptions
from fasthugs.text.options import ReadOptions


@torch.inference_mode()
def stock_score(model, tok, sentence: str) -> float:
    ids = torch.tensor(tok.encode(sentence))
    places = torch.arange(1, len(ids) - 1)
    copies = ids.repeat(len(places), 1)
    copies[places - 1, places] = tok.mask_token_id
    return model(copies).logits[places - 1, places].log_softmax(1)[places - 1, ids[places]].sum().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", help="JSON lines in BLiMP's format")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--every", type=int, default=1, help="take every n-th pair")
    parser.add_argument("--rounds", type=int, default=3, help="the sides take turns on this many parts of the pairs")
    args = parser.parse_args()
    with open(args.pairs, encoding="utf-8") as lines:
        pairs = list(map(json.loads, lines))[:: args.every]
    model = load_pretrained(args.model, "cpu").model.eval()

    def ours(part: list[dict]) -> list[bool]:
        return Pairs(ProbeOptions(pairs=part), ReadOptions(), None, None)(model)["pairs_accuracy"].astype(bool).tolist()

    def stock(part: list[dict]) -> list[bool]:
        sides = ([pair["sentence_good"], pair["sentence_bad"]] for pair in part)
        scores = ([stock_score(model.hf_model, model.vocab.tok, sentence) for sentence in both] for both in sides)
        return [good > bad for good, bad in scores]

    seconds, right = {ours: [], stock: []}, {ours: [], stock: []}
    ours(pairs[:2]), stock(pairs[:2])
    for start in range(args.rounds):
        for side in (ours, stock):
            began = time.perf_counter()
            right[side] += side(pairs[start :: args.rounds])
            seconds[side].append(time.perf_counter() - began)
    for side in (ours, stock):
        rate = len(pairs) / sum(seconds[side])
        print(f"{side.__name__}: {rate:.1f} pairs/s, accuracy {statistics.mean(right[side]):.4f}")
    ratios = [theirs / own for own, theirs in zip(*seconds.values())]
    differing = sum(a != b for a, b in zip(*right.values()))
    print(f"{len(pairs)} pairs, {differing} judged differently")
    print(f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})")


if __name__ == "__main__":
    main()
