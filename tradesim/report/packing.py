"""Compresses the arrays of a report into one block of text, which `scripts/series.js` reads back."""

import base64
import zlib
from typing import Any

import numpy as np

# How many of a float's 52 fraction bits are kept. The rest become zeros, which compress to nothing.
EXACT = 52  # for times and counts
MONEY = 28  # eight significant digits, for equity, prices and units
RATIO = 20  # six significant digits, for weights and drawdowns

COMPRESSION_LEVEL = 2  # Higher levels take several times as long, and gain a few per cent.


class Packer:
    """Collects arrays of numbers, and gives them back as one compressed block."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = [np.zeros(0, "<u8")]
        self._count = 0

    def add(self, values: Any, fraction_bits: int) -> dict[str, int]:
        """Add an array, rounded to this precision. Return the reference that stands for it in the page's JSON."""
        bits = np.array(values, "<f8").view("<u8")
        dropped = EXACT - fraction_bits
        if dropped:
            bits += np.uint64(1 << (dropped - 1))
            bits &= ~np.uint64((1 << dropped) - 1)
        reference = {"packedAt": self._count, "length": len(bits)}
        self._arrays.append(bits)
        self._count += len(bits)
        return reference

    def add_rising(self, values: np.ndarray) -> dict[str, int]:
        """Add times or counts as the differences between neighbours, which repeat and so compress to little."""
        return self.add(np.diff(values, prepend=0), EXACT) | {"isDifferences": True}

    def text(self) -> str:
        """Return all the arrays, compressed and in base 64.

        The first byte of every number comes first, then the second, and so on. Neighbouring numbers share their leading
        bytes, so this order compresses much better.
        """
        compressor = zlib.compressobj(COMPRESSION_LEVEL)
        pieces = []
        for byte in range(8):
            plane = np.concatenate([array.view(np.uint8)[byte::8] for array in self._arrays])
            pieces.append(compressor.compress(plane.data))
        return base64.b64encode(b"".join([*pieces, compressor.flush()])).decode()
