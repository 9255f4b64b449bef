import json
import zlib
from pathlib import Path

import pandas as pd
import torch
from transformers import AutoConfig

from fasthugs.lm import (
    Callback,
    ClassifierDataLoaders,
    MLMDataLoaders,
    TaggerDataLoaders,
    classifier_learner,
    mlm_learner,
    tagger_learner,
)
from fasthugs.model.fitting import vocabulary_weights
from fasthugs.text.sample import python_reference
from fasthugs.train.optimizer import AdamW

TEXTS, UNSEEN = python_reference()[:120], python_reference()[120:160]
ROOT = Path(__file__).parents[1]
_SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 66,
}
FAMILIES = {
    "bert": _SIZES,
    "roberta": _SIZES,
    "xlm-roberta": _SIZES,
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24, "max_position_embeddings": 66},
    "albert": {**_SIZES, "embedding_size": 8},
    "electra": {**_SIZES, "embedding_size": 8},
    "deberta-v2": {**_SIZES, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "deberta-v2:new-head": {**_SIZES, "legacy": False},
    "modernbert": {**_SIZES, "num_hidden_layers": 3, "local_attention": 8, "global_attn_every_n_layers": 3},
    "mpnet": _SIZES,  # not in the table of families
}


def tiny_config(family="bert", dropout=None, **changes):
    config = AutoConfig.for_model(family.split(":")[0], **{**FAMILIES[family], **changes})
    for name, value in config.to_dict().items():
        if dropout is not None and "dropout" in name and isinstance(value, float | int):
            setattr(config, name, dropout)
    return config


def tiny_dls(tok, texts=TEXTS, **options):
    sizes = {"max_seq_len": 48, "valid_pct": 0.1, "device": "cpu"} | ({} if "max_tokens" in options else {"bs": 16})
    return MLMDataLoaders.from_texts(texts, tok, **(sizes | options))


def tiny_learner(tok, family="bert", dropout=None, learner=None, **options):
    "With AdamW, under which runs that differ in rounding stay close, and with the token frequencies yet to learn."
    learner = {"opt_func": AdamW, "lr": 5e-4} | (learner or {})
    learn = mlm_learner(tiny_dls(tok, **options), tiny_config(family, dropout), **learner)
    for bias in (weight for weight in vocabulary_weights(learn.hf_model) if weight.ndim == 1):
        bias.data.zero_()
    return learn


def weights(learn):
    return {name: weight.detach().cpu().clone() for name, weight in learn.hf_model.state_dict().items()}


def same_weights(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def original_rows(dl):
    "The unmasked rows of one pass, without padding."
    rows = (row for x, y in dl for row in torch.where(y == -100, x, y))
    return [tuple(row[row != dl.vocab.pad_id].tolist()) for row in rows]


def logged(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def as_of_first_release(checkpoint, *unknown):
    "Take out of a checkpoint's identity what release 0.1.0 did not record, and the `unknown` entries."
    state, manifest = (Path(checkpoint, name) for name in ("state.json", "manifest.json"))
    saved, checksums = json.loads(state.read_text()), json.loads(manifest.read_text())
    for name in ("split", "objective", "starting weights", "recipe", *unknown):
        del saved["identity"][name]
    state.write_text(json.dumps(saved))
    checksums["crc32"]["state.json"] = zlib.crc32(state.read_bytes())
    manifest.write_text(json.dumps(checksums))


class Watch(Callback):
    "Keeps the training batches."

    run_valid = False

    def __init__(self):
        self.seen = []

    def before_batch(self):
        self.seen.append((self.xb[0].tolist(), self.yb[0].tolist()))


class At(Callback):
    "Calls `action(learn)` once `step` steps are done."

    run_valid = False

    def __init__(self, step, action):
        self.when, self.action = step, action

    def after_batch(self):
        if self.learn.state.step == self.when and self.learn.live.between_steps:
            self.action(self.learn)


THINGS = {"animal": ["cat", "dog", "hen"], "plant": ["oak", "fern", "moss"], "stone": ["flint", "slate", "jade"]}
LABELLED = pd.DataFrame(
    [
        (f"{thing} is the name" + " of it" * (n % 7) + f" {n}", thing, label, f"{label}|odd" if n % 2 else label, price)
        for price, label in zip((100_000.5, 200_000.5, 400_000.5), THINGS)
        for thing in THINGS[label]
        for n in range(12)
    ],
    columns=["text", "thing", "label", "tags", "price"],
)
LABELLINGS = {
    "class": {},
    "pairs": {"text_col": ("text", "thing")},
    "multi": {"label_col": "tags", "label_sep": "|"},
    "number": {"label_col": "price", "label_kind": "number"},
}


def tiny_classifier(tok, labelling="class", family="bert", fast=True, **options):
    options = {"valid_pct": 0.2, "max_seq_len": 16, "bs": 13, "device": "cpu"} | LABELLINGS[labelling] | options
    dls = ClassifierDataLoaders.from_df(LABELLED, tok, **options)
    return classifier_learner(dls, tiny_config(family, dropout=0.0), fast=fast, opt_func=AdamW, lr=1e-2)


TAGGED = [
    (
        f"the {name} of a {kind} is{' in it' * (n % 4)} {n}".split(),
        f"O B-NAME E-NAME O O S-TYPE O{' O O' * (n % 4)} O".split(),
    )
    for n in range(15)
    for name in ("class name", "module object")
    for kind in ("list", "tuple", "dictionary")
]


def tiny_tagger(tok, family="bert", source=TAGGED, dropout=0.0, **options):
    options = {"valid_pct": 0.2, "max_seq_len": 24, "bs": 11, "device": "cpu"} | options
    dls = TaggerDataLoaders.from_source(source, tok, **options)
    return tagger_learner(dls, tiny_config(family, dropout), opt_func=AdamW, lr=1e-2)
