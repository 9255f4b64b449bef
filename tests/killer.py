"""Runs a command once undisturbed, and once with a SIGKILL at each of several places until it finishes.

Each start is a forked process, which saves importing torch again.
"""

import os
import signal
import sys
import threading
from pathlib import Path

from transformers import BertForMaskedLM, BertTokenizer  # noqa: F401

from fasthugs.cli import commands  # noqa: F401
from fasthugs.cli.main import main
from fasthugs.runs import checkpoints
from fasthugs.runs.reports import records as log_files
from fasthugs.train.optimizer import AdamW


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def after(owner, name, calls, action=die):
    "Take `action` just after the `calls`-th call of `owner.name`."
    original, seen = getattr(owner, name), []

    def counted(*args, **kwargs):
        result = original(*args, **kwargs)
        seen.append(name)
        if len(seen) == calls:
            action()
        return result

    setattr(owner, name, counted)


def start(out, *trap):
    if not (child := os.fork()):
        if trap:
            after(*trap)
        os._exit(main([*sys.argv[1:], "--out", out]))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    print("KILLED" if code == -signal.SIGKILL else f"exit {code}", flush=True)
    return code


TRAPS = [
    (AdamW, "step", 2),  # before any checkpoint
    (AdamW, "step", 8),
    (checkpoints, "save_file", 3),  # between the files of a checkpoint
    (Path, "rename", 1),  # as a checkpoint appears
    (checkpoints.shutil, "rmtree", 5),  # while old ones are pruned
    (log_files.MetricsFile, "write", 2),  # with the log ahead of the checkpoint
    (AdamW, "step", 1, lambda: threading.Timer(0.03, die).start()),  # wherever that falls
    (checkpoints.Checkpointing, "after_fit", 1),  # finished, but not yet exported
]

assert start("calm") == 0
for trap in TRAPS:
    assert start("killed", *trap) in (0, -signal.SIGKILL)
assert start("killed") == 0
