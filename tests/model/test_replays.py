"CUDA graphs, through a stand-in that has their bad habits."

import copy

import pytest
import torch
from helpers import TEXTS, At, tiny_classifier, tiny_config, tiny_dls, tiny_learner, tiny_tagger, weights

from fasthugs.devices.data_parallel import DataParallel
from fasthugs.jobs.mlm.objective import MaskedModelling
from fasthugs.lm import Callback, FasthugsError, FasthugsWarning, Output, mlm_learner, objective_learner
from fasthugs.model.fast.replays import Replays
from fasthugs.train.placement import Placement
from tests.model.test_families import check_against_stock, with_lively_weights


class Graph:
    "Like `make_graphed_callables`: it reads its own inputs, returns its own buffers, and spoils those of its pool."

    def __init__(self, forward, sample, allow_unused_input, pool):
        self.forward, self.sample, self.pool, self.replays = forward, sample, pool, 0
        self.output, self.trained = forward(*sample).detach(), [x for x in sample if x.requires_grad]
        self.gradients = [torch.zeros_like(x) for x in self.trained]
        pool.append(self)

    def __call__(self, *inputs):
        graph, self.replays = self, self.replays + 1
        for buffer in (buffer for other in self.pool[1:] for buffer in (other.output, *other.gradients)):
            buffer.data.fill_(torch.nan)
        for own, given in zip(self.sample, inputs, strict=True):
            assert own.shape == given.shape and (not own.requires_grad or own.data_ptr() == given.data_ptr())
            own.data.copy_(given)
        states = self.forward(*self.sample)

        class Replay(torch.autograd.Function):
            @staticmethod
            def forward(ctx, *weights):
                return graph.output.data.copy_(states).detach()

            @staticmethod
            def backward(ctx, gradient):
                found = torch.autograd.grad(states, graph.trained, gradient, materialize_grads=True)
                return tuple(own.data.copy_(new).detach() for own, new in zip(graph.gradients, found))

        return Replay.apply(*(x for x in inputs if x.requires_grad))


@pytest.fixture
def graphs(monkeypatch, as_if_flash):
    made = []
    monkeypatch.setattr(torch.cuda, "make_graphed_callables", lambda *a, **k: made.append(Graph(*a, **k)) or made[-1])
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: ["pool"])
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (9, 10))
    return made


def trains_alike(make, graphs, cbs=lambda: None, **settings):
    "Whether a run gives the weights with graphs that it gives without."
    found = []
    for captures in (False, True):
        torch.manual_seed(0)
        (learn := with_lively_weights(make())).model.captures = captures
        learn.fit_run(f"run-{captures}", **{"steps": 6, "restore_best": False, "cbs": cbs()} | settings)
        assert bool(graphs) == captures
        found.append(weights(learn))
    torch.testing.assert_close(*found, atol=2e-4, rtol=0)
    return True


def masked(tok, **options):
    return lambda: tiny_learner(tok, dropout=0.0, texts=TEXTS[:30], **options)


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert"])
def test_every_step_is_replayed_from_a_few_graphs_and_is_the_stock_models(tok, family, graphs):
    check_against_stock(learn := tiny_learner(tok, family, dropout=0.0))
    assert sum(graph.replays for graph in graphs) == learn.state.step > 2 * len(graphs) and learn.model.replays is None


@pytest.mark.parametrize("settings", [{"accumulate": 3}, {"optimizer": "muon", "accumulate": 2}, {"eval_every": 2}])
def test_accumulating_and_validating_between_replays(tok, graphs, settings):
    assert trains_alike(masked(tok), graphs, **settings)


def test_gradients_that_are_zeroed_and_kept(tok, graphs):
    def keeping(cb):
        cb.opt.zero_grad = lambda: cb.model.zero_grad(set_to_none=False)

    assert trains_alike(masked(tok), graphs, lambda: Callback(before_train=keeping))


@pytest.mark.parametrize(
    "make",
    [
        tiny_classifier,
        lambda tok: tiny_classifier(tok, "pairs"),
        tiny_tagger,
        lambda tok: mlm_learner(tiny_dls(tok), tiny_learner(tok, dropout=0.0).save_pretrained("model"), lora=2),
    ],
)
def test_the_other_jobs_and_adapters(tok, graphs, make):
    assert trains_alike(lambda: make(tok), graphs, lr=1e-4)


def test_data_parallel_training(tok, graphs, monkeypatch, tmp_path):
    monkeypatch.setattr("fasthugs.jobs.learner.placement_for", lambda device: DataParallel)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/ranks", rank=0, world_size=1)
    try:
        assert trains_alike(masked(tok), graphs, accumulate=2)
    finally:
        torch.distributed.destroy_process_group()


def moved(learn):
    for p in learn.model.parameters():
        p.data = p.data.clone()


@pytest.mark.parametrize("change", [lambda learn: learn.model.requires_grad_(True), moved])
def test_weights_that_thaw_or_move_are_captured_again(tok, graphs, change):
    def half_frozen():
        (learn := masked(tok)()).hf_model.bert.encoder.layer[0].requires_grad_(False)
        return learn

    assert trains_alike(half_frozen, graphs, lambda: At(2, change))


def test_a_new_dropout_rate_is_captured_again(tok, graphs):
    learn, counts = tiny_learner(tok, join=True, valid_pct=0), []
    change = At(2, lambda learn: setattr(learn.hf_model.bert.embeddings.dropout, "p", 0.3))
    learn.pretrain("run", steps=4, cbs=[change, Callback(after_step=lambda _: counts.append(len(graphs)))])
    assert counts == [1, 1, 2, 2]


class Twice(MaskedModelling):
    def forward(self, model, batch):
        first, second = (model(ids, batch.targets) for ids in (batch.ids, batch.ids.clamp(max=99)))
        return Output(first, extra_loss=(first - second).square().mean())


def test_a_second_forward_pass_goes_without_a_graph(tok, graphs):
    assert trains_alike(lambda: objective_learner(tiny_dls(tok), Twice(), tiny_config(dropout=0.0), lr=1e-4), graphs)
    assert sum(graph.replays for graph in graphs) == 6


def test_a_second_backward_pass_is_refused_and_a_copy_leaves_the_graphs(tok, graphs):
    def meddling(cb):
        assert copy.deepcopy(cb.model).replays is None
        cb.loss_grad.backward(retain_graph=True)

    with pytest.raises(FasthugsError, match="captures = False"):
        tiny_learner(tok).fit(1, cbs=Callback(before_backward=meddling))


def test_graphs_that_need_too_much_memory_are_given_up(tok, graphs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 6)
    check_against_stock(masked(tok)())
    assert [graph.replays for graph in graphs] == [0]


def stale(self, *inputs, call=Graph.__call__):
    return call(self, *self.sample[:2], *inputs[2:])  # the rows and the targets of the capture


@pytest.mark.parametrize(
    "owner, name, broken, message",
    [
        (Replays, "_secure_gradients", lambda self: None, "the gradient of .* is off"),
        (Graph, "__call__", stale, "the gradient of .* is off"),
        (Graph, "__init__", lambda *args, **kwargs: 1 / 0, "capturing raised ZeroDivisionError"),
        (None, None, None, None),
    ],
)
def test_the_check_finds_a_bad_graph_and_training_goes_on_without(
    tok, graphs, monkeypatch, owner, name, broken, message
):
    monkeypatch.setattr(Placement, "is_accelerator", True)
    learn = with_lively_weights(tiny_learner(tok, valid_pct=0))
    if owner:
        monkeypatch.setattr(owner, name, broken)
        with pytest.warns(FasthugsWarning, match=f"CUDA graphs do not work here \\({message}"):
            assert learn.pretrain("run", steps=5, precision="bf16").finished
    else:
        learn.pretrain("run", steps=5, precision="bf16")
    assert learn.model.captures == (not owner) == (sum(graph.replays for graph in graphs) == 3 + 5)
    assert learn.model.encoder and all(weight.isfinite().all() for weight in weights(learn).values())
