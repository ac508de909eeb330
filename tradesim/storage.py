"""Stores named arrays and a JSON description in one safetensors file, with a version and a checksum.

Nothing is pickled, so opening a file cannot run code.
"""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from tradesim.errors import InputError
from tradesim.files import write_bytes


def pack(arrays: dict[str, np.ndarray], description: dict[str, Any], version: int) -> bytes:
    """Return the bytes of a file that holds these arrays and their description, in this version of its format."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    content = {"format_version": version, **description}
    content["checksum"] = _checksum(arrays, content)
    # There is one metadata entry, because safetensors writes several in no fixed order and the bytes must repeat.
    return save(arrays, {"tradesim": json.dumps(content)})


def write(path: Path, arrays: dict[str, np.ndarray], description: dict[str, Any], version: int) -> None:
    """Write these arrays and their description to a file, atomically."""
    write_bytes(path, pack(arrays, description, version))


def read(path: Path, version: int) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return a file's arrays and its description. It is refused if it is damaged, or newer than `version`."""
    if not path.is_file():
        raise InputError(f"{path} is missing.")
    try:
        with safe_open(path, "numpy") as file:
            content = json.loads(file.metadata()["tradesim"])
            check_version(path, content["format_version"], version)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        intact = content.pop("checksum") == _checksum(arrays, content)
    except (SafetensorError, OSError, KeyError, TypeError, UnicodeError, json.JSONDecodeError) as error:
        raise damaged(path, error) from None
    if not intact:
        raise damaged(path, "its content does not match its checksum")
    return arrays, content


def under(prefix: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the arrays whose names begin with `prefix.`, with that taken off their names."""
    start = f"{prefix}."
    return {name.removeprefix(start): array for name, array in arrays.items() if name.startswith(start)}


def prefixed(prefix: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the arrays with `prefix.` put before each name."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def check_version(path: Path, version: Any, newest: int) -> None:
    """Refuse a file whose format version is invalid, or is later than the `newest` that this release reads."""
    if not isinstance(version, int) or version < 1:
        raise damaged(path, f"its format_version is {version!r}")
    if version > newest:
        raise InputError(f"{path} has format version {version}, and this tradesim reads up to {newest}. Upgrade it.")


def damaged(path: Path, cause: object) -> InputError:
    """Return the error to raise for a stored file that cannot be read."""
    if isinstance(cause, KeyError):
        cause = f"it lacks {cause}"
    return InputError(f"{path} is damaged, or was not written by tradesim: {cause}. Restore it from a copy.")


def _checksum(arrays: dict[str, np.ndarray], content: dict[str, Any]) -> int:
    checksum = zlib.crc32(json.dumps(content).encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return checksum
