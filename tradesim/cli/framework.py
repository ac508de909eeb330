"""What every command shares: a flag for each setting, `--config`, `--set`, `--json`, notices and exit statuses."""

import atexit
import gc
import inspect
import io
import json
import re
import sys
import tomllib
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from tradesim.config import Settings, merge, read_toml
from tradesim.errors import InputError, Notice, notify
from tradesim.runs import MANIFEST
from tradesim.usercode import Code, load_function

Result = dict[str, Any]
Bars = Annotated[str, typer.Argument(metavar="BARS", help="A file, folder or glob of bars.", show_default=False)]
OptionalBars = Annotated[
    str | None, typer.Argument(metavar="BARS", help="A file, folder or glob; default: the sample.")
]


def new_app(help_text: str) -> typer.Typer:
    # Plain help: rich's would double the time that --help takes, and would read [text] in it as markup.
    return typer.Typer(help=help_text, rich_markup_mode=None, add_completion=False, pretty_exceptions_enable=False)


def command(
    show: Callable[[Result], None], settings: type[Settings] | None = None, without: Collection[str] = ()
) -> Callable[[Callable[..., Result]], Callable[..., None]]:
    """Make a command of a function that returns its result. `show` prints that for people.

    With `settings`, the function's first parameter takes those that the user gave, flags over `--set` over `--config`.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., None]:
        parameters = list(inspect.signature(function).parameters.values())[1 if settings else 0 :]
        flags = [flag for flag in _flags(settings) if flag.name not in without] if settings else []

        def run(as_json: bool, config: Path | None = None, changes: list[str] | None = None, **values: Any) -> None:
            flagged = {flag.name: value for flag in flags if (value := values.pop(flag.name)) is not None}
            of_a_run = config is not None and (config.parent / MANIFEST).exists()
            layered = settings.overriding if settings and of_a_run else merge
            given = [layered(read_toml(config) if config else {}, *map(_change, changes or ()), flagged)]
            if isinstance(named := given[0].get("reward_fn"), str) and not Code.stored(named):
                if config and of_a_run and read_toml(config).get("reward_fn") == named:
                    raise InputError(f"{config} is a run's, so the code that it names is not run. Give --reward-fn.")
                given[0]["reward_fn"] = load_function(named)
            with _notices() as notices:
                if config and values.get("bars", "") is None and not values.get("resume"):
                    notify(f"No BARS were given, and {config} holds settings only, so none of your own bars are used.")
                result = function(*given[: bool(settings)], **values)
            if as_json:
                print(json.dumps(result | {"notices": notices}, allow_nan=False))
            else:
                show(result)

        shared = [_parameter("as_json", bool, False, "--json", help="Print one JSON object and nothing else.")]
        if settings:
            shared += [
                _parameter("config", Path | None, None, metavar="FILE", help="Settings in TOML; flags beat it."),
                _parameter("changes", list[str] | None, None, "--set", metavar="NAME=VALUE", help="Any setting."),
            ]
        run.__signature__ = inspect.Signature([*parameters, *shared, *flags])  # type: ignore[attr-defined]
        run.__annotations__, run.__doc__ = {}, function.__doc__
        return run

    return decorate


def main(app: typer.Typer) -> None:
    # Collecting garbage among the libraries' objects, as they load and again at exit, takes a fifth of a short command.
    gc.set_threshold(300_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # as stderr does with what the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="tradesim", standalone_mode=False))
    except InputError as error:
        _fail(str(error), 2)
    except Stopped as stop:
        _fail(str(stop), stop.status)
    except Exception as error:
        # torch raises a RuntimeError, on either device.
        if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
            _fail("Out of memory. Use fewer bars, fewer envs or a smaller window.", 2)
        if not hasattr(error, "format_message"):  # the argument parser's errors have it
            raise
        _fail(f"{error.format_message()} See --help.", 2)


class Stopped(Exception):
    """Carries an interruption past the argument parser, which would swallow its message."""

    def __init__(self, interruption: KeyboardInterrupt) -> None:
        super().__init__(str(interruption) or "Interrupted.")
        self.status = getattr(interruption, "exit_status", 130)


def _fail(message: str, status: int) -> None:
    if "--json" in sys.argv:
        print(json.dumps({"error": message}))
    print(printable(f"Error: {message}" if status == 2 else message), file=sys.stderr)
    sys.exit(status)


def printable(text: str) -> str:
    """Symbols and file names must not be able to send control codes to the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)


@contextmanager
def _notices() -> Iterator[list[str]]:
    said: list[str] = []
    otherwise = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *rest: Any, **more: Any) -> None:
        if not issubclass(category, Notice):
            otherwise(message, category, *rest, **more)
        elif str(message) not in said:
            said.append(str(message))
            print(printable(f"Notice: {message}"), file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("always", Notice)
        warnings.showwarning = show
        try:
            yield said
        except KeyboardInterrupt as interruption:
            raise Stopped(interruption) from None


def _parameter(name: str, kind: Any, default: Any, *spellings: str, **option: Any) -> inspect.Parameter:
    annotation = Annotated[kind, typer.Option(*spellings, show_default=False, **option)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _flags(settings: type[Settings]) -> Iterator[inspect.Parameter]:
    """Values stay text here, so that Python, TOML and flags are all checked by the same code."""
    # A command's own settings come before those that it inherits.
    own_first = [name for base in settings.__mro__ for name in inspect.get_annotations(base)]
    for name, field in sorted(settings.leaves(), key=lambda leaf: own_first.index(leaf[0].partition(".")[0])):
        if "." in name or isinstance(field.default, dict):
            continue
        default = (
            ",".join(f"{value:g}" for value in field.default) if isinstance(field.default, tuple) else field.default
        )
        described = f"{field.description}" + ("" if default is None else f"  [default: {default}]")
        options = get_args(field.annotation) or (field.annotation,)
        if bool in options:
            yield _parameter(name, bool | None, None, help=described)
        else:
            choices = all(isinstance(option, str) for option in options)
            metavar = "|".join(options) if choices else "NUMBER" if {int, float} & set(options) else "TEXT"
            words = (word for option in options for word in get_args(option) if isinstance(word, str))
            metavar = "|".join([metavar, *words, *["COLUMN"] * ({float, str} <= set(options))])
            yield _parameter(name, str | None, None, f"--{name.replace('_', '-')}", metavar=metavar, help=described)


def _change(text: str) -> dict[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not name:
        raise InputError(f"--set takes NAME=VALUE, such as reward.pnl=4, not {text!r}.")
    if value.lower() in ("none", "null"):
        return {name: None}
    try:
        # Lists, tables and quoted text are TOML. The rest is text, which the setting's own type reads.
        return {name: tomllib.loads(f"value = {value}")["value"] if value[:1] in "[{'\"" else value}
    except tomllib.TOMLDecodeError:
        return {name: value}
