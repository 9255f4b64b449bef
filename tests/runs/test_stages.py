import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from helpers import TEXTS, UNSEEN, At, Watch, logged, original_rows, same_weights, tiny_dls, tiny_learner, weights
from transformers import AutoModelForMaskedLM, AutoTokenizer

from fasthugs.cli.main import main
from fasthugs.lm import Callback, FasthugsError, compare_runs, evaluate, launch, mlm_learner

pytestmark = pytest.mark.filterwarnings("error:You are shadowing an attribute")

STAGES = [
    dict(steps=3, max_seq_len=16, schedule="constant", mlm_probability=0.3),
    dict(tokens=900, max_seq_len=100, max_tokens=200, accumulate=2, data=UNSEEN, strategy="span"),
    dict(steps=3, max_seq_len=32, mlm_probability=0.05, schedule="linear", lr=1e-3),
]


class Killed(BaseException):
    pass


def kill(learn):
    raise Killed


def staged(tok, out="run", family="bert", stages=STAGES, **settings):
    (learn := tiny_learner(tok, family, dropout=0.1)).pretrain(out, stages=stages, **settings)
    return learn


def stopped(tok, step, **settings):
    with pytest.raises(Killed):
        staged(tok, cbs=At(step, kill), save_every=1, **settings)


def figures(run):
    return [[record.get(name) for name in ("step", "stage", "loss", "lr", "valid_loss")] for record in logged(run)]


def test_each_stage_has_its_settings_and_the_optimizer_carries_on(tok):
    learn = staged(tok, cbs=(watch := Watch()), warmup=0)
    log = logged("run")
    assert [record["stage"] for record in log] == [1] * 4 + [2] * 3 + [3] * 3 and learn.state.finished
    assert [record["step"] for record in log if "valid_loss" in record] == [0, 3, 6, 9]
    assert [record["lr"] for record in log[1:]] == pytest.approx([5e-4] * 6 + [1e-3 * n / 6 for n in (5, 3, 1)])
    assert 900 <= log[6]["tokens"] - log[3]["tokens"] < 1300
    by_stage = [watch.seen[:3], watch.seen[3:9], watch.seen[9:]]
    longest = [max(len(x[0]) for x, _ in batches) for batches in by_stage]
    assert longest[0] <= 16 and 66 < longest[1] <= 100 and longest[2] <= 32
    rates = [sum((torch.tensor(y) >= 0).float().mean() for _, y in own) / len(own) for own in by_stage]
    assert min(rates[:2]) > 0.2 and rates[2] < 0.1
    assert learn.opt.state_dict()["state"][0]["step"] == 9
    assert learn.validate()[0] == pytest.approx(log[-1]["valid_loss"])
    assert learn.dls.train.max_seq_len == learn.dls.valid.max_seq_len == 48


@pytest.mark.parametrize("settings", [{}, {"schedule": "cosine", "warmup": 5}, {"schedule": "constant"}])
def test_stages_that_change_nothing_are_one_plain_run(tok, settings):
    plain = staged(tok, "plain", stages=None, steps=8, eval_every=2, **settings)
    split = staged(tok, stages=[dict(share=0.25), dict(steps=2), {}], steps=8, eval_every=2, **settings)
    torch.testing.assert_close(weights(plain), weights(split), atol=1e-7, rtol=0)
    assert {record["stage"] for record in logged("plain")} == {1} and not Path("plain/stages").exists()


@pytest.mark.parametrize("family", ["roberta", "modernbert"])
def test_a_kill_at_any_step_resumes_to_the_same_weights(tok, family):
    whole = staged(tok, "whole", family, optimizer="muon")
    for step in range(2, 10):
        stopped(tok, step, family=family, optimizer="muon")
    assert same_weights(weights(staged(tok, family=family, optimizer="muon")), weights(whole))
    assert figures("run") == figures("whole")


def test_a_kill_between_a_checkpoint_and_its_copy_loses_nothing(tok, monkeypatch):
    whole = staged(tok, "whole")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("fasthugs.runs.branching.link_or_copy", lambda *paths: kill(None))
        staged(tok)
    assert not Path("run/stages/1").exists()
    assert same_weights(weights(staged(tok)), weights(whole))
    assert Path("run/stages/1/model.safetensors").read_bytes() == Path("whole/stages/1/model.safetensors").read_bytes()


@pytest.mark.parametrize("family", ["bert", "modernbert"])
@pytest.mark.parametrize("step", [3, 5])
def test_a_signal_stops_at_a_boundary_too_and_the_same_learner_goes_on(tok, family, step):
    learn = staged(tok, family=family, cbs=At(step, lambda _: signal.raise_signal(signal.SIGTERM)))
    assert (learn.state.step, learn.state.stop_reason) == (step, "terminated") and not Path("run/model").exists()
    assert learn.pretrain("run", stages=STAGES).finished
    assert same_weights(weights(learn), weights(staged(tok, "whole", family)))


def test_a_damaged_checkpoint_falls_back_into_the_stage_before(tok):
    stopped(tok, 5)
    Path("run/checkpoints/step-00000004/model.safetensors").write_bytes(b"")
    with pytest.warns(UserWarning, match="damaged"):
        assert same_weights(weights(staged(tok)), weights(staged(tok, "whole")))


def test_the_time_limit_pauses_in_any_stage(tok):
    steps = [staged(tok, time_limit=0.001).state.step for _ in range(8)]
    assert steps[:2] == [1, 2] and steps[-1] == 9
    assert same_weights(weights(staged(tok)), weights(staged(tok, "whole")))


def test_shares_of_a_time_limit_or_of_epochs(tok):
    stages = [dict(share=0.5, max_seq_len=16), {}]
    assert staged(tok, stages=stages, time_limit=6).state.stop_reason == "time"
    assert {record["stage"] for record in logged("run")[1:]} == {1, 2}
    learn = staged(tok, "passes", stages=stages, epochs=1)
    assert learn.state.tokens == pytest.approx(learn.dls.train.pass_tokens, rel=0.1)


@pytest.mark.slow
def test_a_stage_that_is_shorter_than_saving_still_trains(tok):
    class SlowToSave(Callback):
        order = -99

        def before_epoch(self):
            self.learn.live.seconds_to_finish["upload"] = 2.5

    stages = [dict(share=0.88, schedule="constant"), dict(share=0.12, schedule="linear")]
    staged(tok, stages=stages, time_limit=25, eval_every=10_000, cbs=SlowToSave)
    rates = [record["lr"] for record in logged("run") if record["stage"] == 2]
    assert len(rates) > 1 and rates[-1] < rates[0]


def test_the_stage_that_ends_the_decay_cannot_be_taken_away(tok):
    stopped(tok, 3, stages=[dict(steps=4), dict(steps=6)])
    with pytest.raises(FasthugsError, match="end of its decay"):
        staged(tok, stages=[dict(steps=4)])
    assert staged(tok, stages=[dict(steps=4), dict(steps=1)]).state.finished


def test_a_stage_has_not_seen_the_text_of_later_ones(tok):
    staged(tok)
    assert evaluate("run/stages/1", UNSEEN)["loss"] > 0
    for model in "run/stages/2", "run/model":
        with pytest.raises(FasthugsError, match="trained on them"):
            evaluate(model, UNSEEN)


@pytest.mark.parametrize("size", [{"accumulate": 3}, {"accumulate_tokens": 900}])
def test_a_branch_keeps_the_size_of_a_step_also_when_it_resumes(tok, size):
    staged(tok, stages=[dict(steps=2, schedule="constant", **size), dict(steps=1, accumulate=1)])

    def branched(out, **settings):
        (learn := mlm_learner(tiny_dls(tok), "run/stages/1")).pretrain(out, branch=True, steps=4, **settings)
        return weights(learn)

    with pytest.raises(Killed):
        branched("again", cbs=At(2, kill), save_every=1)
    assert same_weights(whole := branched("branch"), branched("again"))
    assert same_weights(whole, branched("given", **size)) and not same_weights(whole, branched("own", accumulate=1))


def test_a_stage_that_has_not_begun_may_be_edited_or_appended(tok):
    stopped(tok, 5)
    edited = [*STAGES[:2], dict(steps=2, schedule="cosine", bs=4)]
    assert same_weights(weights(staged(tok, stages=edited)), weights(staged(tok, "fresh", stages=edited)))
    longer = [*edited, dict(steps=2, schedule="linear")]
    assert same_weights(weights(staged(tok, stages=longer)), weights(staged(tok, "longer", stages=longer)))
    assert set(os.listdir("run/stages")) == {name for n in "1234" for name in (n, f".{n}.seen.safetensors")}


def test_a_stage_may_be_appended_to_a_plain_run(tok):
    staged(tok, stages=None, steps=3, schedule="constant")
    stages = [dict(steps=3, schedule="constant"), dict(steps=2, schedule="linear")]
    assert same_weights(weights(staged(tok, stages=stages)), weights(staged(tok, "whole", stages=stages)))
    assert Path("run/stages/1/state.safetensors").exists()


@pytest.mark.parametrize(
    "stages, cause",
    [
        ([STAGES[0] | {"mlm_probability": 0.2}, *STAGES[1:]], r"stage 1 changed: mlm_probability \(was 0.3, now 0.2\)"),
        ([STAGES[0] | {"steps": 4}, *STAGES[1:]], "stage 1 changed: steps"),
        ([STAGES[0], STAGES[1] | {"data": TEXTS}, STAGES[2]], "stage 2 changed: the training data"),
        (STAGES[:1], "begun stage 2"),
        (None, "begun stage 2"),
    ],
)
def test_a_change_to_a_stage_that_has_begun_is_refused_by_name(tok, stages, cause):
    stopped(tok, 5)
    before = Path("run/config.yml").read_text()
    with pytest.raises(FasthugsError, match=cause):
        staged(tok, stages=stages)
    assert Path("run/config.yml").read_text() == before


def test_the_stage_under_way_may_trade_its_batch_for_accumulation(tok):
    stopped(tok, 5)
    halved = [STAGES[0], STAGES[1] | {"max_tokens": 100, "accumulate": 4}, STAGES[2]]
    assert staged(tok, stages=halved).state.finished


@pytest.mark.parametrize(
    "last, cause",
    [
        (dict(steps=1, mask_rate=0.1), "stage 2: There is no option 'mask_rate'"),
        (dict(steps=1, schedule="flat"), "stage 2: schedule"),
        (dict(steps=1, mlm_probability=15), "stage 2: mlm_probability"),
        (dict(steps=1, tokens=5), "stage 2: Both steps and tokens"),
        (dict(steps=1, data="missing.txt"), "stage 2: No file"),
        (dict(steps=1, max_tokens=8), "stage 2: max_tokens"),
        (dict(steps=1, weights=[1, 2]), "stage 2: There are 2 weights"),
        (dict(steps=1, max_seq_len=200), "stage 2: This deberta-v2 takes at most"),
        (dict(lr=1e-4), "Stage 2 has no length"),
    ],
)
def test_a_mistake_in_the_last_stage_is_found_before_the_first_step(tok, last, cause):
    with pytest.raises(FasthugsError, match=cause):
        staged(tok, family="deberta-v2", stages=[dict(steps=1), last], cbs=At(1, kill))
    assert not Path("run").exists()


def test_no_stage_trains_on_validation_or_watched_text(tok):
    trained = set()

    class Rows(Callback):
        def before_train(self):
            trained.update(original_rows(self.learn.dls.train))

    stages = [dict(steps=1), dict(steps=1, data=[TEXTS, UNSEEN], weights=[1, 1])]
    learn = staged(tok, stages=stages, cbs=Rows, watch={"other": UNSEEN[:5]})
    held = {*original_rows(learn.dls.valid), *original_rows(learn.test_dl(UNSEEN[:5]))}
    assert not {row for row in trained & held if len(row) > 8}
    assert trained & set(original_rows(learn.test_dl(UNSEEN[5:])))


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "distilbert", "electra", "modernbert"])
def test_a_longer_context_loads_in_stock_transformers(tok, family):
    learn = staged(tok, family=family)
    row = torch.randint(10, 200, (1, 100))
    stock, first = (AutoModelForMaskedLM.from_pretrained(f"run/{name}") for name in ("model", "stages/1"))
    torch.testing.assert_close(stock(row).logits, learn.model.eval()(row))
    assert AutoTokenizer.from_pretrained("run/model").model_max_length == 100
    assert "to 100 tokens" in Path("run/model/README.md").read_text() and first.config.max_position_embeddings == 66
    if family == "modernbert":
        was, now = (model.config.rope_parameters for model in (first, stock))
        assert now["full_attention"]["rope_theta"] > was["full_attention"]["rope_theta"]
        assert now["sliding_attention"] == was["sliding_attention"]


def test_the_best_weights_are_those_of_the_last_stage(tok):
    staged(tok, stages=[dict(steps=3), dict(steps=2, lr=1.0, schedule="constant", max_seq_len=100)])
    assert logged("run")[5]["valid_loss"] > logged("run")[3]["valid_loss"]
    assert same_weights(*(AutoModelForMaskedLM.from_pretrained(f"run/{n}").state_dict() for n in ("model", "stages/2")))


def test_pruning_is_spread_over_all_stages(tok):
    staged(tok, stages=[dict(steps=4), dict(steps=6)], prune=0.5)
    models = (AutoModelForMaskedLM.from_pretrained(f"run/stages/{n}") for n in (1, 2))
    first, last = ((model.bert.encoder.layer[0].output.dense.weight == 0).float().mean() for model in models)
    assert 0 < first < last == 0.5


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_one_dry_run_covers_all_stages_and_leaves_the_model_alone(tok, family):
    report = (learn := tiny_learner(tok, family, dropout=0.1)).dry_run(stages=STAGES)
    assert len(report.stages) == 3 and report.steps == 9 and "stage 3" in str(report)
    assert learn.hf_model.config.max_position_embeddings == 66
    learn.pretrain("tried", stages=STAGES)
    assert same_weights(weights(learn), weights(staged(tok, family=family)))


def test_a_branch_has_the_moments_and_fresh_batches_and_resumes_alone(tok):
    staged(tok, stages=[dict(steps=3, schedule="constant"), dict(steps=3, schedule="linear")], cbs=(first := Watch()))

    def branched(out, branch="run/stages/1", **settings):
        learn = mlm_learner(tiny_dls(tok), "run/stages/1")
        learn.pretrain(out, branch=branch, stages=[dict(steps=2), dict(steps=2, max_seq_len=80)], **settings)
        return learn

    learn = branched("branch", cbs=(second := Watch()))
    assert learn.opt.state_dict()["state"][0]["step"] == 7 and not any(batch in first.seen for batch in second.seen)
    rates = [record["lr"] for record in logged("branch")[1:]]
    assert rates == sorted(rates, reverse=True) and rates[0] > 4e-4
    with pytest.raises(Killed):
        branched("again", cbs=At(2, kill), save_every=1)
    assert same_weights(weights(branched("again")), weights(learn))
    for settings, cause in [
        ({"optimizer": "muon"}, "the state of AdamW"),
        ({"branch": "run/model"}, "no optimizer state"),
        ({"branch": "run/stages/2"}, "give that folder as the model"),
    ]:
        with pytest.raises(FasthugsError, match=cause):
            branched("refused", **settings)


def test_kept_stages_are_not_replaced_by_a_new_run(tok):
    stopped(tok, 5)
    shutil.rmtree("run/checkpoints")
    with pytest.raises(FasthugsError, match="stages holds a trained model"):
        staged(tok)


@pytest.mark.slow
def test_two_ranks_resume_to_the_same_weights(tok):
    def train(out, steps):
        for step in steps:
            staged(tok, out, cbs=At(step, lambda _: signal.raise_signal(signal.SIGTERM)))
        assert staged(tok, out).state.finished

    launch(lambda: [train("whole", ()), train("run", (2, 3, 4, 5))], processes=2)
    assert Path("run/model/model.safetensors").read_bytes() == Path("whole/model/model.safetensors").read_bytes()


def test_the_shipped_recipe_runs_at_toy_size_repeats_and_branches(capsys):
    recipe = yaml.safe_load((Path(__file__).parents[2] / "docs/base-in-stages.yml").read_text())
    named = {path for part in (recipe, *recipe["stages"]) for path in part.get("data", ())}
    for number, folder in enumerate(sorted(named)):
        Path(folder).mkdir(parents=True)
        Path(folder, "a.txt").write_text("\n".join(" ".join(text.split()) for text in TEXTS[number :: len(named)]))
    for part in (recipe, *recipe["stages"]):
        smaller = {"tokens": 10**7, "max_seq_len": 32, "max_tokens": 64, "accumulate_tokens": 1024}
        part |= {name: part[name] // by for name, by in smaller.items() if name in part}
    Path("toy.yml").write_text(yaml.safe_dump(recipe | {"model": "tiny", "vocab_size": 400}))
    assert main(["pretrain", "--config", "toy.yml", "--out", "run"]) == 0
    assert "Stage 3 of 3" in capsys.readouterr().out and logged("run")[-1]["stage"] == 3
    assert json.loads(Path("run/model/tokenizer_config.json").read_text())["model_max_length"] == 256
    assert main(["pretrain", "--config", "run/config.yml", "--out", "copy"]) == 0
    assert figures("copy") == figures("run")
    flags = ["--branch", "run/stages/2", "--stages", "{steps: 1}", "{steps: 1, bs: 2}", "--out", "branch"]
    assert main(["pretrain", min(named), *flags]) == 0
    with pytest.warns(UserWarning, match="differ"):
        assert compare_runs(["run", "branch"]).loc["run", "stage 2: max_seq_len"] == 256


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
def test_the_batch_script_requeues_until_the_run_has_finished(checkpoint, corpus):
    stand_ins = {  # this srun sends Slurm's signal during the first start
        "srun": '"$@" > out.txt & rank=$!\n'
        "if [ ! -e requeued ]; then until [ -e run/metrics.jsonl ]; do sleep 0.02; done; kill -USR1 $rank; fi\n"
        "wait $rank",
        "scontrol": '[ "$1" = requeue ] && echo $2 >> requeued || echo 127.0.0.1',
        "fasthugs": f'exec {sys.executable} -m fasthugs "$@"',
    }
    for name, script in stand_ins.items():
        Path(name).write_text(f"#!/bin/bash\n{script}\n"), Path(name).chmod(0o755)
    slurm = {f"SLURM_{name}": "1" for name in ("JOB_ID", "JOB_NODELIST", "NTASKS", "NTASKS_PER_NODE")}
    env = os.environ | slurm | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    job = ["bash", Path(__file__).parents[2] / "docs/pretrain.sbatch", corpus, "--model", checkpoint, "--steps", "200"]
    for has_finished in (False, True):
        subprocess.run([*job, "--out", "run"], env=env, check=True, timeout=120)
        assert Path("requeued").read_text() == "1\n" and Path("run/model").exists() == has_finished
