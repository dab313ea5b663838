"""The result that users get: a document that can show and save itself."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from evenhand._errors import InputError
from evenhand._results.document import ResultDocument

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Result(ResultDocument):
    """What an analysis found. Printing it gives the findings in words, and then the main tables.

    Attributes:
        rows: one for each estimate.
        notes: what a reader should know of how the figures were made.
        run: the input, options and version that reproduce the result.
        details: everything that is no estimate, as `evenhand.details` declares it.
        people: a row for each person, if that was asked for. Only `save_people` writes it.
        rule: the classifier that `remedy` found for a model.
    """

    def plot(self, section: str | None = None) -> Figure:
        """Return the report's figures in matplotlib: all, or one `section`, such as "gaps"."""
        from evenhand._report.figures import plot_result

        return plot_result(self, section)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .html report, the .json document or a .csv table, never over the input."""
        from evenhand._report.files import save_result

        save_result(self, Path(path))

    def save_people(self, path: str | os.PathLike[str]) -> None:
        """Write `people` as .csv or .xlsx, never over the input."""
        from evenhand._report.files import save_people

        save_people(self, Path(path))

    def save_study(self, path: str | os.PathLike[str]) -> None:
        """Write the .toml study that repeats this run, for `run_study`."""
        from evenhand._report.files import save_study

        save_study(self, Path(path), {})

    def __repr__(self) -> str:
        from evenhand._report.terminal import render_notes, render_summary

        return f"{render_summary(self)}\n\n{render_notes(self)}".rstrip()

    def _repr_html_(self) -> str:
        from evenhand._report.html import render_notebook

        return render_notebook(self)


def load(path: str | os.PathLike[str]) -> Result:
    """Reopen a result that this or an earlier release saved as JSON.

    Args:
        path: a file that `Result.save`, `--output` or `--json` wrote.

    Returns:
        The result, without `people` or `rule`.

    Raises:
        InputError: if the file cannot be read, is damaged, or needs a later release.

    Example:
        >>> load("audit.json").save("audit.html")  # doctest: +SKIP
    """
    try:
        return Result.from_dict(json.loads(Path(path).expanduser().read_bytes()))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except InputError:
        raise
    # A migration runs before validation, and so can meet values of any type.
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path} is not an Evenhand result, or it is damaged ({error}). Give a file written by "
            "--json, --output FILE.json or Result.save."
        ) from error
