"""The flags. One that is not given is not passed on, so defaults live in the functions alone."""

import argparse
import difflib
import re
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass
from typing import Annotated, Any, NamedTuple

from evenhand._errors import InputError
from evenhand._options import (
    OPTIONS_BY_ANALYSIS,
    AuditOptions,
    ImpactOptions,
    Names,
    PayOptions,
    RemedyOptions,
    RunOptions,
    SensitivityOptions,
)
from evenhand._options.declaration import Option, OptionField, Options, declare_list, declare_switch
from evenhand._report.words import format_flag
from evenhand._version import __version__


@dataclass(frozen=True, kw_only=True)
class _OutputOptions(Options):
    """Output."""

    output: Annotated[Names | None, declare_list("FILE", "write a .html report, .json or .csv")] = (
        None
    )
    json: Annotated[bool, declare_switch("print the JSON document in place of the summary")] = False


@dataclass(frozen=True, kw_only=True)
class _AnalysisOutputOptions(_OutputOptions):
    """Output."""

    save_study: Annotated[str | None, Option("FILE", "write a .toml study that repeats this")] = (
        None
    )


@dataclass(frozen=True, kw_only=True)
class _DraftOptions(Options):
    """The study."""

    analysis: Annotated[str, Option("NAME", ", ".join(OPTIONS_BY_ANALYSIS))]
    output: Annotated[str | None, Option("FILE", "write a .toml file (default: print it)")] = None


@dataclass(frozen=True, kw_only=True)
class _StudyDataOptions(Options):
    """What to measure."""

    data: Annotated[str | None, Option("FILE", "another table than the study's")] = None


@dataclass(frozen=True, kw_only=True)
class _DemoOptions(RunOptions):
    """Running."""

    rows: Annotated[int, Option("N", "how many applicants to generate")] = 5000


_TABLE_HELP = "a CSV, Excel, Parquet or other table; - for standard input"
_LIST_HELP = "For several values repeat the flag, or put commas between COLUMNS, METRICS or VALUES."
_STATUS_HELP = (
    "exit status: 0 done, 2 bad input or usage, 3 a gate failed, 4 a gate is inconclusive"
)


class Command(NamedTuple):
    purpose: str
    example: str
    file: str | None
    options: Sequence[type[Options]]
    # The flags of every analysis, which replace keys of a study and so are all optional.
    takes_study_keys: bool = False

    @property
    def flags(self) -> list[OptionField]:
        fields = [field for options in self.options for field in options.list_fields()]
        for options in OPTIONS_BY_ANALYSIS.values() if self.takes_study_keys else ():
            fields += [
                field._replace(default=None) if field.default is MISSING else field
                for field in options.list_fields()
            ]
        by_name: dict[str, OptionField] = {}
        for field in fields:
            by_name.setdefault(field.name, field)
        return [field for field in by_name.values() if field.has_flag]


COMMANDS = {
    "audit": Command(
        "measure the gaps between groups in an outcome or a model",
        "hiring.csv --outcome hired --sensitive sex --output audit.html",
        _TABLE_HELP,
        [AuditOptions, _AnalysisOutputOptions],
    ),
    "impact": Command(
        "compare selection or scoring rates by impact ratio",
        "hiring.csv --decision advanced --sensitive sex,race",
        _TABLE_HELP,
        [ImpactOptions, _AnalysisOutputOptions],
    ),
    "pay": Command(
        "give the statutory pay gaps, overall and by category",
        "payroll.csv --pay hourly --bonus bonus --sensitive sex --by category",
        _TABLE_HELP,
        [PayOptions, _AnalysisOutputOptions],
    ),
    "sensitivity": Command(
        "trace how an attribute influences a prediction",
        "scored.csv --target score --sensitive sex",
        _TABLE_HELP,
        [SensitivityOptions, _AnalysisOutputOptions],
    ),
    "remedy": Command(
        "find a fairer rule for a model, or the raises that close a pay gap",
        "scored.csv --outcome repaid --prediction score --sensitive sex --limit tpr_gap=0.05",
        _TABLE_HELP,
        [RemedyOptions, _AnalysisOutputOptions],
    ),
    "init": Command(
        "draft a study: a file that says what each column of a table means",
        "payroll.xlsx --analysis pay --output study.toml",
        "a CSV, Excel, Parquet or other table",
        [_DraftOptions],
        takes_study_keys=True,
    ),
    "run": Command(
        "run a study; any flag replaces the key of its name",
        "study.toml --data payroll-2028.xlsx",
        "a study, as init or --save-study writes",
        [_StudyDataOptions, _AnalysisOutputOptions],
        takes_study_keys=True,
    ),
    "show": Command(
        "print or convert a saved result",
        "audit.json --output audit.html",
        "a result that was saved as JSON",
        [_OutputOptions],
    ),
    "demo": Command(
        "audit a generated hiring table whose truth is known",
        "",
        None,
        [_DemoOptions, _OutputOptions],
    ),
}


def parse_arguments(argv: Sequence[str] | None) -> dict[str, Any]:
    """Return the command, and its arguments in the form that the Python functions take."""
    known, unknown = _build_parser().parse_known_args(argv)
    options = vars(known)
    if unknown:
        raise _build_unknown_flag_error(unknown[0], options["command"])
    for field in COMMANDS[options["command"]].flags:
        if field.name in options and not field.option.repeats:
            options[field.name] = _get_single_value(field.name, options[field.name])
        elif field.option.negation and False in options.get(field.name, ()):
            if any(options[field.name]):
                raise InputError(
                    f"Give {format_flag(field.name)} or {format_flag('no_' + field.name)}, not "
                    "both."
                )
            options[field.name] = False if field.name == "person" else []
    if "reference" in options:
        options["reference"] = _parse_reference(options["reference"], options.get("sensitive"))
    return options | {
        name: parse(options[name]) for name, parse in _PARSERS.items() if name in options
    }


def replace_keywords(message: str) -> str:
    """Return `message` with flags in place of Python's keywords.

    >>> replace_keywords("Give date_order= as 'dmy', or leave out sheet=.")
    "Give --date-order as 'dmy', or leave out --sheet."
    >>> replace_keywords("Give explain=True or explain=False.")
    'Give --explain or --no-explain.'
    >>> replace_keywords("Name it in exclude=, or give header='none'.")
    "Name it in --exclude, or give --header 'none'."
    """
    names = "|".join({field.name for command in COMMANDS.values() for field in command.flags})
    keyword = rf"(?<= )({names})=(?:(True|False)\b|(?= |[.,:](?: |$)))"
    # Other names before a quote may be columns, in a condition that the user wrote.
    message = re.sub(r"(?<= )(where|header|rules|blanks)='", r"--\1 '", message)
    return re.sub(
        keyword, lambda match: format_flag("no_" * (match[2] == "False") + match[1]), message
    )


def _get_single_value(name: str, values: Sequence[object]) -> object:
    if len(set(values)) > 1:
        raise InputError(
            f"{format_flag(name)} is given as both {values[0]!r} and "
            f"{next(value for value in values if value != values[0])!r}. Give it once."
        )
    return values[0]


def _build_unknown_flag_error(argument: str, command: str) -> InputError:
    flags = [format_flag(field.name) for field in COMMANDS[command].flags]
    advice = "Repeat a flag for each of its values, and put quotes around a name with spaces."
    if argument.startswith("--"):
        matches = difflib.get_close_matches(argument.partition("=")[0], flags, n=1, cutoff=0.75)
        advice = f"Did you mean {matches[0]}?" if matches else f"See `evenhand {command} --help`."
    return InputError(f"{command} does not take {argument!r}. {advice}")


class _Parser(argparse.ArgumentParser):
    """Its subparsers are of this class too."""

    def __init__(self, **keywords: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **keywords)


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="evenhand",
        description="Does a table of decisions, or a model, treat groups unequally?",
        epilog="Start with `evenhand demo`, or with `evenhand init` on your own table.\n"
        f"Each command has its own --help.\n\n{_STATUS_HELP}",
    )
    parser.add_argument("--version", action="version", version=f"evenhand {__version__}")
    parsers = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )
    for name, command in COMMANDS.items():
        required = " FILE" * bool(command.file) + " --sensitive COLUMN" * (
            command.file == _TABLE_HELP
        )
        subparser = parsers.add_parser(
            name,
            help=command.purpose,
            usage=f"%(prog)s{required} [options]",
            description=f"{command.purpose.capitalize()}.",
            epilog=f"example:\n  evenhand {name} {command.example}\n\n{_LIST_HELP}\n{_STATUS_HELP}",
            argument_default=argparse.SUPPRESS,
        )
        if command.file:
            subparser.add_argument("file", metavar="FILE", help=command.file)
        sections: dict[str, argparse._ArgumentGroup] = {}
        for field in command.flags:
            if field.heading not in sections:
                sections[field.heading] = subparser.add_argument_group(field.heading)
            _add_flag(sections[field.heading], field)
    return parser


def _add_flag(section: argparse._ArgumentGroup, field: OptionField) -> None:
    """Every flag appends its values, so that a repeated one cannot pass unseen."""
    flag, help = format_flag(field.name), field.help.replace("%", "%%")
    negation = field.option.negation
    if field.is_switch and not field.option.metavar:
        section.add_argument(flag, action="append_const", const=True, help=help)
        negation = f"the opposite of {flag}" if field.default is None else None
    else:
        section.add_argument(
            flag,
            action="append",
            type=next((kind for kind in (float, int) if field.type in (kind, kind | None)), str),
            metavar=field.option.metavar,
            required=field.default is MISSING,
            help=help,
        )
    if negation:
        flag = format_flag(f"no_{field.name}")
        section.add_argument(
            flag, action="append_const", dest=field.name, const=False, help=negation
        )


def _parse_reference(texts: Sequence[str], sensitive: Sequence[str] | None) -> str | dict[str, str]:
    """A group may have "=" in its name, so only a sensitive column's name counts as a prefix. A
    study has its own `sensitive`, and any word before the sign is then taken for a column."""
    sensitive = sensitive or [
        match[0] for text in texts if (match := re.match(r"\w[^=<>]*(?==)", text))
    ]
    named = {
        column: text[len(column) + 1 :]
        for text in texts
        for column in (*sensitive, *",".join(sensitive).split(","))
        if text.lower().startswith(f"{column.lower()}=")
    }
    if len(named) == len(texts):
        return named
    if len(texts) == 1:
        return texts[0]
    raise InputError(
        "Give --reference once for each sensitive column at most, and name the column, as in "
        "--reference sex=Female."
    )


def _parse_cuts(texts: Sequence[str]) -> list[str] | dict[str, list[str]]:
    cuts: dict[str, list[str]] = {}
    for text in texts:
        column, _, points = text.rpartition("=")
        cuts.setdefault(column, []).extend(points.split(","))
    if "" in cuts and len(cuts) > 1:
        raise InputError("Name the column in every --cuts, as in --cuts age=40.")
    return cuts.get("", cuts)


def _parse_feature_groups(texts: Sequence[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for text in texts:
        name, _, columns = text.partition("=")
        if not name or not columns:
            raise InputError(
                f"--feature-groups is {text!r}. Give a name and its columns, as in family=wed,kids."
            )
        groups.setdefault(name, []).extend(columns.split(","))
    return groups


def _parse_values_by_column(texts: Sequence[str]) -> list[object]:
    """An empty value declares that there is none.

    >>> _parse_values_by_column(["-99", "age=8888", "score=", ""])
    ['-99', {'age': ['8888']}, {'score': []}]
    """
    matches = ((text, re.fullmatch(r"(\w[^=]*)=(.*)", text)) for text in filter(None, texts))
    return [
        {match[1]: list(filter(None, [match[2]]))} if match else text for text, match in matches
    ]


def _parse_labels(texts: Sequence[str]) -> dict[str, dict[str, str]]:
    labels: dict[str, dict[str, str]] = {}
    for text in texts:
        subject, _, shown = text.rpartition("=")
        column, _, value = subject.partition(":")
        if not column or not shown:
            raise InputError(
                f"--labels is {text!r}. Give SEX=Sex for a column, or SEX:2=Women for a value."
            )
        labels.setdefault(column, {})[value or column] = shown
    return labels


def _parse_limits(texts: Sequence[str]) -> list[str]:
    return re.split(r",\s*(?=[a-z])", ",".join(texts))


def _parse_about(texts: Sequence[str]) -> dict[str, str]:
    about: dict[str, str] = {}
    for text in texts:
        name, _, value = text.partition("=")
        if not name or not value or name in about:
            raise InputError(
                f"--about is {text!r}. Give each name once, with its text, as in title='Pay study'."
            )
        about[name] = value
    return about


def _parse_membership(texts: Sequence[str]) -> dict[str, str]:
    """A group's name may hold a comma, so one parts two pairs only after a column."""
    pairs = [pair for text in texts for pair in re.findall(r"(.+?)=(.+?)(?:,(?=.*=)|$)", text)]
    columns = {group.strip(): column.strip() for group, column in pairs}
    if len(columns) < max(len(pairs), len(texts)):
        raise InputError("Give --membership each group once, with its column: Black=p_black.")
    return columns


# Commas between columns or values are left to the table, which knows if one is part of a name.
def _unwrap_single(texts: Sequence[str]) -> object:
    return texts[0] if len(texts) == 1 and not isinstance(texts, str) else texts


_PARSERS: dict[str, Callable[[Sequence[str]], object]] = {
    "about": _parse_about,
    "cuts": _parse_cuts,
    "labels": _parse_labels,
    "missing": _parse_values_by_column,
    "unknown": _parse_values_by_column,
    "cluster": _unwrap_single,
    "prediction_positive": _unwrap_single,
    "membership": _parse_membership,
    "feature_groups": _parse_feature_groups,
    "metrics": lambda texts: re.split(r"\s*,\s*", ",".join(texts)),
    "decision": _unwrap_single,
    "gate": _parse_limits,
    "limit": _parse_limits,
    "positive": _unwrap_single,
    "prediction": _unwrap_single,
}
