"""What `record.py` wrote for each release, as parameters of tests."""

import json
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))


def read(release, file):
    return json.loads((release / f"{file}.json").read_text())


def each(file, *keys):
    """Parametrise by `release`, and by the `name` and `recorded` value of each item in that part of its file."""
    rows = []
    earlier = []
    for release in RELEASES:
        items = read(release, file)
        for key in keys:
            items = items[key]
        for name, item in items.items():
            if file == "surface" and (name, item) in earlier:
                continue  # the same test as for an earlier release
            earlier.append((name, item))
            rows.append(pytest.param(release, name, item, id=f"{release.name}-{name}"))
    assert rows
    return pytest.mark.parametrize(("release", "name", "recorded"), rows)
