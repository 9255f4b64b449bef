"Intervals, groups and bits per character, from real validations."

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import LABELLED, LABELLINGS, TAGGED, TEXTS, tiny_classifier, tiny_learner, tiny_tagger

from fasthugs.cli.main import main
from fasthugs.evaluate import figures as characters
from fasthugs.evaluate.figures import Documents
from fasthugs.lm import (
    FasthugsError,
    FasthugsWarning,
    compare_classifiers,
    compare_models,
    comparison_table,
    evaluate,
    load_pretrained,
    prepare,
)
from tests.model.test_families import with_lively_weights

SHORT = [text[:150] for text in TEXTS[:30]]
ALL = {"allow_overlap": True}  # also the texts that were trained on


def test_intervals_leave_the_figures_as_they_are(checkpoint):
    plain, full = (evaluate(checkpoint, SHORT, True, intervals, max_seq_len=20) for intervals in (False, True))
    assert list(plain) == ["loss", "accuracy", "perplexity", "pseudo_perplexity"] and full["loss_n"] == len(SHORT)
    for name, value in plain.items():
        assert full[name] == pytest.approx(value, rel=1e-4) and full[f"{name}_low"] <= full[name] < full[f"{name}_high"]


@pytest.mark.parametrize("labelling", LABELLINGS)
def test_a_classifiers_groups_are_those_parts_by_themselves(tok, labelling):
    folder = with_lively_weights(tiny_classifier(tok, labelling)).save_pretrained("model")
    frame, options = LABELLED.assign(half=np.arange(len(LABELLED)) % 2), LABELLINGS[labelling]
    found = evaluate(folder, frame, by="half", **options)
    for figures, part in ((found, frame), (found["by"]["1"], frame[1::2])):
        plain = evaluate(folder, part, **options)
        assert {name: figures[name] for name in plain} == pytest.approx(plain, rel=1e-4)


@pytest.mark.parametrize("form", ["records", "a.jsonl", "a.conll"])
def test_a_taggers_groups_are_those_parts_by_themselves(tok, form):
    learn = tiny_tagger(tok)
    learn.fit(1, 3e-3)  # too little to get everything right
    folder = learn.save_pretrained("model")
    records = [{"tokens": words, "tags": tags, "lang": "ab"[n % 3 == 0]} for n, (words, tags) in enumerate(TAGGED)]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    lines = (
        "".join(f"{word} {one['lang']} {tag}\n" for word, tag in zip(one["tokens"], one["tags"])) for one in records
    )
    Path("a.conll").write_text("\n".join(lines))
    found = evaluate(folder, records if form == "records" else form, by=1 if form == "a.conll" else "lang", **ALL)
    for figures, part in ((found, records), (found["by"]["b"], records[::3])):
        plain = evaluate(folder, part, **ALL)
        assert {name: figures[name] for name in plain} == pytest.approx(plain, rel=1e-4) and 0 < plain["f1"] < 1


def test_groups_stay_with_their_texts_past_dropped_ones_and_copies(checkpoint):
    texts, languages = ["", "\u200b", *SHORT, SHORT[0]], ["x", "x", *["en"] * 25, *["pt"] * 5, None]
    pd.DataFrame({"lang": languages, "text": texts}).to_csv("a.csv", index=False)
    with pytest.warns(FasthugsWarning, match="Passed over"):
        groups = evaluate(checkpoint, "a.csv", by="lang")["by"]
    for name, part in {"en": SHORT[:25], "pt": SHORT[25:], "(none)": SHORT[:1]}.items():
        assert groups[name]["loss"] == pytest.approx(evaluate(checkpoint, part)["loss"], rel=1e-5)
    with pytest.raises(FasthugsError, match="no column 'lng'.*set by to"), pytest.warns(FasthugsWarning):
        evaluate(checkpoint, "a.csv", by="lng")


def test_each_of_several_sources_gets_its_figures(checkpoint, capsys):
    Path("a.txt").write_text("\n".join(SHORT[:20]))
    prepare(SHORT[20:], checkpoint, "store")
    assert main(["evaluate", checkpoint, "a.txt", "store", "--json", "--intervals"]) == 0
    groups = json.loads(capsys.readouterr().out)["by"]
    for name in ("a.txt", "store"):
        assert groups[name]["loss"] == pytest.approx(evaluate(checkpoint, name)["loss"], rel=1e-5)


def test_training_is_told_from_noise(tok, checkpoint, capsys):
    (learn := tiny_learner(tok)).fit(1, 1e-2)
    Path("a.txt").write_text("\n".join(SHORT))
    capsys.readouterr()
    assert main(["evaluate", checkpoint, "a.txt", "--against", str(learn.save_pretrained("trained")), checkpoint]) == 0
    _, _, trained, same, *_ = capsys.readouterr().out.splitlines()
    assert trained.endswith("better") and same.endswith("within noise")


@pytest.fixture
def across(tokenizers):
    return [with_lively_weights(tiny_learner(tok)).save_pretrained(kind) for kind, tok in tokenizers.items()]


def test_two_losses_by_the_token_never_stand_side_by_side(across):
    for intervals in (False, True):
        with pytest.warns(FasthugsWarning, match="tokenizers .* differ"):
            table = compare_models(across, SHORT, intervals=intervals)
        assert table["loss"].notna().tolist() == [True, False, False] and table["bits_per_character"].notna().all()
    shown = comparison_table(table)
    assert "loss" not in shown and "perplexity" not in shown and "flatters" in shown


def test_bits_per_character_are_those_of_a_plain_loop_on_the_same_words(across):
    models = [load_pretrained(folder).model for folder in across]
    texts = ["the unhashable name of a generator is not mutable", "subclasses may override it"]
    loss, hidden = characters.CharacterLoss([model.vocab for model in models], 64, 0.4, 0), {}
    for text, words in zip(texts, characters._words(texts, loss.vocabs)):
        hidden[text] = np.flatnonzero(loss._hidden(text, words))
        assert 0 < len(hidden[text]) < len(text.split())
    for model in models:
        tok, nats, size = model.vocab.tok, 0, 0
        for text, chosen in hidden.items():
            ids, words = torch.tensor(tok.encode(text)), text.split()
            spans = [[len(tok.encode(" ".join(words[:n]))) - 1 for n in (word, word + 1)] for word in chosen]
            size += sum(len(words[word]) + (word > 0) for word in chosen)
            for shown in range(max(end - start for start, end in spans)):
                x, rest = ids.clone(), [(start + shown, end) for start, end in spans if start + shown < end]
                for start, end in rest:
                    x[start:end] = tok.mask_token_id
                scores = model.hf_model.eval()(x[None]).logits[0].log_softmax(1)
                nats -= sum(scores[start, ids[start]].item() for start, _ in rest)
        assert loss(model, texts, Documents()).value == pytest.approx(nats / math.log(2) / size, rel=1e-5)


def test_every_model_gets_the_same_characters_of_long_and_foreign_text(across):
    models = [load_pretrained(folder).model for folder in across]
    loss, texts = (
        characters.CharacterLoss([model.vocab for model in models], 12, 1.0, 0),
        [TEXTS[1], "a ☃ 你好 " + "x" * 300],
    )
    with pytest.warns(FasthugsWarning, match="Hid none of the"):
        first, *others = (loss(model, texts, Documents()) for model in models)
    assert all((other.wholes == first.wholes).all() for other in others) and 0 < first.wholes[1] < 10
    with pytest.raises(FasthugsError, match="Token ids"):
        loss(models[0], [[7, 8]], Documents())


def test_models_of_different_jobs_are_not_compared(tok, checkpoint):
    with pytest.raises(FasthugsError, match="different jobs"):
        compare_models([checkpoint, tiny_classifier(tok).save_pretrained("classifier")], LABELLED)


def test_fine_tuned_models_get_intervals_over_documents_and_seeds(tok, checkpoint):
    models, options = [checkpoint, tiny_learner(tok, seed=1).save_pretrained("other")], {"valid_pct": 0.3, "steps": 2}
    table = compare_classifiers(models, LABELLED, "runs", seeds=2, intervals=True, **options)
    plain = compare_classifiers(models, LABELLED, "runs", seeds=2, **options)
    assert table[plain.columns].equals(plain) and plain.columns.unique(1).tolist() == ["mean", "std"]
    loss = table["loss"]
    assert (loss["low"] < loss["mean"]).all() and loss["diff"].iloc[1] == pytest.approx(loss["mean"].diff().iloc[1])
    assert "macro_f1" in comparison_table(table)
