"""Does a table of decisions, or a model, treat groups unequally?"""

from importlib import import_module
from typing import TYPE_CHECKING

from evenhand._errors import ConvergenceError, InputError, Question
from evenhand._version import __version__

if TYPE_CHECKING:
    from evenhand import simulate
    from evenhand._analyses.rules.storage import load_rule, migrate_rule
    from evenhand._api import audit, impact, pay, remedy, sensitivity
    from evenhand._result import Result, load
    from evenhand._study import run_study
    from evenhand._study.draft import draft_study

__all__ = [
    "ConvergenceError",
    "InputError",
    "Question",
    "Result",
    "__version__",
    "audit",
    "draft_study",
    "impact",
    "load",
    "load_rule",
    "migrate_rule",
    "pay",
    "remedy",
    "run_study",
    "sensitivity",
    "simulate",
]

# Loaded on first use, so that `evenhand --help` does not wait for the numerical libraries.
_MODULE_BY_NAME = {
    "audit": "evenhand._api",
    "impact": "evenhand._api",
    "remedy": "evenhand._api",
    "sensitivity": "evenhand._api",
    "pay": "evenhand._api",
    "draft_study": "evenhand._study.draft",
    "run_study": "evenhand._study",
    "load_rule": "evenhand._analyses.rules.storage",
    "migrate_rule": "evenhand._analyses.rules.storage",
    "Result": "evenhand._result",
    "load": "evenhand._result",
}


def __getattr__(name: str) -> object:
    if name == "simulate":
        return import_module("evenhand.simulate")
    if name in _MODULE_BY_NAME:
        return getattr(import_module(_MODULE_BY_NAME[name]), name)
    raise AttributeError(f"module 'evenhand' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
