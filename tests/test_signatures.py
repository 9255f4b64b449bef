import inspect

import pytest

from fasthugs import lm


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("fasthugs")


def calls_with_keywords():
    for name in lm.__all__:
        value = getattr(lm, name)
        members = {f"{name}.{key}": one for key, one in inspect.getmembers(value, inspect.isroutine)}
        for path, call in (members if inspect.isclass(value) else {name: value}).items():
            is_public = inspect.isroutine(call) and is_ours(call) and "._" not in path
            is_passed_on = path.endswith(
                (".new", ".to_fp16", "Interpretation.show_results")
            )  # as fastai and torch have them
            if (
                is_public
                and not is_passed_on
                and any(p.kind is p.VAR_KEYWORD for p in inspect.signature(call).parameters.values())
            ):
                yield pytest.param(call, id=path)


@pytest.mark.parametrize("call", list(calls_with_keywords()))
def test_a_public_call_shows_its_keywords_and_an_example(call):
    assert any(p.kind is p.KEYWORD_ONLY for p in inspect.signature(call).parameters.values())
    assert ">>> " in call.__doc__
