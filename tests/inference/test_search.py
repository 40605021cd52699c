"""The score, and the loop that keeps the best candidate."""

from dataclasses import replace

import numpy as np
import pytest

import hybridsde as hs
from hybridsde.datasets.system import System
from hybridsde.inference.search.improve import Candidate, Decision, Scored, improve
from hybridsde.inference.search.score import Key, Score
from tests.cases import blurred, exact_ou

DRAWS_REPORTS = True
KEY = Key("filter", 100)
MODEL = System({"x": "-x"}).model


def scored(deviance, **costs):
    return Scored(model=replace(MODEL), score=Score(KEY, deviance, costs))


def proposing(*fits):
    return lambda _: [Candidate("which", lambda each: str(each.score.deviance), fit, "it won") for fit in fits]


def test_scores_subtract_only_under_one_key():
    assert Score(KEY, 10, {"terms": 3, "noise": 1}) - Score(KEY, 2, {"terms": 5}) == 7
    for other in (Key("transition", 100), Key("filter", 99)):
        with pytest.raises(ValueError, match="cannot be compared"):
            Score(KEY, 1) - Score(other, 1)


def test_the_lowest_total_wins_and_every_contest_is_recorded():
    def failing():
        raise hs.FitError("It diverged.")

    moves = [proposing(lambda: scored(7, terms=5), failing, lambda: None), proposing(lambda: scored(5, terms=2))]
    best = improve(scored(10), moves)
    assert best.decisions == (Decision("which", "10", "7", 2), Decision("which", "5", "10", 3, "it won"))
    assert [(rival.behind, rival.for_terms) for rival in best.rivals] == [(3, -2), (5, 3)]


def test_a_candidate_whose_score_is_undefined_loses():
    assert improve(scored(10), [proposing(lambda: scored(np.nan))]).score.deviance == 10


def test_the_decisions_are_listed_saved_and_reported(tmp_path):
    fit = hs.fit(blurred(exact_ou(n=1500), 0.2))
    last = fit.decisions.query("question == 'likelihood'").iloc[-1]
    assert (last.chosen, last.rival) == ("filter", "trapezoid") and last.difference > 100 and last.reason in str(fit)
    fit.save(tmp_path / "model")
    loaded = hs.load(tmp_path / "model")
    assert loaded.decisions.equals(fit.decisions)
    assert f"<td>{last.difference:,.1f}</td>" in loaded.report(tmp_path / "report.html").read_text()


def test_a_move_that_cannot_examine_the_fit_does_not_end_the_search():
    def lost(_):
        raise hs.FitError("The filter diverged.")

    assert improve(scored(10), [lost, proposing(lambda: scored(5))]).score.deviance == 5
