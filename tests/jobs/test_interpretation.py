import inspect
import pickle
import re

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai import interpret
from fastai.callback.core import FetchPredsCallback
from fastai.losses import CrossEntropyLossFlat
from helpers import LABELLED, LABELLINGS, TEXTS, tiny_classifier, tiny_config, tiny_dls, tiny_learner, tiny_tagger
from sklearn.metrics import confusion_matrix

from fasthugs import lm
from fasthugs.lm import (
    ClassificationInterpretation,
    ClassifierDataLoaders,
    FasthugsError,
    MLMDataLoaders,
    classifier_learner,
    mlm_learner,
)
from fasthugs.text.vocabulary.vocab import Vocab

both = pytest.mark.parametrize("cls", [interpret.ClassificationInterpretation, ClassificationInterpretation])


def trained(learn):
    learn.fit(1, 3e-3)
    return learn


@pytest.mark.parametrize("labelling", LABELLINGS)
def test_a_classifiers_losses_are_those_of_its_rows(tok, labelling):
    learn = trained(tiny_classifier(tok, labelling))
    x, logits, answers, _, losses = learn.get_preds(with_input=True, with_decoded=True, with_loss=True, act=torch.clone)
    assert losses.mean().item() == pytest.approx(learn.validate()[0], rel=1e-5)
    for row in (0, 7, len(x) - 1):
        alone = learn.model.eval()(x[row][x[row] != 0][None])
        torch.testing.assert_close(logits[row], alone[0], rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(losses[row], learn.loss_func(alone, answers[row][None]), rtol=1e-3, atol=1e-5)
    top, results = learn.top_losses(4), learn.results()
    assert top["loss"].tolist() == losses.topk(4).values.tolist()
    assert top[["text", "answer", "label"]].equals(results.loc[top.index, ["text", "answer", "label"]])


@pytest.mark.parametrize("kind", [torch.nn.CrossEntropyLoss, CrossEntropyLossFlat])
def test_class_weights_count_in_a_rows_loss(tok, kind):
    learn, weight = tiny_classifier(tok), torch.tensor([1.0, 2.0, 5.0])
    learn.loss_func = kind(weight=weight)
    probabilities, answers, losses = learn.get_preds(with_loss=True)
    torch.testing.assert_close(losses, F.nll_loss(probabilities.log(), answers, weight, reduction="none"))
    assert learn.loss_func.reduction == "mean"


@both
@pytest.mark.parametrize("build", [tiny_classifier, tiny_tagger])
def test_the_confusion_matrix_is_scikit_learns(tok, cls, build, capsys):
    learn = trained(build(tok))
    interp, results, names = cls.from_learner(learn), learn.results(), list(learn.dls.vocab[1])
    guesses = results["label" if "label" in results else "tag"]
    expected = confusion_matrix(results["answer"], guesses, labels=names)
    assert np.array_equal(interp.confusion_matrix(), expected) and expected.trace() < expected.sum()
    assert sum(count for _, _, count in interp.most_confused()) == expected.sum() - expected.trace()
    assert interp.top_losses(3)[0].tolist() == learn.top_losses(3)["loss"].tolist()
    interp.plot_confusion_matrix(figsize=(3, 3))
    assert [label.get_text() for label in plt.gca().get_xticklabels()] == names
    plt.close()
    interp.print_classification_report()
    assert re.search(rf"{names[-1]} .* {expected[-1].sum()}\n", capsys.readouterr().out)


@both
@pytest.mark.parametrize("labelling", LABELLINGS)
def test_top_losses_show_the_texts(tok, cls, labelling, capsys):
    learn = trained(tiny_classifier(tok, labelling))
    interp, worst = cls.from_learner(learn), learn.top_losses(2)
    losses, rows, items = interp.top_losses(2, items=True)
    assert losses.tolist() == worst["loss"].tolist() and learn.results()["text"][int(rows[0])] in items[0].document
    _, probabilities, answers, _, _ = interp[rows]
    torch.testing.assert_close([probabilities, answers], [part[rows] for part in learn.get_preds()])
    for show in (lambda: interp.plot_top_losses(2), lambda: interp.show_results(rows)):
        capsys.readouterr()
        show()
        header, first, _ = capsys.readouterr().out.splitlines()[-3:]
        assert "answer" in header and worst["text"].iloc[0].split()[0] in first


def test_labels_are_drawn_as_text_and_only_classes_are_confused(tok):
    dls = ClassifierDataLoaders.from_df(LABELLED.assign(label="$^" + LABELLED.label + "_$"), tok, device="cpu")
    ClassificationInterpretation.from_learner(classifier_learner(dls, tiny_config())).plot_confusion_matrix()
    plt.savefig("matrix.png")
    plt.close()
    for labelling in ("multi", "number"):
        with pytest.raises(FasthugsError, match="one class for each text"):
            ClassificationInterpretation.from_learner(tiny_classifier(tok, labelling)).most_confused()


def test_a_labelled_loaders_vocab_is_still_the_tokenizers(tok):
    learn = tiny_classifier(tok)
    assert learn.dls.vocab[1] == ("animal", "plant", "stone") and learn.dls.vocab.pad_id == tok.pad_token_id
    assert type(learn.model.vocab) is type(pickle.loads(pickle.dumps(learn.dls.vocab))) is Vocab


def test_predictions_can_be_fetched_during_a_run(tok):
    learn, fetch = tiny_classifier(tok), FetchPredsCallback(with_input=True, with_decoded=True)
    state = learn.fit_run("run", steps=2, restore_best=False, watch={"few": LABELLED[:3].assign(text="new")}, cbs=fetch)
    _, _, answers, guesses = fetch.preds
    assert (answers == guesses).float().mean().item() == pytest.approx(state.metrics["valid_accuracy"])


def test_a_masked_models_losses_are_those_of_its_targets(tok):
    learn = trained(tiny_learner(tok))
    found = learn.get_preds(top_k=len(tok), with_loss=True)
    torch.testing.assert_close(found.loss, -found.top_probs[found.top_ids == found.answer[:, None]].log())
    assert found.loss.mean().item() == pytest.approx(learn.validate()[0]) and len(learn.get_preds()) == 5
    for ask in (lambda: learn.get_preds(with_input=True), lambda: interpret.Interpretation.from_learner(learn)):
        with pytest.raises(FasthugsError, match="learn.top_losses"):
            ask()


def test_an_objective_of_ones_own_gives_its_targets_in_order(tok):
    learn = lm.objective_learner(tiny_dls(tok), lm.Objective(), tiny_config())
    logits, answers, losses = learn.get_preds(with_loss=True)
    assert torch.equal(answers, tiny_learner(tok).get_preds().answer)
    torch.testing.assert_close(losses, F.cross_entropy(logits, answers, reduction="none"))


def test_a_documents_loss_is_the_mean_over_all_its_rows(tok):
    learn, texts = trained(tiny_learner(tok)), sorted(TEXTS, key=len)[::20] + [max(TEXTS, key=len)]
    table = learn.top_losses(None, dl=learn.test_dl(texts), min_targets=1)
    assert table["loss"].is_monotonic_decreasing and table["tokens"].max() > 2 * learn.dls.valid.max_seq_len
    for row in table.itertuples():
        assert row.loss == pytest.approx(learn.test([texts[row.document]], allow_overlap=True)[0], rel=1e-5)
        assert row.tokens == len(tok.tokenize(texts[row.document]))
        assert row.text == tok.decode(tok(texts[row.document], add_special_tokens=False)["input_ids"][:200])


def test_junk_is_found_in_a_joined_and_weighted_training_set(tok):
    corpora = [TEXTS[:50], [*TEXTS[50:], "9 X 8 Z 7 Q 6 J 5 K", "\u2603 \u2603"]]
    dls = MLMDataLoaders.from_source(corpora, tok, weights=[9, 1], join=True, valid_pct=0, max_seq_len=48, device="cpu")
    learn = mlm_learner(dls, tiny_config())
    table = learn.top_losses(None, ds_idx=0)
    assert len(table) == len(TEXTS) + 2 and table["loss"][0] == np.inf
    assert table[["corpus", "document"]][:2].values.tolist() == [[1, 71], [1, 70]]
    assert learn.top_losses(1, ds_idx=0, largest=False)["loss"][0] == table["loss"].min()
    with pytest.raises(FasthugsError, match="no validation set"):
        learn.top_losses()


LEARNERS = (lm.MLMLearner, lm.ClassifierLearner, lm.TaggerLearner)
CALLS = [lm.mlm_learner, lm.classifier_learner, lm.tagger_learner, lm.objective_learner, lm.MLMLearner.pretrain]
CALLS += [getattr(cls, name) for cls in LEARNERS for name in ("fit_run", "test", "predict", "get_preds", "push_to_hub")]


@pytest.mark.parametrize("call", dict.fromkeys(CALLS), ids=lambda call: call.__qualname__)
def test_a_public_call_has_an_example_and_shows_its_keywords(call):
    kinds = {parameter.kind.name for parameter in inspect.signature(call).parameters.values()}
    assert ">>> " in call.__doc__ and ("VAR_KEYWORD" not in kinds or "KEYWORD_ONLY" in kinds)


def test_the_defaults_that_signatures_show_are_true(tok):
    def defaults(call):
        return {p.name: p.default for p in inspect.signature(call).parameters.values() if p.kind == p.KEYWORD_ONLY}

    dls, of_the_hub = tiny_dls(tok), ("revision", "token", "trust_remote_code")
    plain, spelt = mlm_learner(dls, tiny_config()), mlm_learner(dls, tiny_config(), **defaults(mlm_learner))
    for name in defaults(mlm_learner).keys() - {"default_cbs", *of_the_hub}:
        assert re.sub("0x\\w+", "", repr(getattr(plain, name))) == re.sub("0x\\w+", "", repr(getattr(spelt, name)))
    assert plain.model.origin.revision == spelt.model.origin.revision
    assert len(plain.test(TEXTS[:3], **defaults(plain.test) | {"bs": 4})) == 3
    assert plain.pretrain("run", **defaults(plain.pretrain) | {"steps": 1}).finished
