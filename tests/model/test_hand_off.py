"The recipes of docs/hand-off.md, run as the page prints them, with the real libraries."

import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import LABELLED, ROOT, TEXTS, tiny_classifier, tiny_config, tiny_dls, tiny_tagger
from transformers import BertTokenizer

from fasthugs.lm import FasthugsError, FasthugsWarning, load_pretrained, mlm_learner, transplant
from tests.model.test_families import with_lively_weights

pytestmark = pytest.mark.xdist_group("hand-off")  # one worker imports the libraries and trains the models

PAGE = (ROOT / "docs/hand-off.md").read_text(encoding="utf-8")
RECIPES = [
    (section.partition("\n")[0], code)
    for section in re.split(r"^##+ ", PAGE, flags=re.MULTILINE)
    for code in re.findall(r"^```python\n(.*?)^```", section, re.MULTILINE | re.DOTALL)
]
CORPUS = [text[:200] for text in TEXTS[:20]]
LONG = " ".join(TEXTS)[:1500]
BATCHES = [["a"], [LONG], ["the name of a class", LONG[:150], "Naïve 你好", LONG, "x"]]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def follow(heading):
    "Run the recipe under `heading`, and give its variables."
    exec(compile(dict(RECIPES)[heading], f"hand-off.md: {heading}", "exec"), variables := {})
    return variables


def test_the_page_has_no_recipe_but_those_that_are_run():
    run_here = re.findall(r'follow\("(.+?)"\)', Path(__file__).read_text(encoding="utf-8"))
    assert sorted(heading for heading, _ in RECIPES) == sorted(set(run_here))


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def adapted(start, run):
    learn = mlm_learner(tiny_dls(start, CORPUS))
    learn.pretrain(run, steps=2, lr=1e-2, restore_best=False)
    return learn


@pytest.fixture(scope="module")
def runs(tokenizers, tmp_path_factory):
    "A folder with a run from each kind of start, and their learners."
    root, bert_tok = tmp_path_factory.mktemp("runs"), BertTokenizer(tokenizers["wordpiece"].get_vocab())
    for family, tok in (("bert", bert_tok), ("roberta", tokenizers["bpe"])):
        learn = mlm_learner(tiny_dls(tok, CORPUS), tiny_config(family, num_hidden_layers=1))
        with_lively_weights(learn).save_pretrained(root / f"{family}-start")
    transplant(root / "roberta-start", CORPUS, root / "transplanted-start", bert_tok)
    learners = {name: adapted(root / f"{name}-start", root / name) for name in ("bert", "roberta", "transplanted")}
    learners["preset"] = mlm_learner(tiny_dls(tokenizers["bpe"], CORPUS, max_seq_len=400), "tiny")
    for layer in learners["preset"].hf_model.model.layers:
        layer.attn.Wqkv.bias.data.zero_()  # a preset starts by looking at its neighbours, which would hide the window
    learners["preset"].pretrain(root / "preset", steps=2, restore_best=False)
    return root, learners


@pytest.fixture(params=["bert", "roberta", "preset", "transplanted"])
def learn(request, runs):
    "The learner whose export is where the recipes look."
    root, learners = runs
    shutil.copytree(root / request.param / "model", "runs/med/model")
    return learners[request.param]


@torch.no_grad()
def own_states(learn, text, limit=None):
    "From the model that was trained, on the ids that training would give it, without padding."
    model, vocab = learn.model.eval(), learn.model.vocab
    limit = limit or (model.max_length if model.origin.pretrained else model.trained_length)
    (opening, closing), room = vocab.frame.single, limit - vocab.frame.size()
    ids = [*opening, *vocab.encode([text]).ids[:room].tolist(), *closing]
    return model.hf_model.base_model(torch.tensor([ids]))[0][0]


@pytest.mark.slow
def test_sentence_transformers_gives_the_mean_of_our_states(learn):
    embedder = follow("sentence-transformers")["embedder"]
    for texts in BATCHES:
        ours = torch.stack([own_states(learn, text).mean(0) for text in texts])
        torch.testing.assert_close(embedder.encode(texts, convert_to_tensor=True).cpu(), ours, **CLOSE)


@pytest.mark.parametrize("transplanted", [False, True])
def test_an_embedder_stays_one_only_while_its_encoder_is_unchanged(runs, tokenizers, transplanted):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    encoder, dense = Transformer(str(runs[0] / "bert-start"), max_seq_length=20), Dense(16, 4)
    original = SentenceTransformer(modules=[encoder, Pooling(16, "cls"), dense, Normalize()], device="cpu")
    original.save("embedder", create_model_card=False)
    with pytest.warns(FasthugsWarning, match="start at random"):  # it has no head
        if transplanted:
            transplant("embedder", CORPUS, "start", tokenizers["unigram"])
        else:
            load_pretrained("embedder").save_pretrained("start")
    if transplanted:
        assert not Path("start/modules.json").exists()
        return
    with pytest.raises(FasthugsError, match="embedding model.*plain_encoder"):
        adapted("start", "refused")
    mlm_learner(tiny_dls("start", CORPUS), plain_encoder=True).pretrain("plain", steps=1)
    assert (
        not list(Path("plain").rglob("modules.json")) and "plain_encoder: true" in Path("plain/config.yml").read_text()
    )
    learn, texts = load_pretrained("start", "cpu"), BATCHES[-1]
    learn.save_pretrained("runs/med/model")

    embedder = follow("sentence-transformers")["embedder"]
    first = torch.stack([own_states(learn, text, limit=20)[0] for text in texts])
    ours = F.normalize(dense.linear(first).tanh())
    assert embedder.max_seq_length == 20
    torch.testing.assert_close(embedder.encode(texts, convert_to_tensor=True).cpu(), ours, **CLOSE)


def test_the_pipeline_fills_a_mask_as_we_do(learn):
    theirs = pd.DataFrame(follow("Filling a mask")["guesses"])
    ours = learn.fill_mask("The patient was given [MASK] for the pain.", top_k=3)
    assert theirs.token.tolist() == ours.token_id.tolist()
    assert theirs.score.tolist() == pytest.approx(ours.score.tolist(), rel=1e-4)


@pytest.mark.parametrize("family, labelling", [("modernbert", "class"), ("roberta", "multi"), ("bert", "pairs")])
def test_the_pipeline_classifies_as_we_do(tok, family, labelling):
    learn = with_lively_weights(tiny_classifier(tok, labelling, family))
    learn.save_pretrained("runs/clf/model")
    frame = pd.concat([LABELLED[::20], LABELLED[:1].assign(text=LONG)])
    pairs = [{"text": first, "text_pair": second} for first, second in zip(frame.text, frame.thing)]
    theirs = follow("Classifying")["classify"](pairs if labelling == "pairs" else list(frame.text), batch_size=4)
    ours = learn.predict(frame).filter(regex="^p_")
    for scores, row in zip(theirs, ours.to_dict("records"), strict=True):
        assert {f"p_{each['label']}": each["score"] for each in scores} == pytest.approx(row, rel=1e-4)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_the_pipeline_tags_as_we_do(tok, family):
    learn = with_lively_weights(tiny_tagger(tok, family, max_seq_len=48))
    learn.save_pretrained("runs/ner/model")
    theirs = pd.DataFrame(follow("Tagging")["entities"])
    ours = learn.predict("Aspirin keeps platelets from clumping")
    assert theirs[["start", "end", "entity_group"]].values.tolist() == ours[["start", "end", "label"]].values.tolist()
    assert theirs.score.tolist() == pytest.approx(ours.score.tolist(), rel=1e-4)


# An export takes seconds, and the transplanted model is a RoBERTa.
@pytest.mark.parametrize("learn", ["bert", "preset", "transplanted"], indirect=True)
@pytest.mark.slow
def test_onnx_runtime_gives_our_states_at_other_sizes(learn):
    exported_at = follow("Exporting")["example"]["input_ids"].shape
    running = follow("Running")
    for texts in BATCHES:
        states, mask = map(torch.from_numpy, running["hidden_states"](texts))
        assert mask.shape[0] != exported_at[0] and mask.shape[1] != exported_at[1]
        for text, row, is_real in zip(texts, states, mask.bool(), strict=True):
            torch.testing.assert_close(row[is_real], own_states(learn, text), **CLOSE)
    assert not mask.all() and mask.shape[1] > 2 * getattr(learn.hf_model.config, "local_attention", 0)
    torch.testing.assert_close(torch.tensor(running["vectors"][-1]).float(), own_states(learn, "Yes.").mean(0), **CLOSE)
