"""The `tradesim` command-line entry point, with both the simulator's commands and the training commands."""

from tradesim.cli import add_commands, framework
from tradesim_agents.cli import audit, experiments, live, online, reconcile, train

app = framework.new_app("Does an RL agent find an edge in your bars, after costs?")
app.command("train")(train.command)
add_commands(app)
app.command("audit")(audit.command)
experiments.add_commands(app)
online.add_commands(app)
live.add_commands(app)
app.command("reconcile")(reconcile.command)


def main() -> None:
    """Run the `tradesim` command that the process's arguments name."""
    framework.main(app)
