"""Lays a report's charts and tables out as one page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tradesim
from tradesim.files import write_bytes
from tradesim.report import attribution, charts, portfolio, tables
from tradesim.report.contents import Report
from tradesim.report.timeline import timeline
from tradesim.report.traces import Chart

TEMPLATES = Path(__file__).parent / "templates"


class Section(NamedTuple):
    """One section of the HTML report: a heading, with its charts and any table and remarks."""

    heading: str
    charts: list[Chart]
    table: tables.Table | None = None
    arrangement: str = ""  # how several charts are shown: stacked, in a "grid", or as a "choice" from a menu
    remarks: Sequence[str] = ()


def write_report(path: Path, report: Report) -> None:
    """Write the report to an HTML file."""
    write_bytes(path, render(report))


def template(name: str) -> Any:
    """Load one of the report's Jinja templates, which escape all text that they are given."""
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    environment = Environment(
        loader=FileSystemLoader(TEMPLATES), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template(name)


def render(report: Report) -> bytes:
    """Return the report as an HTML page that works offline."""
    from plotly.offline import get_plotlyjs

    page = template("report.html").render(
        report=report, sections=sections(report.on_local_clock()), plotly=get_plotlyjs(), version=tradesim.__version__
    )
    # A file name that is not UTF-8 reaches Python as lone surrogates.
    return page.encode(errors="backslashreplace")


def sections(report: Report) -> list[Section]:
    """Return the page's sections in order, leaving out those that have nothing to show."""
    parts = [
        Section("Equity", charts.equity(report), tables.metrics(report.metrics)),
        Section("Drawdown", charts.drawdowns(report)),
        Section("Weights", portfolio.weights(report)),
        Section("Exposure and turnover", portfolio.exposure(report)),
        Section("Profit and costs by symbol", portfolio.profits(report)),
        Section("In and out of sample", charts.periods(report)),
        Section("Timeline", timeline(report), tables.from_frame(report.events)),
        Section("What it learned", attribution.dependence(report), remarks=report.remarks),
        Section("Position against the strongest features", attribution.responses(report), arrangement="grid"),
        Section("Prices and trades", charts.prices(report), arrangement="choice"),
        Section("Monthly returns", [], tables.monthly(report.equity)),
        Section("Where the costs went", [], tables.costs(report.costs)),
        Section("Spread over seeds and folds", charts.spread(report)),
        *(Section(heading, [], tables.from_frame(table)) for heading, table in report.tables.items()),
        Section("Learning and controllers, by step", charts.learning(report), arrangement="grid"),
    ]
    return [section for section in parts if section.charts or section.table or section.remarks]
