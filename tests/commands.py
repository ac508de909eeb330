"""Runs the `tradesim` script as a user would."""

import json
import subprocess
import sys

SCRIPT = [sys.executable, "-m", "tradesim_agents"]


def tradesim(*arguments, status=0, **options):
    done = subprocess.run([*SCRIPT, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)
    assert "Traceback" not in done.stderr
    assert done.returncode == status, done.stderr
    return done


def result_of(*arguments, **options):
    return json.loads(tradesim(*arguments, "--json", **options).stdout)
