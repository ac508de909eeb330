"""Imports the optional libraries, with an error that says how to install one that is missing."""

import importlib
from types import ModuleType

from tradesim.errors import InputError

# For each top-level module: the library's name on PyPI, and tradesim's extra that installs it.
_LIBRARIES = {"alpaca": ("alpaca-py", "alpaca"), "ccxt": ("ccxt", "ccxt"), "yfinance": ("yfinance", "yahoo")}


def import_extra(module: str) -> ModuleType:
    """Return a module of ccxt, alpaca-py or yfinance. Raise an InputError that names the extra if it is missing."""
    library, extra = _LIBRARIES[module.partition(".")[0]]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs the library {library}, which cannot be imported ({error}). "
            f'Install it with: pip install "tradesim-rl[{extra}]"'
        ) from None
