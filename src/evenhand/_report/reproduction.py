"""A run's options as the command, the Python call or the study file that repeats it."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from evenhand._errors import InputError
from evenhand._options import OPTIONS_BY_ANALYSIS
from evenhand._phrasing import STANDARD_INPUT
from evenhand._report.words import format_flag

Options = Mapping[str, object]

_DECLARATIONS = {
    d.name: d for options in OPTIONS_BY_ANALYSIS.values() for d in options.list_fields()
}
# These options change no number.
_COSMETIC_OPTIONS = "jobs", "scheduler", "people", "about"
# Characters that no shell reads specially, and those that some shell does within double quotes.
_PLAIN_WORD, _EXPANDED = re.compile(r"[\w./:=+-]+"), re.compile(r"""["$`!\\]|%.*%""")


def _list_stated_options(options: Options, omitted: tuple[str, ...]) -> Options:
    """Return `level`, `seed`, and the `options` that differ from their defaults."""
    return {
        name: value
        for name, value in options.items()
        if name not in omitted
        if name not in _DECLARATIONS
        or name in ("level", "seed")
        or value != _DECLARATIONS[name].default
    }


def _needs_python(name: str) -> bool:
    """Return whether the option `name`, such as an estimator, has no flag and no key in a study."""
    return name in _DECLARATIONS and not _DECLARATIONS[name].has_flag


def format_reproduction(run: Mapping[str, Any]) -> str:
    """Return the command that repeats `run`, or the Python call if no command can."""
    options = _list_stated_options(run["options"], _COSMETIC_OPTIONS)
    if not run["input"].get("sha256") or any(map(_needs_python, options)):
        arguments = (f"{k}={v if _needs_python(k) else repr(v)}" for k, v in options.items())
        return f"evenhand.{run['analysis']}({', '.join(['data', *arguments])})"
    file = "-" if run["input"]["name"] == STANDARD_INPUT else run["input"]["name"]
    if not (study := run.get("study")):
        return format_command(run["analysis"], file, options)
    values = run["options"] | {"data": file}
    names = (name for name in study["overrides"] if name not in _COSMETIC_OPTIONS)
    overrides = {name: values[name] for name in names if values.get(name) is not None}
    return format_command("run", study["name"], overrides)


def format_command(command: str, file: str, options: Options) -> str:
    """Return a command that POSIX shells, cmd.exe and PowerShell all read alike, where one exists.

    >>> options = {"sensitive": ["sex", "age"], "cuts": {"age": [40, 55]}}
    >>> print(format_command("audit", "a b.csv", options))
    evenhand audit "a b.csv" --sensitive sex --sensitive age --cuts "age=40,55"
    """
    return f"evenhand {command} {_quote_word(file)} {format_flags(options)}".rstrip()


def format_flags(options: Options) -> str:
    return " ".join(_quote_word(word) for pair in options.items() for word in _list_words(*pair))


def _quote_word(word: str) -> str:
    if _PLAIN_WORD.fullmatch(word):
        return word
    return shlex.quote(word) if _EXPANDED.search(word) else f'"{word}"'


def _list_words(name: str, value: object) -> Iterator[str]:
    """Yield the unquoted command-line words that give the option `name` its `value`."""
    flag, declared = format_flag(name), _DECLARATIONS.get(name)
    if declared and (declared.is_switch or (declared.option.negation and value in (False, []))):
        yield flag if value else format_flag(f"no_{name}")
        return
    texts = _list_values(value, name) or [""]
    for text in texts if declared and declared.option.repeats else [",".join(texts)]:
        yield from [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def _list_values(value: object, name: str) -> list[str]:
    if isinstance(value, list | tuple):
        return [text for item in value for text in _list_values(item, name)]
    if not isinstance(value, Mapping):
        return [str(value)]
    texts = []
    for key, item in value.items():
        item_texts = _list_values(item, name)
        if isinstance(item, Mapping):
            texts += [f"{key}:{text}" for text in item_texts]
        elif name in ("missing", "unknown"):
            texts += [f"{key}={text}" for text in item_texts or [""]]
        else:
            texts.append(f"{key}={','.join(item_texts)}")
    return texts


def format_value(value: object) -> str:
    """Return `value` as one line of TOML.

    >>> print(format_value({"age": [8888], "pay grade": "A"}))
    {age = [8888], "pay grade" = "A"}
    """
    import tomlkit

    if isinstance(value, Mapping):
        return "{" + ", ".join(format_entry(str(key), item) for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_value, value))}]"
    return str(tomlkit.item(value).as_string())


def format_entry(key: str, value: object) -> str:
    import tomlkit

    return f"{tomlkit.key(key).as_string()} = {format_value(value)}"


def format_entries(options: Options, separator: str = "\n") -> str:
    return separator.join(format_entry(key, value) for key, value in options.items())


def format_relative_path(path: str | os.PathLike[str], directory: Path) -> str:
    """Return `path` relative to `directory`, with the forward slashes that every system reads."""
    absolute = os.path.abspath(os.path.expanduser(path))
    is_same_drive = PurePath(absolute).drive == directory.absolute().drive
    return PurePath(os.path.relpath(absolute, directory) if is_same_drive else absolute).as_posix()


def format_study(run: Mapping[str, Any], directory: Path, files: Mapping[str, Any]) -> str:
    """Return the study that repeats `run`, to be saved in `directory`.

    `files` has any `output` paths, and that of `people`.

    Raises:
        InputError: if the run read no file, or had an option that only Python can give.
    """
    source = run.get("input") or {}
    options = _list_stated_options(run.get("options", {}), ("jobs", "scheduler"))
    has_file = source.get("sha256") and source.get("path", "") is not None
    if not has_file or any(map(_needs_python, options)):
        raise InputError(
            "A study names a file and holds no estimator, and this run had a frame, piped input or "
            "an estimator. Save the table, and run the analysis on that file."
        )
    data = format_relative_path(source["path"], directory) if "path" in source else source["name"]
    entries = {"analysis": run["analysis"], "data": data}
    if outputs := files.get("output"):
        entries["output"] = [format_relative_path(path, directory) for path in outputs]
    entries.update(options)
    if people_path := files.get("people"):
        entries["people"] = format_relative_path(people_path, directory)
    return format_entries(entries) + "\n"
