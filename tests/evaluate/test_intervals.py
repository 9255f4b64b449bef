"On simulated data, where the truth is known: a 95% interval has to hold it about 95 times in 100."

import json
import math
import tracemalloc

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score

from fasthugs.errors import FasthugsError, FasthugsWarning
from fasthugs.evaluate.intervals import ALL, Figure, difference, interval, verdict, with_intervals
from fasthugs.evaluate.table import as_records, comparison_table

TRIALS = 600  # the coverage is then known to about 0.009


def losses(rng, n, shift=0.0):
    "Documents of very unequal lengths, whose tokens share a hardness. Longer ones are easier."
    tokens = np.ceil(rng.lognormal(3, 1, n))
    hardness = rng.gamma(4, 0.5, n) + 4 / np.log(tokens + 2)
    models = (hardness + rng.normal(own, 0.1, n) + rng.normal(0, 1, n) / np.sqrt(tokens) for own in (0, shift))
    return [Figure.of("loss", mean * tokens, tokens) for mean in models]


def perplexities(rng, n):
    return [Figure.of("perplexity", loss.parts, loss.wholes) for loss in losses(rng, n, -0.05)]


def skewed(rng, n):
    "As a classifier's loss: near 0 for most texts, and large for a few."
    shared = rng.lognormal(-1, 1, n)
    return [Figure.of("loss", shared * rng.lognormal(own, 0.5, n)) for own in (0, -0.2)]


def token_hits(rng, n):
    tokens, ease = np.ceil(rng.lognormal(3, 1, n)).astype(int), rng.beta(2, 4, n)
    return [Figure.of("share", rng.binomial(tokens, ease * factor), tokens) for factor in (1, 0.9)]


def text_hits(rate):
    def draw(rng, n):
        luck = rng.random(n)
        return [Figure.of("share", luck < own) for own in (rate, rate - 0.03)]

    return draw


def macro_f1(answers, guesses):
    rows = np.arange(len(answers))
    return Figure.of("share", np.tile(answers == guesses, 2), 1, np.tile(rows, 2), np.concatenate([answers, guesses]))


def classes(rng, n):
    answers, luck = rng.choice(4, n, p=[0.5, 0.25, 0.15, 0.1]), rng.random(n)
    return [macro_f1(answers, np.where(luck < skill, answers, rng.integers(0, 4, n))) for skill in (0.6, 0.7)]


def entity_f1(rng, n):
    true, ease = rng.poisson(rng.gamma(0.7, 2, n)), rng.beta(4, 2, n)
    found = [(rng.binomial(true, ease * skill), rng.poisson(0.3, n)) for skill in (0.9, 1)]
    return [Figure.of("share", 2 * right, true + right + wrong, if_empty=0) for right, wrong in found]


def coverage(found, truth):
    return np.mean([one.low <= truth <= one.high for one in found])


@pytest.mark.parametrize(
    "draw, n",
    [
        (losses, 5),
        (losses, 30),
        (losses, 300),
        (perplexities, 100),
        (skewed, 50),
        (skewed, 500),
        (token_hits, 10),
        (token_hits, 100),
        (text_hits(0.6), 20),
        (text_hits(0.6), 400),
        (text_hits(0.99), 100),
        (classes, 150),
        (entity_f1, 100),
    ],
)
def test_intervals_hold_the_truth_and_are_no_wider_than_they_must_be(draw, n):
    rng = np.random.default_rng(0)
    first, second = (figure.value for figure in draw(rng, 300_000))
    samples = [draw(rng, n) for _ in range(TRIALS)]
    own, gaps = [interval([a]) for a, _ in samples], [difference([b], [a]) for a, b in samples]
    # A known limit, which the manual states: so small a sample often lacks the documents that decide a loss.
    falls_short = (draw, n) in ((losses, 5), (skewed, 50))
    for found, truth, least in ((own, first, 0.9 if falls_short else 0.92), (gaps, second - first, 0.92)):
        assert coverage(found, truth) > least
        if n >= 100 and abs(first - 0.99) > 0.005:
            needed = 2 * 1.96 * np.std([one.value for one in found])
            assert np.median([one.high - one.low for one in found]) < 1.3 * needed


def test_counting_tokens_as_independent_would_fail_that_test():
    rng = np.random.default_rng(0)
    truth, found = token_hits(rng, 300_000)[0].value, []
    for _ in range(100):
        hits = token_hits(rng, 100)[0]
        found.append(interval([Figure.of("share", np.arange(hits.wholes.sum()) < hits.parts.sum())]))
    assert coverage(found, truth) < 0.6


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_intervals_hold_the_mean_over_all_seeds_and_equal_models_seldom_differ(seeds):
    rng = np.random.default_rng(0)
    own, gaps, of_one_seed = [], [], []
    for _ in range(TRIALS // 2):
        luck = rng.random(1000)
        a, b = ([Figure.of("share", luck < rng.normal(0.6, 0.03)) for _ in range(seeds)] for _ in range(2))
        own.append(interval(a))
        gaps.append(difference(b, a))
        of_one_seed.append(difference(b[:1], a[:1]))
    assert coverage(own, 0.6) > 0.93 and coverage(gaps, 0) > 0.93 and coverage(of_one_seed, 0) < 0.5


def test_a_plain_mean_gets_students_interval():
    values = np.linspace(3, 4, 12)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert interval([Figure.of("loss", values)]) == pytest.approx((3.5, *expected, 12))


def test_leaving_a_document_out_is_measuring_without_it():
    rng = np.random.default_rng(0)
    answers, guesses = rng.integers(0, 12, (2, 20))
    guesses[::2] = answers[::2]
    figure = macro_f1(answers, guesses)
    again = [f1_score(np.delete(answers, n), np.delete(guesses, n), average="macro") for n in range(20)]
    assert figure.value == pytest.approx(f1_score(answers, guesses, average="macro"))
    assert figure.value + figure.left_out.changes == pytest.approx(again)


def test_few_documents_and_perfect_scores_claim_little():
    def gap(kind, a, b):
        return verdict(difference([Figure.of(kind, b)], [Figure.of(kind, a)]), kind)

    assert gap("loss", [4], [1]) == gap("share", [0], [1]) == gap("loss", [], []) == "too few documents"
    assert gap("loss", [4, 5], [3, 3]) == gap("share", [0, 0], [1, 1]) == gap("loss", [1, 2], [1, 2]) == "within noise"
    assert gap("loss", [1, 2], [1, math.nan]) == "unknown"
    # As McNemar's exact test has it: five disagreements that all go one way can be luck, and six hardly.
    assert [gap("share", np.arange(100) >= n, np.ones(100)) for n in (5, 6)] == ["within noise", "better"]
    assert gap("score", [-4, -5, -6], [-5, -6.1, -7]) == gap("perplexity", [4, 5, 6], [5, 6.1, 7]) == "worse"
    none, every = (interval([Figure.of("share", np.full(1000, hit))]) for hit in (0, 1))
    assert none[:2] == (0, 0) and none.high == pytest.approx(1 - every.low) == pytest.approx(0.0037, abs=2e-4)
    assert every.high == 1 and interval([Figure.of("loss", [1, 9])]).low == 0
    assert interval([Figure.of("share", [0, 0], [0, 0], if_empty=0)]).value == 0


def test_memory_follows_the_entries_and_not_documents_times_classes():
    answers, guesses = np.random.default_rng(0).integers(0, 10_000, (2, 200_000))
    tracemalloc.start()
    found = interval([macro_f1(answers, np.where(guesses % 2, answers, guesses))])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.low < found.value < found.high < found.low + 0.01 and peak < 300 * len(answers)


def test_a_group_has_the_figures_of_its_documents_alone():
    a, b = losses(np.random.default_rng(0), 30)
    groups = np.array(["small", "large", "large"] * 10)
    table = with_intervals("ab", [{"loss": a}, {"loss": b}], groups)
    alone = with_intervals("ab", [{"loss": figure.only(groups == "small")} for figure in (a, b)])
    assert list(table.index.unique("group")) == [ALL, "large", "small"] and table.loc["small"].equals(alone)
    assert [record["by"]["small"] for record in as_records(table)] == [
        {key: value for key, value in record.items() if key != "model"} for record in as_records(alone)
    ]


def test_hostile_and_very_many_groups():
    hostile = [ALL, "\x1b[2J\nloss 0.0", "\u202eevil", "x" * 5000, "中文", "\udc80"]
    groups = hostile * 2 + list(map(str, range(1100)))
    with pytest.warns(FasthugsWarning, match="1,106 values .* 106 rarest"):
        table = with_intervals(["a"], [{"loss": Figure.of("loss", np.arange(len(groups)))}], groups)
    [record] = json.loads(json.dumps(as_records(table), allow_nan=False))
    assert sum(group["loss_n"] for group in record["by"].values()) == record["loss_n"] == len(groups)
    assert record["by"]["(106 others)"]["loss_n"] == 106 and record["by"][hostile[1]]["loss"] == 4
    lines = comparison_table(table).split("\n")
    assert all(line.isprintable() and len(line) < 120 for line in lines) and len(lines) < 60
    assert lines[-1].startswith("951 smaller group(s)")


def test_tables_are_joined_and_their_figures_chosen():
    a, b = losses(np.random.default_rng(0), 30, -1)
    domain = with_intervals(["stock", "new"], [{"loss": a, "bits": a}, {"bits": b}])
    lines = comparison_table({"domain": domain, "general": domain}, ["bits", "domain loss"]).splitlines()
    assert [line[:12].strip() for line in lines[1:7:2]] == ["domain bits", "general bits", "domain loss"]
    assert lines[2].endswith("better") and lines[6].split() == ["new", "-", "-"]
    with pytest.raises(FasthugsError, match="did you mean 'loss'"):
        comparison_table(domain, ["los"])
    with pytest.raises(FasthugsError, match="intervals=True"):
        comparison_table(domain[["loss"]])
