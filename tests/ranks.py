"The scenarios that test_data_parallel.py runs on two ranks, in one launch to spare the imports."

import math
import os
import signal
import sys
import warnings

import torch
from fastai.metrics import accuracy
from helpers import LABELLED, TAGGED, TEXTS, UNSEEN, At, Watch, tiny_classifier, tiny_learner, tiny_tagger, weights
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from fasthugs.lm import Callback, CSVLogger, EarlyStoppingCallback, FasthugsError, SaveModelCallback, best_classifier
from fasthugs.train.placement import current_ranks

# With bs=16 an epoch has an odd number of batches, so that a rank is left without one.
TWINS = {
    "bert": ({"family": "bert", "bs": 16}, {"epochs": 2}, 1),
    "accumulated": ({"family": "modernbert", "max_tokens": 700}, {"steps": 7}, 2),
    "muon": ({"family": "modernbert", "bs": 16}, {"steps": 4, "optimizer": "muon"}, 1),
    "stock": ({"family": "deberta-v2:new-head", "bs": 16}, {"epochs": 1}, 1),
}


def classifiers(tok, ranks):
    "Seven batches an epoch, so a rank is left without one here too."
    found = {}
    for labelling, family, prune in (("class", "bert", 0.5), ("multi", "modernbert", None)):
        learn = tiny_classifier(tok, labelling, family)
        learn.fit_run(f"{labelling}-{ranks}", epochs=1, accumulate=2 // ranks, prune=prune)
        found[labelling] = (list(learn.validate()), learn.get_preds(with_loss=True))
    return found


def tagger(tok, ranks):
    "Rows so short that entities lie across batches, and so across ranks."
    learn = tiny_tagger(tok, max_seq_len=5, bs=36)
    assert len(learn.dls.train) % 2 and len(learn.dls.valid) > 1
    learn.fit_run(f"tagger-{ranks}", epochs=2, accumulate=2 // ranks)
    assert 0 < learn.state.metrics["valid_f1"] < 1
    return (
        learn.state.metrics,
        list(learn.validate()),
        list(learn.test(TAGGED[:1], allow_overlap=True)),
        learn.get_preds(),
    )


def watching(tok, ranks):
    "One watched text has a single batch, which leaves a rank idle. fastai's callbacks decide the end."
    learn, watch = tiny_learner(tok, dropout=0.0), {"many": UNSEEN, "one": [TEXTS[0][:40]]}
    cbs = [EarlyStoppingCallback(min_delta=9), SaveModelCallback(fname=f"best-{ranks}"), CSVLogger(f"log-{ranks}.csv")]
    state = learn.pretrain(f"watching-{ranks}", steps=9, eval_every=2, accumulate=2 // ranks, watch=watch, cbs=cbs)
    return state.step, state.first_metrics, state.metrics, learn.top_losses(3, min_targets=1)["loss"].tolist()


def twin(tok, name, ranks, cbs=None):
    options, length, accumulate = TWINS[name]
    learn = tiny_learner(tok, dropout=0.0, **options)
    learn.pretrain(f"{name}-{ranks}", lr=1e-2, accumulate=accumulate * 2 // ranks, cbs=cbs, **length)
    return learn


def validations(tok):
    learn = tiny_learner(tok, bs=4)
    learn.metrics = [*learn.metrics, accuracy]
    return [list(learn.validate()), list(learn.test([TEXTS[0][:40]])), learn.get_preds().answer.tolist()]


class CountReductions(Callback):
    reductions = 0

    def before_fit(self):
        def hook(group, bucket):
            self.reductions += bucket.is_last()
            return allreduce_hook(group, bucket)

        self.learn.data_parallel.wrapped.register_comm_hook(None, hook)


class PoisonRankOne(Callback):
    run_valid = False

    def after_pred(self):
        if self.ranks.rank == 1:
            self.learn.pred = self.pred * math.nan


def error_of(work):
    try:
        work()
    except FasthugsError as error:
        return str(error)


def main(tok):
    rank, found, watch, counter = int(os.environ["RANK"]), {}, Watch(), CountReductions()
    for name, cbs in (("bert", watch), ("accumulated", counter), ("muon", None), ("stock", None)):
        found[name] = weights(twin(tok, name, ranks=2, cbs=cbs))
    found |= {"batches": watch.seen, "reductions": counter.reductions, "validations": validations(tok)}

    def stop(name, **settings):
        learn = tiny_learner(tok)
        state = learn.pretrain(name, **settings)
        found[name] = (state.stop_reason, state.step, weights(learn))

    stop("signal", steps=9, cbs=At(3, lambda _: rank and signal.raise_signal(signal.SIGTERM)))
    found["refused"] = error_of(lambda: stop("signal", steps=9, lr=0.1))
    stop("resumed", steps=9, cbs=At(3, lambda _: signal.raise_signal(signal.SIGINT)))
    stop("resumed", steps=9)
    stop("calm", steps=9)
    stop("watched", steps=9, report_to="tensorboard", watch={"other": UNSEEN[:9]})
    stop("time", time_limit=1.5)
    stop(
        "patience",
        steps=99,
        eval_every=1,
        patience=2,
        cbs=At(3, lambda learn: learn.hf_model.cls.predictions.bias.data[-1].add_(9)),
    )
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        # In small batches, since the last step of an epoch may have none for rank 1, and so be finite.
        found["nan"] = error_of(lambda: tiny_learner(tok, bs=4).pretrain("nan", steps=99, cbs=PoisonRankOne))

    found["classifiers"] = classifiers(tok, ranks=2)
    found["watching"] = watching(tok, ranks=2)
    found["tagger"] = tagger(tok, ranks=2)
    start = tiny_learner(tok).save_pretrained("start-of-best")
    learn_from = {"unlabelled": UNSEEN, "folds": 2, "steps": 2, "adapt_steps": 2, "max_seq_len": 16}
    current_ranks().total(0)  # until the model is written
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        found["best"] = vars(best_classifier(start, LABELLED, "best", **learn_from))
    learn = tiny_learner(tok)
    learn.fit_one_cycle(1, 1e-2)
    found["fit"] = (weights(learn), list(learn.recorder.values[0]))
    torch.save(found, f"rank-{rank}.pt")


if __name__ == "__main__":
    main(sys.argv[1])
