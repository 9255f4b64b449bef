"Programs written against a release keep working. `surface.py` recorded what they can use."

import importlib
import json
from functools import reduce
from pathlib import Path

import pytest
from helpers import logged, tiny_learner
from surface import flags, parameters

from fasthugs.lm import Callback

RELEASES = sorted(Path(__file__).with_name("stored").glob("release-*/surface.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.parent.name)
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def breaks(old, new):
    "The ways in which a call that suited the parameters `old` could fail, or mean something else, under `new`."
    old_order, new_order = ([name for name, kind, *_ in side if kind in _POSITIONAL] for side in (old, new))
    if new_order[: len(old_order)] != old_order:
        yield f"the order was {old_order}"
    old_names, new_defaults = {name for name, *_ in old}, {name: default for name, _, *default in new}
    for name, kind, *default in old:
        if kind.startswith("VAR_"):
            if kind not in [kind for _, kind, *_ in new]:
                yield f"*{name} is gone"
        elif name not in new_defaults:
            yield f"{name} is gone"
        elif default and default != new_defaults[name]:
            yield f"the default of {name} was {default[0]!r}"
    for name, kind, *default in new:
        if name not in old_names and not default and not kind.startswith("VAR_"):
            yield f"{name} is new and required"


@pytest.mark.parametrize(
    "new, count",
    [
        (lambda a, b=1, c=2, **more: 0, 0),
        (lambda b=1, a=0, **more: 0, 1),
        (lambda a, b=2, **more: 0, 1),
        (lambda a, b=1: 0, 1),
        (lambda a, b=1, *, c, **more: 0, 1),
        (lambda a, **more: 0, 2),
    ],
)
def test_the_comparison_notices_each_kind_of_break(new, count):
    def old(a, b=1, **more): ...

    old.__module__ = new.__module__ = "fasthugs"
    assert len(list(breaks(parameters(old), parameters(new)))) == count


@each_release
def test_every_released_name_is_at_its_path_with_its_parameters(release):
    faults = {}
    for key, old in json.loads(release.read_text()).items():
        path, is_name, name = key.partition(":")
        if not is_name:
            continue
        try:
            value = reduce(getattr, name.split("."), module := importlib.import_module(path))
        except (ImportError, AttributeError) as error:
            faults[key] = str(error)
            continue
        if "." not in name and name not in module.__all__:
            faults[key] = "a star import no longer gives it"
        elif found := old and list(breaks(old, parameters(value) or [])):
            faults[key] = found
    assert faults == {}


@each_release
def test_every_released_flag_is_as_it_was(release):
    recorded = {key: value for key, value in json.loads(release.read_text()).items() if ":" not in key}
    current = flags()
    assert {key: current.get(key) for key in recorded} == recorded
    commands = {key.split()[0] for key in recorded}
    assert not [key for key in current.keys() - recorded.keys() if key.split()[0] in commands and current[key][1]]


def test_a_callback_written_for_the_release_reads_what_it_read(tok):
    class Old(Callback):
        run_valid, seen = False, []

        def after_step(self):
            learn = self.learn
            assert learn.fitting and learn.between_steps and learn.team.size == 1 and "plot" in learn.closing_costs
            assert len(self.xb) == 2 and self.y.shape == (learn.batch_targets,) and learn.model.labels is None
            assert learn.loss_func(self.pred, *self.yb).item() == pytest.approx(self.loss.item(), rel=1e-5)
            self.seen.append((learn.batch_tokens, learn.safe_step.grad_norm.item()))

    tiny_learner(tok).pretrain("run", steps=1, cbs=Old)
    assert Old.seen == [(logged("run")[1]["tokens"], logged("run")[1]["grad_norm"])]
