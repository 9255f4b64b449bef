"Time and memory of ModernBERT's local layers as rows grow, beside the stock model."

import argparse
import time

import torch
from common import PeakMemory, in_fresh_process, machine
from transformers import ModernBertForMaskedLM

from fasthugs.lm import PRESETS, Batch, train_tokenizer
from fasthugs.model.heads import MLMModel
from fasthugs.text.sample import python_reference
from fasthugs.text.vocabulary.vocab import Vocab


def measure(length: int, fast: bool) -> tuple[float, int]:
    "The best seconds of a forward and backward pass over one row, and the peak bytes."
    vocab, config = Vocab(train_tokenizer(python_reference()[:50], 500)), PRESETS["small"].config()
    config.update({"num_hidden_layers": 2, "layer_types": ["sliding_attention"] * 2, "sparse_prediction": True})
    config.update({"vocab_size": vocab.size, "pad_token_id": vocab.pad_id})
    model, ids = MLMModel(ModernBertForMaskedLM(config), vocab), torch.randint(5, vocab.size, (1, length))
    scored = torch.rand(ids.shape) < 0.15
    batch, labels = Batch.of(ids, scored, ids[scored], vocab.pad_id), torch.where(scored, ids, -100)
    memory, seconds = PeakMemory(), []
    for _ in range(3):
        began = time.perf_counter()
        if fast:
            model(ids, batch.targets, defer=True).cross_entropy(batch.answers)[0].backward()
        else:
            model.hf_model(ids, labels=labels).loss.backward()
        seconds.append(time.perf_counter() - began)
    return min(seconds), memory.bytes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", nargs="+", type=int, default=[1024, 2048, 4096, 8192])
    print(machine(), "", "| tokens | stock, s | ours | stock, MB | ours |", "|---" * 5 + "|", sep="\n")
    for length in parser.parse_args().lengths:
        (stock, stock_bytes), (ours, our_bytes) = (in_fresh_process(measure, length, fast) for fast in (False, True))
        print(f"| {length:,} | {stock:.2f} | {ours:.2f} | {stock_bytes / 1e6:,.0f} | {our_bytes / 1e6:,.0f} |")
