"""The base class of all settings, with strict parsing, layering, and conversion to and from TOML."""

import inspect
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar, get_args

import tomli_w
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic.fields import FieldInfo

from tradesim.errors import InputError, format_list, suggest
from tradesim.usercode import Code

MAX_ERRORS_SHOWN = 3


class Settings(BaseModel):
    """An immutable group of settings. Unknown names and bad values are refused with a message for the user."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _allow_exponent(cls, value: Any, info: ValidationInfo) -> Any:
        """Let a whole-number setting be written with an exponent, such as 1e4."""
        if cls.model_fields[str(info.field_name)].annotation in (int, int | None) and isinstance(value, str):
            with suppress(ValueError):
                return float(value) if "e" in value.lower() else value
        return value

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_boolean_for_number(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuse True or False for a setting that is not a switch, since Pydantic would read them as 1 and 0."""
        if _holds_boolean(value) and not _takes_boolean(cls.model_fields[str(info.field_name)].annotation):
            raise ValueError("this setting is not a switch, so it does not take true or false")
        return value

    @classmethod
    def overriding(cls, stored: Mapping[str, Any], *changes: Mapping[str, Any]) -> dict[str, Any]:
        """Return a dict of the `stored` settings, such as a saved run's, with the user's `changes` overriding them."""
        return merge(stored, *changes)

    @classmethod
    def parse(cls, *layers: Mapping[str, Any]) -> Self:
        """Build and check the settings from layers of names and values, in which later layers win.

        The name `a.b` and the nested `{"a": {"b": ...}}` mean the same.
        """
        try:
            return cls.model_validate(merge(*layers))
        except ValidationError as error:
            problems = error.errors()[:MAX_ERRORS_SHOWN]
            raise InputError(" ".join(map(cls._explain, problems))) from None

    @classmethod
    def take(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Pop the entries of the dict `given` that name this class's settings, and return them as a new dict."""
        return {name: given.pop(name) for name in list(given) if name.partition(".")[0] in cls.model_fields}

    @classmethod
    def leaves(cls, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
        """Yield the dotted name and the field of every setting. Those in nested groups come last."""
        grouped: list[tuple[str, FieldInfo]] = []
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
                grouped += field.annotation.leaves(f"{prefix}{name}.")
            else:
                yield prefix + name, field
        yield from grouped

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        """Turn one of Pydantic's validation errors into a sentence for the user."""
        name = ".".join(part for part in problem["loc"] if isinstance(part, str))
        value = problem["input"]
        known = [leaf for leaf, _ in cls.leaves()]
        if members := [leaf for leaf in known if leaf.startswith(f"{name}.") and problem["type"] == "model_type"]:
            return f"Bad setting {name} = {value!r}: it is a group of settings. Set one of {format_list(members)}."
        if problem["type"] == "extra_forbidden":
            if isinstance(value, dict) and value:
                name += f".{next(iter(value))}"
            hint = suggest(name, known) or suggest(problem["loc"][-1], known)
            return f"Unknown setting {name!r}.{hint or ' docs/reference/settings.md lists the settings.'}"

        reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
        if not reason.endswith("?"):
            reason += "."
        is_our_message = problem["type"] == "value_error"
        if not name or (isinstance(value, dict) and is_our_message):
            return reason
        given = name if isinstance(value, dict) else f"{name} = {value!r}"
        message = f"Bad setting {given}: {reason[0].lower()}{reason[1:]}"
        field = dict(cls.leaves()).get(name)
        if field and field.description and not is_our_message:
            message += f" ({field.description})"
        return message

    def lookup(self, dotted_name: str) -> Any:
        """Return the value of a setting by its name, such as `reward.pnl`."""
        return reduce(getattr, dotted_name.split("."), self)

    def plain(self) -> dict[str, Any]:
        """Return the settings as a dict for JSON or TOML. Those that are None are left out, since TOML has no null."""
        # A `Code` is text already, and dumping it would lose the function that it holds.
        code = {name: value for name, value in self if isinstance(value, Code)}
        return self.model_dump(mode="json", exclude_none=True) | code

    def toml(self) -> str:
        """Return the settings as the text of a TOML file."""
        return tomli_w.dumps(self.plain())


def _holds_boolean(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_boolean, value))
    return isinstance(value, bool) or str(getattr(value, "dtype", "")) in ("bool", "torch.bool")


def _takes_boolean(annotation: Any) -> bool:
    return annotation is bool or isinstance(annotation, bool) or any(map(_takes_boolean, get_args(annotation)))


Function = TypeVar("Function", bound=Callable[..., Any])


def shows_settings(settings: type[Settings]) -> Callable[[Function], Function]:
    """Return a decorator that adds these settings to a function's signature, for `help` and notebooks' completion."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *parameters, keywords = signature.parameters.values()
        for name, field in settings.model_fields.items():
            if name not in signature.parameters:
                default = None if isinstance(field.default, Settings) else field.default
                parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
        function.__signature__ = signature.replace(parameters=[*parameters, keywords])  # type: ignore[attr-defined]
        return function

    return decorate


def _split_at_commas(value: Any) -> Any:
    """Turn text such as "64,64", or a lone number, into a list. Anything else is left as it is."""
    if not isinstance(value, str | int) or isinstance(value, bool):
        return value
    parts = str(value).strip("[]() ").split(",")
    return [part.strip(" '\"") for part in parts if part.strip()]


def _date_as_text(value: Any) -> str | None:
    """Return a date or a time as ISO 8601 text, so that it is the same setting however it was given."""
    if value is None:
        return None
    return re.sub(r"^(\d{4}-\d\d-\d\d) (?=\d\d:)", r"\1T", str(value))


def parse_table(given: Any) -> str | None:
    """Return a setting that holds a table as text: a file's absolute path, or a `Code` for a table in memory.

    That `Code` reads DataFrame#HASH, and keeps the table as its `value`. The hash covers all that the table holds, so
    resumed work can tell whether it was given the same one.
    """
    if given is None or Code.stored(given):
        return Code.stored(given)
    if isinstance(given, str | os.PathLike):
        return str(Path(given).expanduser().absolute())

    import pandas as pd
    import pyarrow

    if isinstance(given, pd.DataFrame | pd.Series):
        frame = pd.DataFrame(given)
    elif hasattr(given, "__arrow_c_stream__") and hasattr(given, "schema"):
        frame = pyarrow.table(given).to_pandas()
    else:
        raise ValueError("give the path of a file, or a DataFrame")
    return Code.of(given, (list(map(str, frame.columns)), pd.util.hash_pandas_object(frame).to_numpy()))


Item = TypeVar("Item")
Several = Annotated[tuple[Item, ...], BeforeValidator(_split_at_commas)]  # a tuple, which may be written as 64,64
Date = Annotated[str | None, BeforeValidator(_date_as_text)]
Table = Annotated[str | None, PlainValidator(parse_table)]  # a file's path, or a DataFrame


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge layers of settings into one nested dict, in which later layers win. A name `a.b` sets `b` in group `a`."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            group, dot, rest = name.partition(".")
            if dot:
                # Only the last dot of the rest splits, so that a symbol may hold dots: per_symbol.BRK.B.fee_bps.
                symbol, dot, setting = rest.rpartition(".")
                value = {symbol: {setting: value}} if dot else {setting: value}
            merged[group] = _overlay(merged.get(group), value)
    return merged


def _overlay(old: Any, new: Any) -> Any:
    """Return the new value. If both are mappings, it is merged into the old one, at every depth."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{name: _overlay(old.get(name), value) for name, value in new.items()}}
    return new


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file of settings, or raise an `InputError` that says why it cannot be read."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
