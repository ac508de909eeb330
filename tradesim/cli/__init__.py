"""The simulator's commands. Each imports its heavy libraries only once it runs, so that `--help` is quick."""

import typer

from tradesim.cli import backtest, data, doctor, orders, policy, trials


def add_commands(app: typer.Typer) -> None:
    """Add the simulator's commands, which are all those that involve no training, to the `tradesim` Typer app."""
    app.command("backtest")(backtest.command)
    app.command("signal")(policy.signal)
    app.command("orders")(orders.command)
    app.command("export")(policy.export)
    app.command("compare")(policy.compare)
    app.add_typer(data.app, name="data")
    app.add_typer(trials.app, name="trials")
    app.command("doctor")(doctor.command)
