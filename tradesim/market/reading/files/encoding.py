"""Chooses the character encoding of a text file."""

import math
import re
from typing import NamedTuple

from tradesim.errors import InputError
from tradesim.market.reading.notation.names import is_header_name

SAMPLE_BYTES = 2**26  # the encoding is chosen from this many first bytes. A later byte that does not fit is an error
HEADER_CHARS = 2_000  # that are searched for column names
MAX_EXTRA_CHAOS = 0.9  # a decoding is garbled if charset-normalizer scores it this much worse than the best one
_UNICODE = ("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32")
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "cp1254", "gb18030", "cp932", "cp949", "big5")
_NON_ASCII_BYTES = bytes(range(128, 256))


class _EncodingScore(NamedTuple):
    """How well an encoding suits a file. Scores are compared field by field, and higher is better."""

    is_clean_unicode: bool
    known_column_names: int
    is_clean: bool  # as opposed to garbled
    is_cp1252: bool


def find_encoding(sample: bytes) -> str:
    """Return the likeliest encoding of a text file, given its first bytes.

    Of the encodings in which the bytes are valid, Unicode comes first, then the one that gives most known column names.
    """
    from charset_normalizer import CharsetMatch, from_bytes

    whole_characters = sample.rstrip(_NON_ASCII_BYTES)  # the sample may stop inside a character
    matches = from_bytes(
        whole_characters, cp_isolation=[*_UNICODE, *_CODE_PAGES], threshold=math.inf, preemptive_behaviour=False
    )

    def score(match: CharsetMatch) -> _EncodingScore:
        """Return how well one candidate encoding suits the file."""
        cells = re.split("[,;\t|\r\n]", str(match)[:HEADER_CHARS])
        is_clean = match.chaos < matches[0].chaos + MAX_EXTRA_CHAOS
        return _EncodingScore(
            is_clean_unicode=is_clean and match.encoding in _UNICODE,
            known_column_names=sum(map(is_header_name, cells)),
            is_clean=is_clean,
            is_cp1252="cp1252" in match.could_be_from_charset,
        )

    best = max(matches, key=score, default=None)
    if best is None:
        return "utf-8"
    return "cp1252" if score(best).is_cp1252 else best.encoding.replace("_", "-")


def decoding_error(name: str, encoding: str, error: UnicodeError) -> InputError:
    """Return the error to show the user when the named file is not valid text in this encoding."""
    return InputError(
        f"{name} is not a file of bars in the encoding {encoding} ({getattr(error, 'reason', error)}). If it is text, "
        "name its encoding, as in --encoding cp1251, or save it as UTF-8."
    )
