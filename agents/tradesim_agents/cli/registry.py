"""The `tradesim registry` commands, which list, promote and roll back the policy versions of paper trading."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tradesim.cli import framework, tables

app = framework.new_app("Look at the policies that `online` keeps, and move them by hand.")
Folder = Annotated[Path, typer.Option("--registry", metavar="DIR", help="The registry's folder.", show_default=False)]
Version = Annotated[str, typer.Argument(metavar="VERSION", help="The version's number, or the start of its hash.")]
Reason = Annotated[str, typer.Option(help="Why you are doing this. It is stored in the registry.", show_default=False)]

_TIME_WIDTH = 16  # of an event's time, which is shown to the minute
_INDENT = " " * (_TIME_WIDTH + 2)


def describe_holders(result: framework.Result) -> str:
    """Return a sentence that gives the share of the capital allocated to each deployed policy version."""
    shares = ", ".join(f"{name} {100 * share:.4g}%" for name, share in result["holders"].items())
    return f"Capital: {shares}."


def _dates(period: dict[str, str]) -> str:
    return f"{period['start'][:10]} to {period['end'][:10]}"


def _show_exclusion(exclusion: framework.Result) -> None:
    """Print a date range that is excluded from training, and the policy versions that have already seen it."""
    versions = ", ".join(f"v{version}" for version in exclusion["seen_by"]) or "no version"
    reason = f" ({exclusion['reason']})" if exclusion["reason"] else ""
    tables.say(f"Not to be learned from: {_dates(exclusion)}{reason}. Seen by {versions}.")


def _show_list(result: framework.Result) -> None:
    """Print a table of the policy versions, their shares of the capital, and the dates excluded from training."""
    rows = []
    for version in result["versions"]:
        parent = f"v{version['parent']}" if version["parent"] else ""
        rows.append([f"v{version['version']}", version["sha256"][:12], version["origin"], parent, version["status"]])
    tables.table(["version", "hash", "origin", "parent", "status"], rows)
    tables.say(describe_holders(result))
    for exclusion in result["exclusions"]:
        _show_exclusion(exclusion)


def _show_version(version: framework.Result) -> None:
    """Print a policy version's origin, the dates that it was trained and selected on, and its history of events."""
    parent = f", from v{version['parent']}" if version["parent"] else ""
    tables.say(f"v{version['version']}: {version['status']}; {version['algo']}, {version['origin']}{parent}")
    tables.say(f"File: {version['file']}")
    excluded = ", with excluded dates" if version["seen_excluded"] else ""
    tables.say(f"Learned from: {'; '.join(map(_dates, version['seen']))}{excluded}")
    if version["chosen_on"]:
        tables.say(f"Chosen on: {'; '.join(map(_dates, version['chosen_on']))}")
    if version["data"]:
        tables.say(f"Data: {version['data']['rows']:,} bars, sha256 {version['data']['sha256']}")
    for event in version["events"]:
        _show_event(event)


def _show_event(event: dict[str, Any]) -> None:
    """Print one event of a policy version's history, with any pass/fail checks and off-policy return estimates."""
    time = (event["timestamp"] or "")[:_TIME_WIDTH].ljust(_TIME_WIDTH)
    tables.say(f"{time}  {event['kind']}: {event['reason']}")
    for check in event.get("checks", ()):
        outcome = "pass" if check["passed"] else "FAIL"
        tables.say(f"{_INDENT}{outcome}  {check['gate']}: {check['words']}")
    estimates = event.get("off_policy")
    if estimates:
        ips, doubly_robust = (_describe_estimate(estimates[name], event) for name in ("ips", "doubly_robust"))
        tables.say(
            f"{_INDENT}From the explorer's positions: IPS {ips}, doubly robust {doubly_robust}; "
            f"effective sample size {estimates['effective_sample_size']:,.0f} of {estimates['rows']:,}"
        )


def _describe_estimate(bps: float, event: dict[str, Any]) -> str:
    """Return an estimated return in words. Events from before release 0.3.0 do not say how many bars a year has."""
    from tradesim.backtesting import describe_return

    if "bars_per_year" not in event:
        return f"{bps:+.2f} bp a bar"
    return describe_return(bps, event["bars_per_year"], event["off_policy"]["rows"])


def _show_change(result: framework.Result) -> None:
    """Print the reason for a promotion or a rollback, and each policy version's share of the capital after it."""
    tables.say(f"v{result['version']}: {result['reason']}\n{describe_holders(result)}")


@app.command("list")
@framework.command(_show_list)
def list_versions(folder: Folder) -> framework.Result:
    """List the policy versions, their status and share of capital, and the dates excluded from training."""
    from tradesim_agents.online import manage

    return manage.list_versions(folder)


@app.command("show")
@framework.command(_show_version)
def show(version: Version, folder: Folder) -> framework.Result:
    """Show a policy version's origin, training data, checks and history; with --json, its settings too."""
    from tradesim_agents.online import manage

    return manage.show(folder, version)


@app.command("promote")
@framework.command(_show_change)
def promote(
    version: Annotated[
        str,
        typer.Argument(
            metavar="VERSION", help="A version's number or hash, or a run's folder to add as a new version."
        ),
    ],
    folder: Folder,
    stage: Annotated[
        str | None,
        typer.Option(
            help="The stage to enter: shadow, a share of the capital such as 5%, or production. "
            "The default is the next stage."
        ),
    ] = None,
    reason: Reason = "",
) -> framework.Result:
    """Promote a policy version to a later rollout stage by hand, skipping its qualifying backtest."""
    from tradesim_agents.online import manage

    return manage.promote(folder, version, stage, reason)


@app.command("rollback")
@framework.command(_show_change)
def rollback(
    folder: Folder,
    version: Annotated[
        str | None,
        typer.Argument(
            metavar="VERSION",
            help="The version to roll back. The default is the one on trial, or else the one in production.",
        ),
    ] = None,
    reason: Reason = "",
) -> framework.Result:
    """Stop trading a policy version. Production reverts to the previous version, or to no position."""
    from tradesim_agents.online import manage

    return manage.rollback(folder, version, reason)


@app.command("exclude")
@framework.command(_show_exclusion)
def exclude(
    start: Annotated[str, typer.Argument(metavar="START", help="The first date to exclude.")],
    end: Annotated[str, typer.Argument(metavar="END", help="The last date to exclude.")],
    folder: Folder,
    reason: Reason = "",
) -> framework.Result:
    """Exclude a date range from future training, and list the policy versions that have already seen it."""
    from tradesim_agents.online import manage

    return manage.exclude(folder, start, end, reason)


@app.command("log")
@framework.command(lambda result: tables.say(f"Wrote {result['rows']:,} decisions to {result['out']}"))
def log(
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The parquet or CSV file to write.")],
    folder: Folder,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it exists.")] = False,
) -> framework.Result:
    """Export the log of trading decisions to a parquet or CSV file."""
    from tradesim_agents.online import manage

    return manage.export_log(folder, out, overwrite)
