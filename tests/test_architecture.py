"The rules of docs/architecture.md that a linter does not check."

import ast
import re
from pathlib import Path

from fastai.callback.tracker import TrackerCallback
from fastai.data.core import DataLoaders, TfmdDL
from fastai.learner import Learner, Recorder
from fastai.optimizer import OptimWrapper

ROOT = Path(__file__).parents[1]
SOURCES = {
    path.relative_to(ROOT / "fasthugs").as_posix(): path.read_text(encoding="utf-8")
    for path in (ROOT / "fasthugs").rglob("*.py")
    if path.name not in ("__init__.py", "_modidx.py")
}


def matching(pattern, *packages):
    "The modules of `packages`, or of all, in whose code `pattern` occurs."
    chosen = (name for name in SOURCES if name.startswith(packages or ""))
    return [name for name in chosen if re.search(pattern, ast.unparse(ast.parse(SOURCES[name])))]


def test_no_folder_has_more_than_16_modules():
    folders = [name.rpartition("/")[0] for name in SOURCES]
    assert [folder for folder in set(folders) if folders.count(folder) > 16] == []


def test_any_stands_fewer_than_20_times_in_1000_lines():
    text = "".join(SOURCES.values())
    assert len(re.findall(r"\bAny\b", text)) < 20 * text.count("\n") / 1000


def test_nothing_outside_the_jobs_and_the_entrances_names_a_job():
    job = r"\b(dl|train|model|objective)\.(labels|tags)\b|"
    job += r"(Classifier|Tagger|MLM)(DataLoaders|Learner)|\b(Labels|Tags|LabelledDL|TaggedDL)\b"
    assert {name.split("/")[0] for name in matching(job)} <= {"jobs", "cli", "lm.py"} and matching(job, "jobs")


def test_only_the_devices_ask_for_xla_and_one_function_for_our_loader():
    assert {name.split("/")[0] for name in matching("'xla'[])]|== 'xla'")} == {"devices"}
    assert matching(r"isinstance\([^)]*, ShuffledSortedDL\)") == ["data/loader.py"]


def test_callbacks_take_their_order_from_the_table_and_look_nobody_up():
    classes = (
        node for text in SOURCES.values() for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ClassDef)
    )
    lines = [ast.unparse(line) for cls in classes for line in cls.body if isinstance(line, ast.Assign)]
    orders = [line for line in lines if re.match(r"order\b", line)]
    assert len(orders) >= 15 and [line for line in orders if not re.search(r"= \(?Order\.\w+(,|$)", line)] == []
    assert matching(r"\.find_cb\(") == []


def test_the_loops_notebook_lists_what_we_use_of_fastais_insides():
    classes = (Learner, Recorder, TrackerCallback, OptimWrapper, TfmdDL, DataLoaders)
    private = {name for cls in classes for name in dir(cls) if re.match("_[a-z]", name)} | {
        "_n_inp",
        "_types",
        "fake_l",
    }
    ours = "".join(text for name, text in SOURCES.items() if "fastai" in text)
    used = private & set(re.findall(r"(?<![}\w])\w+", ours))
    section = (ROOT / "nbs/train/loop.ipynb").read_text().partition("## What we use of fastai's insides")[2]
    assert set(re.findall(r"`(_\w+|fake_l)`", section)) == used and len(used) <= 13
