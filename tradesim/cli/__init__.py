"""The simulator's commands. Each imports its heavy libraries only once it runs, so that `--help` is quick."""

import typer

from tradesim.cli import backtest, data, doctor, policy


def add_commands(app: typer.Typer) -> None:
    app.command("backtest")(backtest.command)
    for name in ("signal", "export", "compare"):
        app.command(name)(getattr(policy, name))
    app.add_typer(data.app, name="data")
    app.command("doctor")(doctor.command)
