import signal

import pytest
from helpers import At, same_weights, tiny_classifier, tiny_learner, weights
from safetensors.torch import load_file
from transformers import AutoModelForMaskedLM

from fasthugs.lm import FasthugsError, MagnitudePruning


def zero_shares(state):
    return [(w == 0).float().mean().item() for name, w in state.items() if ".layer" in name and w.ndim == 2]


@pytest.mark.parametrize(
    "settings",
    [
        {"steps": 1},
        {"epochs": 1, "accumulate": 2},
        {"time_limit": 4},
        {"steps": 12, "optimizer": "muon", "eval_every": 1, "patience": 1, "lr": 1e-6},
    ],
)
def test_the_export_is_stock_and_has_the_asked_zeros(tok, settings):
    tiny_learner(tok).pretrain("run", prune=0.9, **settings)
    model, report = AutoModelForMaskedLM.from_pretrained("run/model", output_loading_info=True)
    assert not any(report.values()) and zero_shares(model.state_dict()) == pytest.approx([0.9] * 12, abs=0.003)
    assert model.get_input_embeddings().weight[1:].all()


def test_it_prunes_by_degrees_and_the_smallest_first(tok):
    learn, seen = tiny_learner(tok), []
    start, batches = weights(learn), len(learn.dls.train)
    watching = [
        At(step, lambda learn: seen.append(zero_shares(weights(learn))[0])) for step in (1, batches // 3, batches)
    ]
    learn.fit(1, 1e-9, cbs=[MagnitudePruning(0.5), *watching])
    assert 0 == seen[0] < seen[1] < seen[2] == 0.5
    name = "bert.encoder.layer.0.output.dense.weight"
    is_zero = weights(learn)[name] == 0
    assert start[name][is_zero].abs().max() < start[name][~is_zero].abs().min()


def test_it_resumes_bit_for_bit(tok):
    (calm := tiny_classifier(tok)).fit_run("calm", steps=12, prune=0.5)
    for stop in (5, 10, 99):
        learn = tiny_classifier(tok)
        learn.fit_run("run", steps=12, prune=0.5, cbs=At(stop, lambda _: signal.raise_signal(signal.SIGINT)))
    assert same_weights(weights(learn), weights(calm))
    assert zero_shares(load_file("run/model/model.safetensors")) == [0.5] * 12
    with pytest.raises(FasthugsError, match=r"prune \(was 0.5, now None\)"):
        tiny_classifier(tok).fit_run("run", steps=20)
