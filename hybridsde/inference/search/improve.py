"""The one loop of the search: fit what a move proposes, score it beside the best so far, and record the decision."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from hybridsde.errors import ConfigError, DataError, FitError
from hybridsde.inference.search.score import Score
from hybridsde.model.model import StateSpaceModel

_IMPLAUSIBLE = 60  # behind the best, past which a model is forgotten


class Decision(NamedTuple):
    """One choice that a fit made.

    Attributes:
        question: what was decided, such as `likelihood` or `library`.
        chosen, rival: the answers that won and lost. There is no rival where only one answer could serve.
        difference: by how much the rival's score is worse; None if it has none.
        reason: completes "… because", if the decision is worth a sentence.
    """

    question: str
    chosen: str
    rival: str = ""
    difference: float | None = None
    reason: str = ""


class Rival(NamedTuple):
    """A model of the same variables that lost.

    Attributes:
        behind: the excess of its score over the winner's.
        for_terms: the part of that which it pays for its terms.
    """

    model: StateSpaceModel
    behind: float
    for_terms: float


@dataclass(frozen=True, kw_only=True)
class Scored:
    """A fitted model, with the decisions that led to it and the `rivals` that it beat narrowly."""

    model: StateSpaceModel
    score: Score
    decisions: tuple[Decision, ...] = ()
    rivals: tuple[Rival, ...] = ()


F = TypeVar("F", bound=Scored)


def own_scores(best: Scored, candidate: Scored) -> tuple[Score, Score]:
    """Return the scores that two fits have of themselves."""
    return best.score, candidate.score


@dataclass(frozen=True)
class Candidate(Generic[F]):
    """Another answer to a `question`.

    Attributes:
        answer: words a fit's answer to the question.
        fit: fits the candidate. It may raise, or return None if it turns out to be nothing new.
        reason: what the print says if it wins.
        scores: gives the scores of the best fit and of the candidate, under one key.
    """

    question: str
    answer: Callable[[F], str]
    fit: Callable[[], F | None]
    reason: str = ""
    scores: Callable[[F, F], tuple[Score, Score]] = own_scores


@dataclass
class Standing(Generic[F]):
    """The `best` fit so far, and why the last candidate could not be fitted. A move reads them between proposals."""

    best: F
    failure: Exception | None = None

    def record(self, decision: Decision) -> None:
        """Add a decision to those of the best fit."""
        self.best = replace(self.best, decisions=(*self.best.decisions, decision))


Move = Callable[[Standing[F]], Iterable[Candidate[F]]]


def improve(fit: F, moves: Iterable[Move[F]]) -> F:
    """Return the best of `fit` and of all that the `moves` propose, in their order. A tie goes to the earlier."""
    standing = Standing(fit)
    for move in moves:
        with suppress(FitError):  # a move that cannot examine the best fit proposes nothing more
            for candidate in move(standing):
                try:
                    standing.failure, found = None, candidate.fit()
                except (FitError, DataError, ConfigError) as failure:
                    standing.failure, found = failure, None
                if found is not None:
                    standing.best = _better(standing.best, found, candidate)
    return standing.best


def _better(best: F, found: F, candidate: Candidate[F]) -> F:
    old, new = candidate.scores(best, found)
    if wins := new - old < 0:
        answered = {decision.question for decision in found.decisions} - {candidate.question}
        earlier = [each for each in best.decisions if each.question not in answered and each not in found.decisions]
        winner, loser = replace(found, decisions=(*earlier, *found.decisions)), best
    else:
        winner, loser, old, new = best, found, new, old
    lost = Rival(loser.model, old - new, old.cost_of_terms - new.cost_of_terms)
    difference = lost.behind if np.isfinite(lost.behind) else None
    answers = candidate.answer(winner), candidate.answer(loser)
    decision = Decision(candidate.question, *answers, difference, candidate.reason if wins else "")
    beaten = [
        lost,
        *(Rival(each.model, each.behind + lost.behind, each.for_terms + lost.for_terms) for each in loser.rivals),
    ]
    is_alike = new.key.density != "forecast" and loser.model.variables == winner.model.variables
    rivals = [*winner.rivals, *(each for each in beaten if is_alike and each.behind < _IMPLAUSIBLE)]
    return replace(winner, decisions=(*winner.decisions, decision), rivals=tuple(rivals))
