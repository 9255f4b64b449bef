"Each probe equals a plain loop over stock transformers."

import json
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import TEXTS, At, logged, same_weights, tiny_classifier, tiny_learner, weights
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer

from fasthugs.cli.main import main
from fasthugs.evaluate.probe import _loaded
from fasthugs.lm import FasthugsError, FasthugsWarning, compare_runs, load_pretrained, probe, pseudo_log_likelihood
from fasthugs.probes import retrieval
from fasthugs.probes.retrieval import Embedder
from fasthugs.runs.reports.records import curves_of, loss_figure
from tests.model.test_families import with_lively_weights

STARTS = list(dict.fromkeys(tuple(words[:5]) for text in TEXTS if len(words := text.split()) > 12))[:24]
PAIRS = [
    {"sentence_good": " ".join(words), "sentence_bad": " ".join(words[1:] + words[:1]), "UID": "abc"[n % 3]}
    for n, words in enumerate(STARTS)
]
QUESTIONS = [{"question": " ".join(words[1:4]), "abstract": " ".join(words), "UID": "a"} for words in STARTS]
BLANKS = [{"sentence": " ".join([*words[:2], "___", *words[3:]]), "answer": words[2], "UID": "d"} for words in STARTS]
FAMILY_OF = {"wordpiece": "bert", "bpe": "modernbert", "unigram": "roberta"}


def saved(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


@pytest.fixture(scope="module")
def folders(tokenizers, tmp_path_factory):
    root = tmp_path_factory.mktemp("probed")
    learners = {kind: with_lively_weights(tiny_learner(tok, FAMILY_OF[kind])) for kind, tok in tokenizers.items()}
    return {kind: str(learn.save_pretrained(root / kind)) for kind, learn in learners.items()}


@pytest.fixture(params=FAMILY_OF)
def stock(request, folders):
    folder = folders[request.param]
    return (
        folder,
        AutoModelForMaskedLM.from_pretrained(folder).requires_grad_(False),
        AutoTokenizer.from_pretrained(folder),
    )


def log_probabilities(model, tok, ids, start, end):
    x = torch.tensor([ids[:start] + [tok.mask_token_id] * (end - start) + ids[end:]])
    return model(x).logits[0, start].log_softmax(0)


def plain_score(model, tok, text, within_word=False):
    ids, words = (encoded := tok(text))["input_ids"], encoded.word_ids()
    total = 0
    for at in range(1, len(ids) - 1):
        end = at + 1 + within_word * words[at + 1 :].count(words[at])
        total += log_probabilities(model, tok, ids, at, end)[ids[at]].item()
    return total


def test_pairs(stock):
    folder, model, tok = stock
    right = [plain_score(model, tok, p["sentence_good"]) > plain_score(model, tok, p["sentence_bad"]) for p in PAIRS]
    table = probe(folder, pairs=saved("blimp.jsonl", PAIRS), by="UID")["pairs_accuracy"].droplevel("model")
    assert 0 < sum(right) < len(right)
    assert table.to_dict() == {"(all)": np.mean(right), **{uid: np.mean(right[n::3]) for n, uid in enumerate("abc")}}


def test_within_word_scores(stock, capsys):
    folder, model, tok = stock
    texts = ["an unhashable generator", "subclasses override metaclasses", "a"]
    expected = [plain_score(model, tok, text, within_word=True) for text in texts]
    assert expected[0] != pytest.approx(plain_score(model, tok, texts[0]), abs=1e-3)
    scores = pseudo_log_likelihood(load_pretrained(folder), texts, within_word=True)
    assert scores["log_likelihood"].tolist() == pytest.approx(expected, rel=1e-5)
    assert main(["score", folder, texts[0], "--within-word"]) == 0
    assert f"{expected[0]:.2f}" in capsys.readouterr().out
    pairs = [{"a": " ".join(words), "b": " ".join(words[::-1])} for words in STARTS if "".join(words).isalpha()]
    right = [plain_score(model, tok, p["a"], True) > plain_score(model, tok, p["b"], True) for p in pairs]
    assert probe(folder, pairs=pairs, good_col="a", bad_col="b", within_word=True).iloc[0, 0] == np.mean(right)


def test_retrieval_in_several_blocks_and_with_copies(stock, monkeypatch):
    folder, _, tok = stock
    monkeypatch.setattr(retrieval, "_BLOCK", 7)
    encoder, records = (
        AutoModel.from_pretrained(folder),
        QUESTIONS + [one | {"question": "name"} for one in QUESTIONS[:5]],
    )

    def vectors(texts):
        return F.normalize(torch.cat([encoder(torch.tensor([tok.encode(text)]))[0].mean(1) for text in texts]))

    texts = list(dict.fromkeys(one["abstract"] for one in records))
    orders = (vectors([one["question"] for one in records]) @ vectors(texts).T).argsort(descending=True).tolist()
    ranks = np.array([order.index(texts.index(one["abstract"])) + 1 for order, one in zip(orders, records)])
    row = probe(folder, retrieval=saved("qa.jsonl", records), query_col="question").iloc[0]
    assert ranks.min() == 1 and ranks.max() > 10 and row["mrr_n"] == len(texts) < len(records)
    assert row[["recall_at_1", "recall_at_10", "mrr"]].tolist() == pytest.approx(
        [(ranks == 1).mean(), (ranks <= 10).mean(), (1 / ranks).mean()]
    )


def test_a_model_that_tells_no_texts_apart_finds_none(tok):
    learn = tiny_learner(tok)
    learn.hf_model.bert.encoder.layer[-1].output.LayerNorm.weight.data.zero_()
    learn.hf_model.bert.encoder.layer[-1].output.LayerNorm.bias.data.normal_()
    assert probe(learn.save_pretrained("collapsed"), retrieval=QUESTIONS).iloc[0]["recall_at_10"] == 0


def test_retrieval_keeps_neither_texts_nor_vectors_in_memory(folders, monkeypatch):
    monkeypatch.setattr(retrieval, "_BLOCK", 100)
    monkeypatch.setattr(Embedder, "__call__", lambda self, texts: F.normalize(torch.randn(len(texts), 1000)))

    def peak(count):
        tracemalloc.start()
        probe(folders["bpe"], retrieval=({"query": "q", "text": f"{n} {'x' * 4000}"} for n in range(count)))
        return (tracemalloc.get_traced_memory()[1], tracemalloc.stop())[0]

    peak(2)
    assert peak(1500) - peak(300) < 1200 * 500  # a text and its vector are 4,000 bytes each


@pytest.mark.parametrize("modes", ["cls", ("max", "weightedmean"), ("lasttoken", "mean_sqrt_len_tokens")])
def test_an_embedder_is_pooled_as_sentence_transformers_pools_it(folders, modes):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize, Pooling, Transformer

    from fasthugs.hub import Hub

    pooling, texts = Pooling(16, modes), [TEXTS[1], "a", *(one["abstract"] for one in QUESTIONS)]
    modules = [Transformer(folders["wordpiece"], max_seq_length=12), pooling, Normalize()]
    theirs = SentenceTransformer(modules=[*modules, Dense(pooling.get_embedding_dimension(), 5)], device="cpu")
    theirs.save("embedder", create_model_card=False, safe_serialization=modes == "cls")
    ours = Embedder(_loaded("embedder", False, Hub(), torch.device("cpu")))
    torch.testing.assert_close(ours(texts), theirs.encode(texts, convert_to_tensor=True, normalize_embeddings=True))
    assert ours.cut > 0
    SentenceTransformer(modules=[*modules[:2], LayerNorm(16)], device="cpu").save("other", create_model_card=False)
    with pytest.raises(FasthugsError, match="LayerNorm module"):
        probe("other", retrieval=QUESTIONS)


def test_cloze(stock):
    folder, model, tok = stock
    model.get_output_embeddings().bias[tok.encode("of the", add_special_tokens=False)[1:]] += 6  # some right answers
    model.save_pretrained("biased"), tok.save_pretrained("biased")
    records, losses, ranks = [*BLANKS, {"sentence": "one of [MASK] names", "answer": "the"}], [], []
    for one in records:
        before, after = one["sentence"].replace("[MASK]", "___").split("___")
        ids = tok.encode(before + one["answer"] + after)
        start, end = len(tok.encode(before.rstrip())) - 1, len(tok.encode(before + one["answer"])) - 1
        found = [(log_probabilities(model, tok, ids, at, end), ids[at]) for at in range(start, end)]
        losses.append(-sum(scores[answer].item() for scores, answer in found))
        ranks.append(max(int((scores > scores[answer]).sum()) for scores, answer in found))
    row = probe("biased", cloze=saved("terms.jsonl", records)).iloc[0]
    assert min(ranks) < 5 < max(ranks) and max(losses) > 1.5 * math.log(len(tok))
    assert row[["cloze_accuracy", "cloze_top_5", "cloze_loss"]].tolist() == pytest.approx(
        [np.mean(np.array(ranks) < 1), np.mean(np.array(ranks) < 5), np.mean(losses)], rel=1e-5
    )


def test_the_command_gives_an_object_for_each_model(folders, capsys):
    files = ["--pairs", saved("p.jsonl", PAIRS), "--retrieval", saved("r.jsonl", QUESTIONS), "--query-col", "question"]
    files += ["--cloze", saved("c.jsonl", BLANKS), "--by", "UID"]
    assert main(["probe", folders["bpe"], folders["wordpiece"], folders["bpe"], *files, "--json"]) == 0
    first, second, same = json.loads(capsys.readouterr().out)
    assert first["model"] == folders["bpe"] and first["pairs_accuracy_diff"] is None
    for name in ("pairs_accuracy", "recall_at_1", "cloze_loss"):
        assert second[f"{name}_low"] <= second[name] <= second[f"{name}_high"]
        assert second[f"{name}_diff"] == pytest.approx(second[name] - first[name])
        assert same[f"{name}_diff"] == 0 and same[f"{name}_verdict"] == "within noise"
    assert [first["by"][uid]["pairs_accuracy_n"] for uid in "abcd"] == [8, 8, 8, 0]
    assert main(["probe", folders["bpe"], folders["bpe"], *files]) == 0
    assert "within noise" in capsys.readouterr().out


@pytest.mark.parametrize(
    "kind, content, message",
    [
        *((kind, "", "nothing to probe with in a.jsonl") for kind in ("pairs", "retrieval", "cloze")),
        ("pairs", '{"sentence_good": "a b", "wrong": "b a"}', "no column 'sentence_bad'.*set bad_col"),
        ("pairs", '{"right": "a b", "sentence_bad": "b a"}', "no column 'sentence_good'.*set good_col"),
        ("pairs", '{"good": "a b", "bad": "a b "}', "every pair are equal"),
        ("pairs", '{"good": "a b", "bad": ["b", "a"]}', "line 1: a list stands"),
        ("retrieval", '{"text": "a b", "title": "b a"}', "set query_col to one of 'text', 'title'"),
        ("retrieval", '{"text": "a b", "query": "b"}\n{"text": "a b", "query": "a"}', "one text"),
        ("retrieval", '"a line"', "no columns, and so no query_col"),
        ("cloze", '{"text": "a b", "answer": "c"}', "line 1: it has no blanks"),
        ("cloze", '{"text": "___ b ___", "answer": "c"}', "line 1: it has 2 blanks"),
        ("cloze", '{"text": "a ___"}', "set answer_col"),
    ],
)
def test_a_bad_file_is_refused_before_a_model_is_looked_for(kind, content, message):
    Path("a.jsonl").write_text(content)
    with pytest.raises(FasthugsError, match=message):
        probe("no/such-model", **{kind: "a.jsonl"})


@pytest.mark.parametrize(
    "kind, record, notice, change",
    [
        ("pairs", {"sentence_good": "a b", "sentence_bad": "a b"}, "1 pair.* equal sentences were left out", 0),
        ("pairs", {"sentence_good": "a  b", "sentence_bad": "a b"}, "1 pair.* same to the tokenizer", 1),
        ("pairs", {"sentence_good": "a ☃", "sentence_bad": "a b"}, "1 pair.* unknown", 1),
        ("pairs", {"sentence_good": "a " * 99, "sentence_bad": "a b"}, "1 sentence.* more than 66 tokens", 1),
        ("pairs", {"sentence_good": "a b", "sentence_bad": " "}, "Passed over 1 record", 0),
        ("retrieval", {"question": "a", "abstract": "a " * 99}, "1 text.* more than 66 tokens", 1),
        ("cloze", {"sentence": "a " * 99 + "___" + " a" * 99, "answer": "b"}, "1 sentence.* around the blank", 1),
        ("cloze", {"sentence": "a ___", "answer": "☃"}, "1 term.* cannot be written", 1),
    ],
)
def test_an_odd_record_gets_a_counted_notice(folders, kind, record, notice, change):
    records = {"pairs": PAIRS, "retrieval": QUESTIONS, "cloze": BLANKS}[kind][:4]
    with pytest.warns(FasthugsWarning, match=notice):
        row = probe(folders["wordpiece"], **{kind: [*records, record]}).iloc[0]
    assert row.filter(regex="_n$").iloc[0] == 4 + change and row.notna().all()


def test_stray_spaces_around_a_sentence_cost_nothing(folders):
    untidy = [pair | {"sentence_good": f" {pair['sentence_good']}  "} for pair in PAIRS]
    assert probe(folders["bpe"], pairs=untidy).equals(probe(folders["bpe"], pairs=PAIRS))


def test_a_mask_token_in_a_sentence_is_text(folders):
    learn, pair = load_pretrained(folders["bpe"]), {"good": "a [MASK] b", "bad": "a [SEP] b"}
    good, bad = pseudo_log_likelihood(learn, pair.values()).itertuples()
    assert min(good.tokens, bad.tokens) > 3
    assert probe(folders["bpe"], pairs=[pair]).iloc[0, 0] == (good.log_likelihood > bad.log_likelihood)


def test_a_classifier_has_vectors_but_no_likelihoods(tok):
    folder = tiny_classifier(tok).save_pretrained("classifier")
    assert probe(folder, retrieval=pd.DataFrame(QUESTIONS)).iloc[0]["mrr"] > 0
    with pytest.raises(FasthugsError, match="predicts no tokens"):
        probe(folder, pairs=PAIRS)
    with pytest.raises(FasthugsError, match="nothing to probe with; give"):
        probe(folder)


def test_probes_stand_in_a_runs_log_and_plot_and_change_no_weight(tok, capsys):
    files = {
        "pairs": saved("p.jsonl", PAIRS),
        "retrieval": saved("r.jsonl", QUESTIONS),
        "cloze": saved("c.jsonl", BLANKS),
    }
    settings, plain = {"steps": 4, "eval_every": 2, "lr": 1e-2, "restore_best": False}, tiny_learner(tok)
    plain.pretrain("plain", **settings)
    stop = At(2, lambda learn: setattr(learn.state, "stop_reason", "interrupted"))
    tiny_learner(tok).pretrain("run", cbs=stop, **settings, **files)
    (learn := tiny_learner(tok)).pretrain("run", **settings, **files)
    assert same_weights(weights(learn), weights(plain))

    records, final = logged("run"), probe("run", **files).iloc[0]
    assert [record["step"] for record in records if "pairs_accuracy" in record] == [0, 2, 4]
    for name in ("pairs_accuracy", "recall_at_1", "mrr", "cloze_loss"):
        assert records[-1][name] == pytest.approx(final[name], rel=1e-5) == learn.live.table[-1][name]
    losses, shares = loss_figure(curves_of(records)).axes
    assert (len(losses.lines), len(shares.lines)) == (2, 6)
    assert compare_runs(["run"])["mrr"].item() == records[-1]["mrr"]
    assert f"pairs: {Path('p.jsonl').absolute()}" in Path("run/config.yml").read_text()


def test_the_flags_of_a_run_reach_its_probes_and_its_config(checkpoint, corpus):
    flags = [
        "--model",
        checkpoint,
        "--steps",
        "1",
        "--retrieval",
        saved("r.jsonl", QUESTIONS),
        "--query-col",
        "question",
    ]
    assert main(["pretrain", corpus, *flags, "--out", "run"]) == 0
    assert main(["pretrain", "--config", "run/config.yml", "--out", "again"]) == 0
    assert logged("again")[-1]["mrr"] == logged("run")[-1]["mrr"]
    assert main(["pretrain", corpus, *flags[:-1], "titel", "--out", "never"]) == 1 and not Path("never").exists()
