"""A command's output arrives whole, even if a signal comes while the pipe is full."""

import os
import signal
import subprocess
import sys
import time

import pytest

PROGRAM = """
import signal
from tradesim.cli import framework

app = framework.new_app("")

@app.command()
def speak(word: str):
    signal.signal(signal.SIGINT, lambda *_: None)
    print(word * 500_000)

framework.main(app)
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="it sends a signal")
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_signal_does_not_cut_the_output_short(unbuffered):
    variables = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    with subprocess.Popen([sys.executable, "-c", PROGRAM, "ab"], stdout=subprocess.PIPE, env=variables) as process:
        first = process.stdout.read(2)  # The command is now in the middle of its write.
        process.send_signal(signal.SIGINT)
        time.sleep(0.2)
        assert len(first + process.stdout.read()) == 1_000_001
