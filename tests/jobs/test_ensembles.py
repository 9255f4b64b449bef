import shutil
import signal
from functools import partial

import pytest
import torch
from helpers import LABELLED, LABELLINGS, TEXTS, At, same_weights, tiny_classifier, tiny_config, tiny_dls, weights
from safetensors.torch import load_file

from fasthugs.cli.main import main
from fasthugs.lm import FasthugsError, classifier_learner, evaluate, load_pretrained, mlm_learner, train_ensemble


def test_masked_members_resume_differ_and_are_averaged(tok):
    make, dls = partial(mlm_learner, model=tiny_config()), tiny_dls(tok)
    calm = train_ensemble(make, dls, "calm", members=2, steps=4)
    interrupt = At(2, lambda learn: learn.dls.train.seed == 43 and signal.raise_signal(signal.SIGINT))
    with pytest.raises(FasthugsError, match="seed-43 was interrupted"):
        train_ensemble(make, dls, "run", members=2, steps=4, cbs=interrupt)
    learn = train_ensemble(make, dls, "run", members=2, steps=4)
    assert all(same_weights(weights(a), weights(b)) for a, b in zip(learn.model.members, calm.model.members))
    assert not same_weights(*map(weights, learn.model.members))

    shutil.move("run/model", "moved")
    loaded, members = load_pretrained("moved"), [load_pretrained(f"moved/member-{n}") for n in (1, 2)]
    mean = sum(member.predict("the [MASK] of")[2] for member in members) / 2
    torch.testing.assert_close([each.predict("the [MASK] of")[2] for each in (learn, loaded)], [mean, mean])
    assert evaluate("moved", TEXTS)["loss"] < sum(member.test(TEXTS)[0] for member in members) / 2
    with pytest.raises(FasthugsError, match="not trained as one"):
        loaded.fit(1)


@pytest.mark.parametrize("labelling", LABELLINGS)
def test_classifiers_are_averaged(tok, labelling):
    dls = tiny_classifier(tok, labelling).dls
    learn = train_ensemble(partial(classifier_learner, model=tiny_config()), dls, "run", members=2, steps=3)
    assert learn.dls.valid.documents() == dls.valid.documents()
    ensemble, *members = (
        load_pretrained(path, **LABELLINGS[labelling]).predict(LABELLED[:5]).select_dtypes("number").to_numpy()
        for path in ("run/model", "run/seed-42/model", "run/seed-43/model")
    )
    assert ensemble == pytest.approx(sum(members) / 2, rel=1e-4) and (members[0] != members[1]).all()


def test_a_members_config_repeats_it(corpus, checkpoint):
    assert main(["pretrain", corpus, "--model", checkpoint, "--steps", "2", "--members", "2", "--out", "run"]) == 0
    assert main(["pretrain", "--config", "run/seed-43/config.yml", "--out", "again"]) == 0
    assert same_weights(*(load_file(f"{path}/model.safetensors") for path in ("again/model", "run/model/member-2")))
    assert main(["fill", "run/model", "a [MASK]"]) == 0
