"Finds the code blocks of a Markdown page, and runs them as a reader would."

import argparse
import re
import runpy
import shlex
import string
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from fasthugs.cli.main import main, parse

ROOT = Path(__file__).parents[1]
FENCE = re.compile(
    r"^(?: *<!-- run by: (?P<run_by>[^\n]+?) -->\s*?\n)?(?P<indent> *)(?P<fence>```+|~~~+)(?P<language>[^\n]*)\n"
    r"(?P<code>.*?)^ *(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)
NEEDS_HARDWARE = re.compile(r"# Needs .*\b(GPU|TPU|machine|Mac)s?\b")
NOT_CODE = {"", "text", "json", "csv"}  # output, and samples of files
LOOKS_LIKE_CODE = re.compile(r"^(\$ |(fasthugs|python|pip|make|torchrun|import) |from \S+ import )", re.MULTILINE)


class Block(NamedTuple):
    line: int
    language: str
    code: str
    run_by: list[str]


def blocks(page):
    "The fenced blocks in the text of a page."
    for match in FENCE.finditer(page):
        code = re.sub(f"(?m)^{match['indent']}", "", match["code"])
        run_by = match["run_by"].split(", ") if match["run_by"] else []
        yield Block(page.count("\n", 0, match.start("code")) + 1, match["language"], code, run_by)


def check_exists(runner):
    "`runner` is `make TARGET`, `tests/FILE.py` or `tests/FILE.py::TEST`."
    if runner.startswith("make "):
        assert f"\n{runner.removeprefix('make ')}:" in (ROOT / "Makefile").read_text(), f"There is no `{runner}`."
        return
    file, _, test = runner.partition("::")
    source = (ROOT / file).read_text(encoding="utf-8") if (ROOT / file).is_file() else ""
    assert (f"def {test}(" if test else "def test_") in source, f"There is no test {runner}."


class FlagsAcceptedError(Exception):
    "Ends a script once it has parsed its flags."


def check_flags(script, flags):
    "Start `script`, and stop it as soon as its own parser has accepted `flags`."
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        parse_args(parser, flags)
        raise FlagsAcceptedError

    with (
        patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        patch.object(sys, "path", [str(script.parent), *sys.path]),
        suppress(FlagsAcceptedError),
    ):
        runpy.run_path(str(script), run_name="__main__")
        raise AssertionError(f"{script.name} parses no flags.")


class Reader:
    "Follows the blocks of one page, in the working directory. Python's and the shell's variables last for the page."

    def __init__(self, namespace):
        self.namespace, self.variables = namespace, {}

    def follow(self, block, page="page"):
        if block.run_by:
            for runner in block.run_by:
                check_exists(runner)
        elif block.language == "python":
            code = compile("\n" * (block.line - 1) + block.code, page, "exec")
            if not NEEDS_HARDWARE.match(block.code):
                exec(code, self.namespace)
        elif block.language == "sh":
            for words in self.commands(block.code):
                (self.only_parse if NEEDS_HARDWARE.match(block.code) else self.run)(words)
        elif block.language == "yaml":  # its first line names the file
            Path(re.match(r"# (\S+\.yml)\n", block.code)[1]).write_text(block.code, encoding="utf-8")
        else:
            is_code = block.language not in NOT_CODE or LOOKS_LIKE_CODE.search(block.code)
            assert not is_code, "This block would not be run; fence it as sh or python."

    def commands(self, code):
        for line in code.replace("\\\n", " ").splitlines():
            if words := shlex.split(string.Template(line).substitute(self.variables), comments=True):
                yield words

    def run(self, words):
        print("$", shlex.join(words))
        match words:
            case ["fasthugs", *arguments] | ["python", "-m", "fasthugs", *arguments]:
                try:
                    code = main(arguments)
                except SystemExit as end:  # after --help
                    code = end.code
                assert code == 0, f"`{shlex.join(words)}` failed."
            case ["python", script, *flags] if script.startswith("benchmarks/"):  # which take minutes to hours
                check_flags(ROOT / script, flags)
            case [assignment] if match := re.fullmatch(r"(\w+)=(.*)", assignment):
                self.variables[match[1]] = match[2]
            case _:
                raise AssertionError(f"`{shlex.join(words)}` cannot be run here; mark its block with the reason.")

    def only_parse(self, words):
        if "fasthugs" in words:
            command, *flags = words[words.index("fasthugs") + 1 :]
            parse(command, flags)
        elif words[0] == "make":
            check_exists(f"make {words[1]}")
