"""Today's code opens what each release stored, and answers its calls and commands as it did. It may add keys."""

import re
import sys

import pytest

from tests.releases import probes
from tests.releases.recorded import each

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
# Another CPU rounds float32 differently, and training carries that forward.
TOLERANCES = {"ledger": 1e-6, "network": 1e-4}
# These keys must stay, but their values are free: words for people, timings and facts about the machine.
FREE = {"error", "notices", "findings", "summary", "reasons", "warnings", "words", "oddities"}
FREE |= {"seconds", "steps_per_second", "device_reason", "source", "file"}
REWORDED = {"registry: change": {"reason"}}
# So are the values that have been corrected since a release, in the cases that work them out anew.
EDGE = {"verdict"}  # 0.1.0 ruled out no artefact, and 0.2.0 had none of the general tests
INTERVALS = {"interval_bps", "return_interval", "sharpe_interval"}
PROBABILITY = {"probabilistic_sharpe"}  # It took the bars for independent.
YEARLY = {"cagr"}  # It compounded a few hours into a year.
CORRECTED = {
    "0.1.0": {
        "online: frozen": YEARLY,
        "finished: walk-forward": EDGE,
        "stopped-sweep": INTERVALS | PROBABILITY,
        "stopped-walk-forward": INTERVALS | PROBABILITY,
        "stopped-walk-forward: the same command again": INTERVALS | PROBABILITY,
    },
    "0.2.0": {"stopped-regressor": PROBABILITY, "stopped-function": PROBABILITY, "finished: regressor": EDGE},
}
# Stopped work with a learner must resume and finish, but need not draw the old random numbers or reach the old weights.
# So its keys and files must stay, but of its values only those that do not follow from the weights.
RESUMES_A_LEARNER = re.compile(r"stopped-(?!regressor|function)")
NOT_LEARNED = re.compile(
    r"/(status|algo|steps|bars|start|end|out_of_sample|fold|seed)$"
    r"|/trials\[\d+\]/trial$|/dtypes/|/summary of the work/forecast"
    r"|/baselines/(flat|buy-and-hold|momentum|trend|equal-weight|inverse-volatility|forecast)/"
)
KEYS_OF_SOME_OUTCOMES = re.compile(r"/validation/checkpoints$|/artefacts\[\]")


def differences(then, now, tolerance, free, path=""):
    """Yield the path of each recorded value that has changed, and how."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            if key not in now:
                yield f"{path}/{key}", "is gone"
            elif key not in free:
                yield from differences(value, now[key], tolerance, free, f"{path}/{key}")
    elif isinstance(then, list) and isinstance(now, list):
        if len(then) != len(now):
            yield path, f"had {len(then)} items, and has {len(now)}"
        for index, pair in enumerate(zip(then, now, strict=False)):
            yield from differences(*pair, tolerance, free, f"{path}[{index}]")
    elif now != (pytest.approx(then, rel=tolerance, abs=tolerance) if isinstance(then, float) else then):
        yield path, f"was {then!r}, and is {now!r}"


def lost_keys(paths, now):
    return [(path, "is gone") for path in sorted(set(paths) - set(probes.key_paths(now)))]


@pytest.mark.slow
@each("cases")
def test_a_case_ends_as_it_did(release, name, recorded, in_stored):
    if not sys.version.startswith(recorded.get("python", "")):
        pytest.skip("a function's fingerprint covers its bytecode, which differs between versions of Python")
    now = getattr(probes, recorded["probe"])(**recorded["inputs"])
    if recorded["compare"] == "keys":
        found = lost_keys(recorded["seen"], now)
    else:
        free = FREE | REWORDED.get(name, set()) | CORRECTED.get(release.name, {}).get(name, set())
        found = list(differences(recorded["seen"], now, TOLERANCES[recorded["compare"]], free))
    if RESUMES_A_LEARNER.match(name):
        found = [(path, change) for path, change in found if NOT_LEARNED.search(path)]
        paths = [path for path in probes.key_paths(recorded["seen"]) if not KEYS_OF_SOME_OUTCOMES.search(path)]
        found += lost_keys(paths, now)
    refusals = [output["stdout"] for key, output in now.items() if key.startswith("command") and output["status"]]
    assert not found, "\n".join(map(str, [*refusals, *found[:30]]))
