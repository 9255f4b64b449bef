"""Entity F1 of fasthugs beside transformers' Trainer, on equal settings.

    python benchmarks/tagging.py train.tsv test.tsv

Both sides train on every sentence, end with their last weights, and are scored by seqeval on the test file.
"""

import argparse
import statistics
import time
from tempfile import TemporaryDirectory

import torch
import transformers
from common import machine
from seqeval.metrics import f1_score

from fasthugs import lm
from fasthugs.jobs.tag.options import TaggerOptions
from fasthugs.jobs.tag.reading import read_sentences

WARMUP, DECAY, CLIP = 0.06, 0.01, 1.0
BETAS, EPS = (0.9, 0.98), 1e-6  # those of our AdamW


def read(path):
    return read_sentences(path, TaggerOptions(), TaggerOptions())


def with_fasthugs(args, seed, out):
    dls = lm.TaggerDataLoaders.from_files(args.train, args.model, bs=args.bs, valid_pct=0, seed=seed, device="cpu")
    learn, start = lm.tagger_learner(dls), time.perf_counter()
    settings = {"schedule": "linear", "warmup": WARMUP, "wd": DECAY, "clip": CLIP, "restore_best": False}
    learn.fit_run(out, epochs=args.epochs, lr=args.lr, **settings)
    seconds = time.perf_counter() - start
    return learn.results(dls.test_dl(args.test)).groupby("sentence")["tag"].agg(list).tolist(), seconds


def with_trainer(args, seed, out):
    "As transformers' own example has it: a word's tag at its first piece, and each batch padded to its longest row."
    train, test = read(args.train), read(args.test)
    names = sorted({tag for sentence in train for tag in sentence.tags})
    tok = transformers.AutoTokenizer.from_pretrained(args.model)

    def encoded(sentence):
        row = tok(sentence.words, is_split_into_words=True)
        labels = [-100] * len(row["input_ids"])
        for word, tag in enumerate(sentence.tags):
            labels[row.word_to_tokens(word).start] = names.index(tag)
        return {**row, "labels": labels}

    transformers.set_seed(seed)
    settings = transformers.TrainingArguments(
        out,
        per_device_train_batch_size=args.bs,
        num_train_epochs=args.epochs,
        learning_rate=args.lr,
        lr_scheduler_type="linear",
        warmup_steps=WARMUP,
        weight_decay=DECAY,
        max_grad_norm=CLIP,
        optim="adamw_torch_fused",
        adam_beta1=BETAS[0],
        adam_beta2=BETAS[1],
        adam_epsilon=EPS,
        seed=seed,
        use_cpu=True,
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        transformers.AutoModelForTokenClassification.from_pretrained(args.model, num_labels=len(names)),
        settings,
        transformers.DataCollatorForTokenClassification(tok),
        list(map(encoded, train)),
    )
    start = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - start
    logits, labels, _ = trainer.predict(list(map(encoded, test)))
    return [[names[i] for i in row[wanted != -100]] for row, wanted in zip(logits.argmax(-1), labels)], seconds


def main():
    sides = {"Trainer": with_trainer, "fasthugs": with_fasthugs}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", help="a CoNLL file")
    parser.add_argument("test")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--bs", type=int, default=32)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--sides", nargs="+", choices=sides, default=list(sides))
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()

    answers, results = [sentence.tags for sentence in read(args.test)], {name: [] for name in args.sides}
    for seed in range(args.seeds):
        for name in args.sides:
            with TemporaryDirectory() as out:
                guesses, seconds = sides[name](args, seed, out)
            results[name].append((f1_score(answers, guesses), seconds))
    print(f"\n{machine()}; {torch.get_num_threads()} thread(s)\n\n| | test F1 | by seed | seconds |\n|---|---|---|---|")
    for name, runs in results.items():
        scores, seconds = zip(*runs)
        each = ", ".join(f"{score:.4f}" for score in scores)
        print(f"| {name} | {statistics.mean(scores):.4f} | {each} | {statistics.median(seconds):.1f} |")


if __name__ == "__main__":
    main()
