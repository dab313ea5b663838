"""How an option is declared, and how a class of options becomes a function's keywords."""

import difflib
import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import MISSING, dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar, cast, get_args

from evenhand._errors import InputError

Keywords = ParamSpec("Keywords")
OptionsT = TypeVar("OptionsT", bound="Options")
ResultT = TypeVar("ResultT", covariant=True)


class Constraint(NamedTuple):
    """A test of an option's value, and the `advice` that follows the value in its error."""

    is_met: Callable[[object], bool]
    advice: str


class Option(NamedTuple):
    """How an option appears on the command line, and what its value must satisfy.

    Attributes:
        metavar: the name of the flag's value. An option of Python only has none, and nor has a
            switch, unless its flag names the file that receives what it switches on.
        repeats: whether the flag may be given several times.
        negation: the help of a further flag --no-NAME, for an option that takes a list.
    """

    metavar: str | None
    help: str
    constraint: Constraint | None = None
    repeats: bool = False
    negation: str | None = None


def require_fraction(example: float, meaning: str = "a number between 0 and 1") -> Constraint:
    return Constraint(
        lambda value: isinstance(value, Real) and 0 < float(value) < 1,
        f"Give {meaning}, such as {example}.",
    )


def require_integer(minimum: int, maximum: float = math.inf, advice: str = "") -> Constraint:
    bounds = f" from {minimum} to {maximum}" if maximum < math.inf else f", {minimum} or more"
    return Constraint(
        lambda value: isinstance(value, Integral) and minimum <= int(value) <= maximum,
        f"Give a whole number{bounds}{advice}.",
    )


def require_choice(*choices: str) -> Constraint:
    return Constraint(lambda value: value in choices, f"Choose from: {', '.join(choices)}.")


def declare_list(metavar: str, help: str) -> Option:
    return Option(metavar, help, repeats=True)


def declare_switch(help: str) -> Option:
    return Option(None, help, Constraint(lambda v: v in (True, False), "Give True or False."))


FINITE = Constraint(lambda v: isinstance(v, Real) and math.isfinite(v), "Give a number.")


class OptionField(NamedTuple):
    """A field of a class of options. `heading` is its section of the command's help."""

    name: str
    type: object
    default: object
    option: Option
    heading: str

    @property
    def is_switch(self) -> bool:
        return self.type in (bool, bool | None)

    @property
    def has_flag(self) -> bool:
        return self.is_switch or self.option.metavar is not None

    @property
    def help(self) -> str:
        has_default = self.default not in (None, MISSING) and not self.is_switch
        suffix = f" (default: {self.default})" if has_default and self.option.metavar else ""
        return self.option.help + suffix


@dataclass(frozen=True, kw_only=True)
class Options:
    """Options that meet their constraints. A subclass's first line heads its part of the help."""

    def __post_init__(self) -> None:
        for field in self.list_fields():
            value, constraint = getattr(self, field.name), field.option.constraint
            is_omitted = value is None and field.default is None
            if constraint and not is_omitted and not constraint.is_met(value):
                message = f"{field.name} is {value!r}. {constraint.advice}"
                raise InputError(message, option=field.name)

    @classmethod
    @functools.cache
    def list_fields(cls) -> tuple[OptionField, ...]:
        """Return the fields in the order of the help: the required, the class's own, the rest."""
        fields = []
        for owner in cls.__mro__:
            heading = (owner.__doc__ or "").partition(".")[0].lower()
            for name, hint in inspect.get_annotations(owner).items():
                value_type, option = get_args(hint)
                default = getattr(owner, name, MISSING)
                fields.append(OptionField(name, value_type, default, option, heading))
        return tuple(sorted(fields, key=lambda field: field.default is not MISSING))

    def as_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in self.list_fields()}


class PublicFunction(Protocol[Keywords, ResultT]):
    def __call__(
        self, data: object = None, *args: Keywords.args, **options: Keywords.kwargs
    ) -> ResultT: ...


def expand_options(
    options_class: Callable[Keywords, OptionsT],
) -> Callable[[Callable[[object, OptionsT], ResultT]], PublicFunction[Keywords, ResultT]]:
    """Turn `function(data, options)` into `function(data, *, keyword=...)`.

    The keywords also enter its signature, and its docstring before "Returns:".
    """
    fields = cast(type[Options], options_class).list_fields()
    names = [field.name for field in fields]

    def decorate(
        function: Callable[[object, OptionsT], ResultT],
    ) -> PublicFunction[Keywords, ResultT]:
        @functools.wraps(function)
        def call(data: object = None, **keywords: object) -> ResultT:
            for name in keywords.keys() - names:
                advice = suggest_name(name, names) or f"See help({function.__name__})."
                raise InputError(f"There is no argument {name!r}. {advice}", option=name)
            return function(data, cast(Callable[..., OptionsT], options_class)(**keywords))

        signature = inspect.signature(function)
        data = signature.parameters["data"].replace(default=None)
        parameters = [data, *map(_build_parameter, fields)]
        vars(call)["__signature__"] = signature.replace(parameters=parameters)
        arguments = [
            "Args:",
            "data: a path, or a pandas, polars or Arrow table; or none, with arrays for names",
            *(f"{field.name}: {field.help}" for field in fields),
        ]
        section = "\n    ".join(arguments) + "\n\nReturns:"
        call.__doc__ = (inspect.getdoc(function) or "").replace("Returns:", section, 1)
        return cast(PublicFunction[Keywords, ResultT], call)

    return decorate


def suggest_name(name: str, names: list[str]) -> str | None:
    """Return a sentence that offers the one of `names` nearest to a mistyped `name`, if any is."""
    matches = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {matches[0]!r}?" if matches else None


def _build_parameter(field: OptionField) -> inspect.Parameter:
    default = inspect.Parameter.empty if field.default is MISSING else field.default
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(field.name, kind, default=default, annotation=field.type)
