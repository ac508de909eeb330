"""What all settings share: strict parsing, layering, and TOML in and out."""

import inspect
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar, get_args

import tomli_w
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from tradesim.errors import InputError, suggest
from tradesim.usercode import Code


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _exponent(cls, value: Any, about: ValidationInfo) -> Any:
        """A count may be written as 1e4."""
        if cls.model_fields[str(about.field_name)].annotation in (int, int | None) and isinstance(value, str):
            with suppress(ValueError):
                return float(value) if "e" in value.lower() else value
        return value

    @field_validator("*", mode="before")
    @classmethod
    def _no_boolean_for_a_number(cls, value: Any, about: ValidationInfo) -> Any:
        """Pydantic would read True as 1."""
        if _holds_boolean(value) and not _takes_boolean(cls.model_fields[str(about.field_name)].annotation):
            raise ValueError("this setting is not a switch, so it does not take true or false")
        return value

    @classmethod
    def overriding(cls, stored: Mapping[str, Any], *changes: Mapping[str, Any]) -> dict[str, Any]:
        """Return settings that tradesim stored, with the user's changes laid over them."""
        return merge(stored, *changes)

    @classmethod
    def parse(cls, *layers: Mapping[str, Any]) -> Self:
        """Build from layers of names and values; later layers win. `a.b` and `{"a": {"b": ...}}` are the same."""
        try:
            return cls.model_validate(merge(*layers))
        except ValidationError as error:
            raise InputError(" ".join(cls._explain(problem) for problem in error.errors()[:3])) from None

    @classmethod
    def take(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Remove this class's settings from `given`, and return them."""
        return {name: given.pop(name) for name in list(given) if name.partition(".")[0] in cls.model_fields}

    @classmethod
    def leaves(cls, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
        """Every setting, by its dotted name. Those in groups come last."""
        grouped: list[tuple[str, FieldInfo]] = []
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
                grouped += field.annotation.leaves(f"{prefix}{name}.")
            else:
                yield prefix + name, field
        yield from grouped

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        name = ".".join(part for part in problem["loc"] if isinstance(part, str))
        if problem["type"] == "extra_forbidden":
            if isinstance(problem["input"], dict) and problem["input"]:
                name += f".{next(iter(problem['input']))}"
            known = [leaf for leaf, _ in cls.leaves()]
            hint = suggest(name, known) or suggest(problem["loc"][-1], known)
            return f"Unknown setting {name!r}.{hint or ' docs/settings.md says which settings each command takes.'}"
        reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
        reason += "" if reason.endswith("?") else "."
        if not name or isinstance(problem["input"], dict):
            return reason
        field = dict(cls.leaves()).get(name)
        meaning = f" ({field.description})" if field and field.description and problem["type"] != "value_error" else ""
        return f"Bad setting {name} = {problem['input']!r}: {reason[0].lower()}{reason[1:]}{meaning}"

    def lookup(self, dotted_name: str) -> Any:
        return reduce(getattr, dotted_name.split("."), self)

    def plain(self) -> dict[str, Any]:
        """As JSON and TOML hold it. A setting that is off (None) is left out, since TOML has no null."""
        code = {name: value for name, value in self if isinstance(value, Code)}  # text that still knows its function
        return self.model_dump(mode="json", exclude_none=True) | code

    def toml(self) -> str:
        return tomli_w.dumps(self.plain())


def _holds_boolean(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_boolean, value))
    return isinstance(value, bool) or str(getattr(value, "dtype", "")) in ("bool", "torch.bool")


def _takes_boolean(annotation: Any) -> bool:
    return annotation is bool or isinstance(annotation, bool) or any(map(_takes_boolean, get_args(annotation)))


Function = TypeVar("Function", bound=Callable[..., Any])


def shows_settings(settings: type[Settings]) -> Callable[[Function], Function]:
    """Lists what its `**settings` takes in a function's signature, for `help` and for a notebook's completion."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, rest = signature.parameters.values()
        more = [
            inspect.Parameter(
                name, rest.KEYWORD_ONLY, default=None if isinstance(field.default, Settings) else field.default
            )
            for name, field in settings.model_fields.items()
            if name not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=[*own, *more, rest])  # type: ignore[attr-defined]
        return function

    return decorate


def _listed(value: Any) -> Any:
    if not isinstance(value, str | int) or isinstance(value, bool):
        return value
    return [part.strip(" '\"") for part in str(value).strip("[]() ").split(",") if part.strip()]


def _as_text(value: Any) -> Any:
    return value.isoformat() if isinstance(value, date) else None if value is None else str(value)


Item = TypeVar("Item")
Several = Annotated[tuple[Item, ...], BeforeValidator(_listed)]  # also as text: 64,64
Date = Annotated[str | None, BeforeValidator(_as_text)]  # TOML and Python have types of their own for one


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            head, dot, rest = name.partition(".")
            if dot:
                # Only the last dot of the rest splits, so that a symbol may hold dots: per_symbol.BRK.B.fee_bps.
                middle, dot, last = rest.rpartition(".")
                value = {middle: {last: value}} if dot else {last: value}
            merged[head] = _overlay(merged.get(head), value)
    return merged


def _overlay(old: Any, new: Any) -> Any:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{name: _overlay(old.get(name), value) for name, value in new.items()}}
    return new


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
