import json
import math

import pytest
import torch
from helpers import TEXTS, tiny_learner

from fasthugs.cli.main import main
from fasthugs.lm import (
    FasthugsWarning,
    compare_models,
    evaluate,
    load_pretrained,
    pseudo_log_likelihood,
    pseudo_perplexity,
)


@torch.no_grad()
def naive(hf_model, tok, ids):
    "The log probability of each ordinary token, one forward pass at a time."
    found = []
    for position in (i for i, token in enumerate(ids) if token not in tok.all_special_ids):
        x = torch.tensor([ids[:position] + [tok.mask_token_id] + ids[position + 1 :]])
        found.append(hf_model.eval()(x).logits[0, position].log_softmax(0)[ids[position]].item())
    return found


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert", "distilbert"])
def test_batched_scores_are_those_of_a_naive_loop(tok, family):
    learn = tiny_learner(tok, family, max_seq_len=20, max_tokens=150)
    learn.fit(1, 1e-2)
    texts = ["a", TEXTS[1][:300], "", "The name of it.", "☃"]
    expected = []
    for ids in tok(texts, add_special_tokens=False)["input_ids"]:
        rows = [[tok.cls_token_id, *ids[start : start + 18], tok.sep_token_id] for start in range(0, len(ids), 18)]
        expected.append([score for row in rows for score in naive(learn.hf_model, tok, row)])
    learn.model.train()
    scores = pseudo_log_likelihood(learn, texts)
    assert scores["tokens"].tolist() == list(map(len, expected)) and len(expected[1]) > 18 and learn.model.training
    assert scores["log_likelihood"].tolist() == pytest.approx([*map(sum, expected[:-1]), -math.inf], rel=1e-5)
    whole = expected[1] + expected[3]
    assert pseudo_perplexity(learn, texts[1::2]) == pytest.approx(math.exp(-sum(whole) / len(whole)), rel=1e-4)


def test_models_are_compared_on_the_same_rows(tok, tokenizers, checkpoint, corpus):
    shorter = tiny_learner(tok, "roberta").save_pretrained("shorter")  # takes one token less
    table = compare_models([checkpoint, shorter], corpus)
    assert table.loc[checkpoint].to_dict() == evaluate(checkpoint, corpus, max_seq_len=65)
    with pytest.warns(FasthugsWarning, match="tokenizers .* differ"):
        compare_models([checkpoint, tiny_learner(tokenizers["bpe"]).save_pretrained("bpe")], TEXTS[:3])


def test_the_commands(tok, checkpoint, tmp_path, capsys):
    tiny_learner(tok, seed=1).save_pretrained("other")
    (tmp_path / "a.txt").write_text("The name of it.")
    assert main(["evaluate", checkpoint, "a.txt", "--against", "other", "--pseudo", "--json"]) == 0
    first, second = json.loads(capsys.readouterr().out)
    assert second["model"] == "other" and first["pseudo_perplexity"] != second["pseudo_perplexity"]
    assert main(["score", checkpoint, "The name of it."]) == 0
    score, tokens = map(float, capsys.readouterr().out.splitlines()[1].split()[:2])
    assert math.exp(-score / tokens) == pytest.approx(first["pseudo_perplexity"], rel=0.01)


@pytest.mark.parametrize("training", [False, True])
def test_scoring_leaves_the_stock_model_in_its_mode(checkpoint, training):
    learn = load_pretrained(checkpoint, "cpu")
    learn.hf_model.train(training)
    pseudo_log_likelihood(learn, "The name of it.")
    assert learn.hf_model.training == training
