"""Every name, argument, flag and setting of each release is still there. More may be added."""

import importlib
import shutil
import subprocess
import sys
from contextlib import chdir

import pytest

from tests.releases import probes
from tests.releases.recorded import RELEASES, each, read

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("objects")):
        shutil.copy(RELEASES[0] / "stored" / probes.BARS, ".")
        return probes.handed_out()


def assert_serves_as_before(thing, then):
    now = probes.describe(thing)
    assert set(then["is"]) <= set(now["is"])
    if "arguments" not in then:
        return
    today = {name: (position, kind, default) for position, (name, kind, default) in enumerate(now["arguments"])}
    for position, (name, kind, default) in enumerate(then["arguments"]):
        if kind.startswith("VAR_"):
            assert kind in [argument[1] for argument in now["arguments"]], f"*{name} is gone"
            continue
        assert name in today, f"{name} is gone"
        new_position, new_kind, new_default = today.pop(name)
        assert new_kind in (kind, "POSITIONAL_OR_KEYWORD"), f"{name} was {kind}"
        assert kind == "KEYWORD_ONLY" or new_position == position, f"{name} has moved"
        assert default in (None, new_default), f"{name} was {default} by default"
    required = [name for name, (_, kind, default) in today.items() if default is None and not kind.startswith("VAR_")]
    assert not required


@each("surface", "names")
def test_a_name_can_be_imported_and_called_as_before(release, name, recorded):
    assert_serves_as_before(probes.imported(name), recorded)
    if name in read(release, "surface")["exported"]:
        module, _, exported = name.rpartition(".")
        assert exported in importlib.import_module(module).__all__


@pytest.mark.slow
@each("surface", "members")
def test_an_object_keeps_its_members(release, name, recorded, objects):
    assert_serves_as_before(probes.member(objects, name), recorded)


@pytest.mark.slow
@each("surface", "programs")
def test_a_program_runs_in_a_new_interpreter(release, name, recorded, in_stored):
    done = subprocess.run([sys.executable, "-c", recorded], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@each("surface", "flags")
def test_a_command_takes_its_flags(release, name, recorded):
    """The parser reads every flag before it obeys --help, so a flag that is hidden from the help still counts."""

    def refused(*flags):
        return probes.command(f"{name} --help {' '.join(flags)}")[0] != 0

    assert refused("--no-such-flag")
    valued = [f"{flag}=1" for flag, takes_value in recorded.items() if takes_value]
    assert not refused(*valued), [flag for flag in valued if refused(flag)]
    # One at a time, since a switch that had come to need a value would swallow the next.
    assert not [flag for flag, takes_value in recorded.items() if not takes_value and refused(flag)]


@pytest.mark.slow
@each("surface", "settings", "taken")
def test_a_command_or_function_takes_its_settings(release, name, recorded, in_stored):
    values = read(release, "surface")["settings"]["values"]
    no_bars = probes.refusal(name, {})
    assert "missing.csv" in no_bars
    assert "no_such_setting" in probes.refusal(name, {"no_such_setting": None})
    for settings in ({setting: values[setting] for setting in recorded["names"]}, *recorded["choices"]):
        assert probes.refusal(name, settings) == no_bars
