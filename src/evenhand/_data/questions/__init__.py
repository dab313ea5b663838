"""What a table means is declared, not guessed. Four rules say how:

1. Evidence in the data raises a question, whatever a column is called.
2. Words only recognise. A whole name or label in the vocabulary lets the run go on, and the result
   prints that reading. No match means a question or neutral wording, never a default.
3. A verdict rests on named features.
4. Everything is asked at once, in one `InputError`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from evenhand._data.arrays import ArrayNames
from evenhand._data.dataset import Dataset, open_input
from evenhand._data.questions import identity, meanings
from evenhand._data.roles import Roles, override_fields
from evenhand._data.selection import Selection
from evenhand._errors import Answer, InputError, Question
from evenhand._io.source import Source
from evenhand._options import ReadOptions, TableOptions
from evenhand._phrasing import list_names

if TYPE_CHECKING:
    from evenhand._data.questions.leakage import Leak


@dataclass(frozen=True, kw_only=True)
class Requirements:
    """What an analysis needs of a table.

    Attributes:
        values: The options that name the columns to measure.
        roles: Overrides of the fields of `Roles`.
        direction: Whether it must be known if the first value column is a benefit or a harm.
        refusals: Whether refusals are listed, which needs the direction of a binary outcome.
        male_reference: Whether the reference group must be the men.
        features_for: The name of the verdict that needs named features, if there is one.
    """

    values: tuple[str, ...]
    roles: Mapping[str, object] = field(default_factory=dict)
    direction: bool = False
    refusals: bool = False
    male_reference: bool = False
    features_for: str | None = None


def read_declared(data: object, options: TableOptions, requirements: Requirements) -> Dataset:
    """Open `data` as `options` declare it.

    A question that stops the reading is given its likeliest answer, so that the rest can be found.

    Raises:
        InputError: with every open question, or for input that cannot be used.
    """
    values = {role: getattr(options, role) for role in requirements.values}
    keywords = options.as_dict()
    roles = override_fields(Roles(options.sensitive, values), {**keywords, **requirements.roles})
    reading = override_fields(ReadOptions(), keywords)
    source, roles, array_names = open_input(data, roles, reading)
    questions: list[Question] = []
    while True:
        try:
            dataset, identity_questions = _read_dataset(source, roles, reading, array_names)
            if requirements.male_reference and (men := meanings.recognize_men(dataset)):
                dataset = dataset.with_options(reference={**dataset.references, **men})
            break
        except InputError as error:
            if not error.questions or error.questions[0] in questions:
                raise (InputError.from_questions(*questions) if questions else error) from None
            questions += error.questions
            assumed = error.questions[0].answers[0].options
            roles, reading = override_fields(roles, assumed), override_fields(reading, assumed)
    questions += [*identity_questions, *_ask_questions(dataset, options, requirements)]
    if questions:
        raise InputError.from_questions(*questions)
    return dataset


def _read_dataset(
    source: Source, roles: Roles, reading: ReadOptions, array_names: ArrayNames
) -> tuple[Dataset, list[Question]]:
    """Return the dataset, with `person` inferred if undeclared, and the questions on identity."""
    candidates = identity.list_key_candidates(source)
    selection = Selection(source, roles, reading, candidates.columns)
    person, questions = identity.find_identity(selection, candidates)
    if person:
        declared = replace(roles, person=person)
        selection.roles = replace(selection.roles, declared=declared, person=person)
    return Dataset(selection, array_names), questions


def _ask_questions(
    dataset: Dataset, options: TableOptions, requirements: Requirements
) -> Iterator[Question]:
    has_default_features = dataset.roles.has_groups and not dataset.roles.has_named_features
    leaks: list[Leak] = []
    if has_default_features and dataset.features:
        # Imported here, so that an audit without features does not load SciPy's sparse package.
        from evenhand._data.questions.leakage import find_leaks

        leaks = find_leaks(dataset)
    yield from meanings.ask_about_totals(dataset, options)
    yield from identity.ask_about_cluster_scope(dataset)
    yield from meanings.ask_about_blanks(dataset, options)
    leaked = [name for leak in leaks for name in leak.columns]
    yield from meanings.ask_about_codes(dataset, options, leaked)
    yield from meanings.ask_about_score_order(dataset)
    outcome = dataset.value_columns.get("outcome")
    if requirements.direction or (requirements.refusals and outcome and outcome.kind == "binary"):
        yield from meanings.ask_about_direction(dataset, options)
    if requirements.male_reference:
        yield from meanings.ask_for_reference(dataset)
    if has_default_features:
        yield from _ask_about_features(dataset, options, leaks, requirements.features_for)


def _ask_about_features(
    dataset: Dataset, options: TableOptions, leaks: Sequence[Leak], verdict: str | None
) -> Iterator[Question]:
    """Ask for named features if a `verdict` needs them, and otherwise about any `leaks`."""
    evidence = " ".join(leak.evidence for leak in leaks)
    leaked = [name for leak in leaks for name in leak.columns]
    candidates = [name for name in dataset.run_record["features"] if name not in dataset.roles.by]
    if verdict:
        usable = [name for name in candidates if name not in leaked]
        choices = f"The other columns are {list_names(candidates)}." if candidates else ""
        evidence = f"{verdict} rests only on the features that you name. {choices} {evidence}"
        answers = [Answer("all these are fair grounds", {"features": usable})] * bool(usable)
        answers.append(Answer("no other column is a fair ground", {"features": []}))
        yield Question("features", candidates, " ".join(evidence.split()), answers)
    elif leaks:
        excluded = dataset.resolve_columns(getattr(options, "exclude", None), "exclude")
        evidence += " As a feature, such a column hides any like-for-like gap."
        answers = [
            Answer("the outcome is behind that", {"exclude": [*excluded, *leaked]}),
            Answer("all the columns are fair grounds", {"features": candidates}),
        ]
        yield Question("leakage", leaked, evidence, answers)
