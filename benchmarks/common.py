"What the benchmarks share: fresh processes, whole runs, memory readings, and a line on the machine."

import multiprocessing
import os
import platform
import re
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
import transformers

# Forked from a server that has only imported things, so each measurement starts alike and quickly.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["fasthugs.lm", "transformers.trainer", "transformers.models.bert.modeling_bert"])


def in_fresh_process(function, *args):
    with ProcessPoolExecutor(1, PROCESSES) as pool:
        return pool.submit(function, *args).result()


def require_finished(state) -> None:
    "A signal only pauses `pretrain`, and the figures of a paused run must not pass for those of a whole one."
    if not state.finished:
        raise SystemExit(f"The run stopped after {state.step} steps ({state.stop_reason}), and gives no result.")


def own_memory() -> int:
    "Resident bytes, less those of mapped files, which the system can drop at will."
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


class PeakMemory:
    "Samples `own_memory` in the background; `bytes` is the peak above where it started."

    def __init__(self) -> None:
        self.start, self.bytes, self.done = own_memory(), 0, threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while not self.done.wait(0.02):
            self.bytes = max(self.bytes, own_memory() - self.start)


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cpu = f"{name[1] if name else platform.processor()}, {os.cpu_count()} cores"
    return f"{cpu}; torch {torch.__version__}, transformers {transformers.__version__}"
