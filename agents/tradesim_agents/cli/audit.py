"""`tradesim audit`."""

import sys
from typing import Annotated, Any

import typer

from tradesim.cli import framework, tables
from tradesim_agents.training.settings import TrainSettings


def _show(result: framework.Result) -> None:
    for check in result["checks"]:
        tables.say(f"{'pass' if check['passed'] else 'FAIL'}  {check['name']:<6}  {check['finding']}")
        if check["advice"]:
            tables.say(f"{'':14}{check['advice']}")
    tables.say("\nThese settings passed every check." if result["passed"] else "\nDo not trust these settings yet.")


@framework.command(
    _show, TrainSettings, without=("init_from", "checkpoint_seconds", "tensorboard", "start", "end", "final")
)
def command(
    given: dict[str, Any],
    bars: Annotated[
        str | None, typer.Argument(metavar="BARS", help="Check for look-ahead, and learn from as many.")
    ] = None,
) -> framework.Result:
    """Check settings before trusting them: do they learn a planted signal, stay out of noise, resist gaming?"""
    from tradesim_agents.experiments.audit import audit

    return audit(bars, given, lambda name: print(f"Checking: {name}", file=sys.stderr))
