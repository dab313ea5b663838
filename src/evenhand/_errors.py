"""The exceptions, and the questions that an `InputError` can carry."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Answer(NamedTuple):
    """The `options` to add to a call if `condition` holds."""

    condition: str
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Question:
    """Something about a table that only its user knows.

    `kind` names the check that raised it, `columns` the columns concerned, and `evidence` what
    was seen in them. The likeliest of the `answers` comes first.
    """

    kind: str
    columns: Sequence[str]
    evidence: str
    answers: Sequence[Answer]

    @property
    def option(self) -> str:
        """The keyword that the first answer sets."""
        return next(iter(self.answers[0].options))

    def format(self, format_options: Callable[[Mapping[str, object]], str]) -> str:
        """Return the evidence and a line for each answer, with its options in some syntax."""
        answers = (f"If {text}: {format_options(options)}" for text, options in self.answers)
        return "\n  ".join([self.evidence, *answers])

    def __str__(self) -> str:
        return self.format(_format_keywords)


class InputError(ValueError):
    """The data or the arguments cannot be used. The message names the cause and the remedy.

    `questions` has everything that the user must declare before the analysis can run. `option`
    is the keyword at fault, where there is one.
    """

    def __init__(
        self, message: str, questions: Sequence[Question] = (), option: str | None = None
    ) -> None:
        super().__init__(message)
        self.questions, self.option = list(questions), option

    @classmethod
    def from_questions(
        cls,
        *questions: Question,
        format_options: Callable[[Mapping[str, object]], str] | None = None,
    ) -> InputError:
        """Return an error that lists `questions`. Their answers are Python keywords by default."""
        texts = [question.format(format_options or _format_keywords) for question in questions]
        if len(texts) > 1:
            numbered = (f"{number}. {text}" for number, text in enumerate(texts, 1))
            texts = [f"The table raises {len(texts)} questions.", *numbered]
        return cls("\n".join(texts), questions)


class ConvergenceError(RuntimeError):
    """An iterative solver reached its iteration limit before its tolerance."""

    def __init__(self, solver: str, iteration_count: int, tolerance: float) -> None:
        super().__init__(solver, iteration_count, tolerance)
        self.solver, self.iteration_count, self.tolerance = solver, iteration_count, tolerance

    def __str__(self) -> str:
        return (
            f"The {self.solver} did not converge to a tolerance of {self.tolerance:g} in "
            f"{self.iteration_count:,} iterations. Columns that nearly repeat each other cause "
            "this. Leave one of them out, or merge rare categories."
        )


def _format_keywords(options: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())
