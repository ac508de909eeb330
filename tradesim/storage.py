"""Named arrays and a JSON description in one safetensors file, versioned and checksummed. Nothing is pickled."""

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
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    content = {"format_version": version, **description}
    # One metadata entry, since safetensors writes several in no fixed order and equal content must give equal bytes.
    return save(arrays, {"tradesim": json.dumps({**content, "checksum": _checksum(arrays, content)})})


def write(path: Path, arrays: dict[str, np.ndarray], description: dict[str, Any], version: int) -> None:
    write_bytes(path, pack(arrays, description, version))


def read(path: Path, version: int) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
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
    """The arrays named `prefix.NAME`, by NAME."""
    return {name[len(prefix) + 1 :]: array for name, array in arrays.items() if name.startswith(f"{prefix}.")}


def prefixed(prefix: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def check_version(path: Path, version: Any, newest: int) -> None:
    if not isinstance(version, int) or version < 1:
        raise damaged(path, f"its format_version is {version!r}")
    if version > newest:
        raise InputError(f"{path} has format version {version}, and this tradesim reads up to {newest}. Upgrade it.")


def damaged(path: Path, cause: object) -> InputError:
    cause = f"it lacks {cause}" if isinstance(cause, KeyError) else cause
    return InputError(f"{path} is damaged, or was not written by tradesim: {cause}. Restore it from a copy.")


def _checksum(arrays: dict[str, np.ndarray], content: dict[str, Any]) -> int:
    checksum = zlib.crc32(json.dumps(content).encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return checksum
