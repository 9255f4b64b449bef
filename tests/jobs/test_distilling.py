"A student and its teacher."

import os
import pickle
import shutil
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
import yaml
from helpers import (
    FAMILIES,
    TEXTS,
    At,
    logged,
    same_weights,
    tiny_classifier,
    tiny_config,
    tiny_dls,
    tiny_learner,
    weights,
)
from safetensors.torch import load_file
from tokenizers import normalizers
from transformers import AutoModelForMaskedLM, AutoTokenizer, BertTokenizer

from fasthugs.jobs.mlm import objective as distilled
from fasthugs.lm import Callback, FasthugsError, extend_tokenizer, launch, load_learner, mlm_learner, shrink
from fasthugs.model.export import save_pretrained
from fasthugs.model.wrapper import Ensemble
from fasthugs.train.optimizer import AdamW
from tests.cli.test_cli import run  # noqa: F401
from tests.model.test_families import with_lively_weights
from tests.surgery.test_shrinking import trimmed_for

CORPUS = [text[:150] for text in TEXTS[:30]]


def lively(tok, family="roberta", seed=1):
    learn = tiny_learner(tok, family, seed=seed)
    with_lively_weights(learn)
    return learn


@pytest.fixture(scope="module")
def teacher(tok, tmp_path_factory):
    return str(lively(tok).save_pretrained(tmp_path_factory.mktemp("teacher")))


def student(tok, teacher, dropout=0.0, data=None, **options):
    dls = tiny_dls(tok, CORPUS, **{"bs": 5} | (data or {}))
    return mlm_learner(dls, tiny_config("bert", dropout), teacher=teacher, opt_func=AdamW, lr=1e-2, **options)


class FirstStep(Callback):
    "Keeps the first batch, its loss and its gradients."

    run_valid = False

    def before_batch(self):
        self.plain = [part.clone() for part in self.learn.dls.train.one_pass(0)[0]]

    def after_backward(self):
        self.value = self.learn.loss.item()
        self.gradients = {name: p.grad.to_dense().clone() for name, p in self.learn.hf_model.named_parameters()}


@pytest.mark.parametrize("family, trim", [("roberta", False), ("modernbert", True)])
def test_the_gradient_is_that_of_the_stock_models(any_tok, family, trim):
    lively(any_tok, family).save_pretrained("teacher")
    shrink("teacher", CORPUS, "small", layers=1)
    dls = tiny_dls("small" if trim else "teacher", CORPUS)
    learn = mlm_learner(dls, tiny_config(dropout=0.0), teacher="teacher", teacher_weight=3, teacher_temperature=2)
    ours = AutoModelForMaskedLM.from_pretrained(learn.save_pretrained("start"))
    learn.pretrain("run", steps=1, train_mlm_probability=0.15, label_smoothing=0, cbs=(first := FirstStep()))

    (x, y), tok = first.plain, dls.train.vocab.tok
    kept = torch.tensor(any_tok.convert_tokens_to_ids(tok.convert_ids_to_tokens(range(len(tok)))))
    assert (len(kept) < len(any_tok)) == trim
    real, scored = x != tok.pad_token_id, y != -100
    taught = AutoModelForMaskedLM.from_pretrained("teacher")(kept[x], attention_mask=real).logits[scored][:, kept]
    logits = ours(x, attention_mask=real).logits[scored]
    plain = F.cross_entropy(logits, y[scored])
    (plain + 3 * 4 * F.kl_div((logits / 2).log_softmax(1), (taught / 2).softmax(1), reduction="batchmean")).backward()
    assert first.value == pytest.approx(plain.item(), rel=1e-5)
    expected = {name: weight.grad for name, weight in ours.named_parameters()}
    torch.testing.assert_close(first.gradients, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_family_teaches_a_student_with_fewer_tokens(tok, family):
    stock = AutoModelForMaskedLM.from_pretrained(lively(tok, family).save_pretrained("teacher"))
    small, kept = trimmed_for(tok, CORPUS)
    learn, kept = student(small, "teacher"), torch.tensor(kept)
    batch = learn.objective.batch(*learn.dls.one_batch(), small.pad_token_id)
    logits = stock(kept[batch.ids], attention_mask=batch.ids != small.pad_token_id).logits
    torch.testing.assert_close(learn.objective.teacher(batch.ids, batch.targets), batch.targets.pick(logits)[:, kept])


def test_the_teacher_answers_at_the_targets_of_training_only(tok, teacher):
    shrink(teacher, CORPUS, "small")
    learn, shapes = student("small", teacher), []
    learn.objective.teacher.hf_model.get_output_embeddings().register_forward_hook(
        lambda module, args, logits: shapes.append((logits.shape[-2:], learn.training, logits.requires_grad))
    )
    assert learn.validate() == student("small", None).validate() and not shapes
    learn.pretrain("run", steps=1, cbs=At(1, lambda learn: shapes.append(learn.batch_targets)))
    assert shapes[:-1] == [((shapes[-1], learn.model.vocab.size), True, False)]


def test_the_teacher_is_neither_trained_nor_saved(tok, teacher):
    taught, alone = student(tok, teacher), student(tok, None)
    taught.pretrain("taught", steps=2), alone.pretrain("alone", steps=2)
    frozen = taught.objective.teacher.hf_model
    assert same_weights(frozen.state_dict(), AutoModelForMaskedLM.from_pretrained(teacher).state_dict())
    assert not frozen.training and all(weight.grad is None for weight in frozen.parameters())
    for file in Path("alone").rglob("*.safetensors"):
        assert load_file("taught" / file.relative_to("alone")).keys() == load_file(file).keys()
    assert teacher not in "".join(file.read_text(errors="ignore") for file in Path("taught/model").iterdir())
    assert "| teacher | an unpublished model |" in Path("taught/model/README.md").read_text()

    assert not pickle.loads(pickle.dumps(taught.objective)).frozen and taught.objective.frozen
    taught.export("taught.pkl")
    with pytest.warns(UserWarning, match="pickle"):
        loaded = load_learner("taught.pkl")
    loaded.dls = taught.dls
    loaded.fit(1)
    assert same_weights(loaded.objective.teacher.hf_model.state_dict(), frozen.state_dict())


def test_a_run_resumes_exactly_and_only_with_its_teacher(tok, teacher):
    (calm := student(tok, teacher, 0.1)).pretrain("calm", steps=9)
    student(tok, teacher, 0.1).pretrain("run", steps=9, cbs=At(4, lambda _: signal.raise_signal(signal.SIGTERM)))
    other = lively(tok, seed=2)
    other.hf_model.lm_head.bias.data += 1
    for changed, message in [
        (student(tok, other.save_pretrained("other"), 0.1), "the teacher"),
        (student(tok, teacher, 0.1, teacher_temperature=2), "teacher_temperature"),
        (student(tok, None, 0.1), "the teacher"),
    ]:
        with pytest.raises(FasthugsError, match=f"cannot be resumed.*{message}"):
            changed.pretrain("run", steps=9)
    (resumed := student(tok, shutil.copytree(teacher, "moved"), 0.1)).pretrain("run", steps=9)
    assert same_weights(weights(resumed), weights(calm))


def test_any_other_vocabulary_is_refused(tokenizers, teacher):
    tok = tokenizers["wordpiece"]
    pieces = tok.convert_ids_to_tokens(range(len(tok)))
    shrink(teacher, CORPUS, "small")
    swapped = BertTokenizer({piece: n for n, piece in enumerate([*pieces[:-2], pieces[-1], pieces[-2]])}, False)
    lowering = AutoTokenizer.from_pretrained("small")
    lowering.backend_tokenizer.normalizer = normalizers.Lowercase()
    other_mask = AutoTokenizer.from_pretrained(teacher, mask_token="[UNK]")
    for students, teachers, message in [
        (tokenizers["bpe"], teacher, "lacks .* tokens"),
        (extend_tokenizer(tok, ["aspirin"]), teacher, "lacks 1 of .* 'aspirin'"),
        (tok, "small", "lacks .* tokens"),
        (swapped, teacher, "numbers its tokens"),
        (lowering, teacher, "cuts and frames"),
        (other_mask, teacher, "cuts and frames"),
    ]:
        with pytest.raises(FasthugsError, match=message):
            student(students, teachers)


def test_other_mistakes_are_named(tok, teacher):
    for given, options, message in [
        (tiny_classifier(tok).save_pretrained("classifier"), {}, "guesses would be random"),
        ("./nowhere/else", {}, "There is no folder"),
        (tiny_learner(tok).hf_model, {}, "save it, and give its folder"),
        (teacher, {"data": {"max_seq_len": 66}}, "set max_seq_len to 65"),
        (teacher, {"teacher_temperature": 0}, "teacher_temperature is 0"),
        (None, {"teacher_weight": 2}, "give a teacher"),
    ]:
        with pytest.raises(FasthugsError, match=message):
            student(tok, given, **options)


def test_a_run_does_not_replace_its_teacher(tok):
    lively(tok).pretrain("run", steps=1)
    before = Path("run/model/model.safetensors").read_bytes()
    with pytest.raises(FasthugsError, match="would replace the input"):
        student(tok, "run").pretrain("run", steps=1, overwrite=True)
    with pytest.raises(FasthugsError, match="would replace the input"):
        student(tok, "run/checkpoints/step-00000001").pretrain("run", steps=1, overwrite=True)
    with pytest.raises(FasthugsError, match="would replace the input"):
        student(tok, "run").save_pretrained("run/model")
    assert Path("run/model/model.safetensors").read_bytes() == before


def test_an_ensemble_teaches_with_all_its_members(tok):
    members = [lively(tok).model, tiny_learner(tok, "roberta").model]
    learn = student(tok, save_pretrained(Ensemble(members), "ensemble"))
    x, _ = learn.dls.one_batch()
    torch.testing.assert_close(learn.objective.teacher(x), Ensemble(members).eval()(x))
    assert learn.pretrain("run", steps=2, precision="bf16").finished


def test_only_the_student_gets_adapters(teacher):
    shrink(teacher, CORPUS, "small", layers=1)
    taught, alone = (mlm_learner(tiny_dls("small", CORPUS), lora=2, teacher=each) for each in (teacher, None))
    taught.pretrain("taught", steps=2, restore_best=False), alone.pretrain("alone", steps=2, restore_best=False)
    assert not any("lora" in name for name, _ in taught.objective.teacher.named_parameters())
    merged, plain = (load_file(f"{name}/model/model.safetensors") for name in ("taught", "alone"))
    assert merged.keys() == plain.keys() and not same_weights(merged, plain)


@pytest.mark.skipif(os.name == "nt", reason="needs fork")
@pytest.mark.xdist_group("ranks")
@pytest.mark.slow
def test_two_ranks_take_the_steps_of_one(teacher, monkeypatch):
    def train(teacher):
        from helpers import weights

        from tests.jobs.test_distilling import student

        (learn := student(teacher, teacher, data={"bs": 6})).pretrain("two", epochs=1)
        torch.save(weights(learn), f"rank-{learn.ranks.rank}.pt")

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    launch(train, teacher, processes=2)
    (one := student(teacher, teacher, data={"bs": 6})).pretrain("one", epochs=1, accumulate=2)
    assert len(one.dls.train) % 2  # so that a rank was left without a batch
    assert same_weights(torch.load("rank-0.pt"), torch.load("rank-1.pt"))
    torch.testing.assert_close(torch.load("rank-0.pt"), weights(one), atol=2e-4, rtol=1e-3)


@pytest.mark.xla
def test_xla_follows_the_cpu(teacher):
    shrink(teacher, CORPUS, "small")
    for device in ("xla", "cpu"):
        learn = student("small", teacher, data={"join": True, "max_seq_len": 12})
        learn.pretrain(device, steps=8, device=device)
        assert learn.objective.teacher.hf_model.device.type == device
    for ours, expected in zip(logged("xla"), logged("cpu"), strict=True):
        for key in expected.keys() & {"loss", "grad_norm", "valid_loss"}:
            assert ours[key] == pytest.approx(expected[key], rel=1e-3)


def test_the_command_and_its_config(run, corpus, teacher):  # noqa: F811
    run("shrink", teacher, corpus, "--layers", 1, "--out", "small")
    flags = ["--steps", 2, "--max-seq-len", 32]
    run("pretrain", corpus, "--model", "small", "--teacher", teacher, "--teacher-weight", 2, "--out", "a", *flags)
    config = yaml.safe_load(text := Path("a/config.yml").read_text())
    assert (config["teacher"], config["teacher_weight"]) == (teacher, 2) and text.startswith("# Repeat")
    assert "tokens" in run("pretrain", "--config", "a/config.yml", "--dry-run")
    run("pretrain", "--config", "a/config.yml", "--out", "b")
    assert same_weights(load_file("a/model/model.safetensors"), load_file("b/model/model.safetensors"))

    run("pretrain", corpus, "--model", "tiny", "--teacher", teacher, "--out", "new", *flags)
    assert AutoTokenizer.from_pretrained("new/model").get_vocab() == AutoTokenizer.from_pretrained(teacher).get_vocab()
    for more, message in ((["--model", teacher], "lacks"), (["--model", "tiny", "--vocab-size", 400], "--vocab-size")):
        assert message in run("pretrain", corpus, *more, "--teacher", "small", "--cache-dir", "c", "--out", "d", code=1)
    assert not Path("c").exists() and not Path("d").exists()


@pytest.mark.parametrize("more", [[], ["--members", 2]])
def test_the_command_loads_its_teacher_once(run, corpus, checkpoint, teacher, monkeypatch, more):  # noqa: F811
    monkeypatch.setattr(distilled, "load_teacher", load := Mock(wraps=distilled.load_teacher))
    flags = ["--steps", 1, "--max-seq-len", 32, *more]
    run("pretrain", corpus, "--model", checkpoint, "--teacher", teacher, "--out", "run", *flags)
    configs = [yaml.safe_load(path.read_text()) for path in Path("run").rglob("config.yml")]
    assert load.call_count == 1 and {config["teacher"] for config in configs} == {teacher}
