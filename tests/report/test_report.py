import html
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from tests.support.bars import bars_of, random_bars, several
from tradesim import backtest
from tradesim.evaluation.comparison import Comparison
from tradesim.evaluation.reporting import build_report
from tradesim.market.periods import Period
from tradesim.market.synthetic import band_rule, planted_signal, relative_signal
from tradesim.report import Report, write_report
from tradesim.report.page import sections
from tradesim.report.thinning import extremes

QUIET_BROWSER = (
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
)
MARKUP = "</script><b>A&amp;B</b>{{ 7 * 7 }}"


def section(report, heading):
    return next(found for found in sections(report) if found.heading == heading)


def cells(table):
    return [[cell.text for cell in row] for row in table.rows]


def curve(values, every="D"):
    return pd.Series(values, pd.date_range("2020-01-01", periods=len(values), freq=every, tz="UTC"), float)


@pytest.fixture(scope="module")
def open_page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")

    def open_page(path, width):
        page = browser.new_page(viewport={"width": width, "height": 800}, timezone_id="Asia/Tokyo", offline=True)
        faults = []
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.url != path.as_uri() and faults.append(request.url))
        page.goto(path.as_uri(), timeout=0)
        page.wait_for_selector("body[data-drawn]", timeout=120_000)
        return page, faults

    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=QUIET_BROWSER)
        yield open_page
        browser.close()


@pytest.fixture(scope="module")
def full_report(tmp_path_factory):
    """Every section, with markup wherever a user's text can go."""
    bars = several(**{MARKUP: random_bars(400), "plain": random_bars(400, seed=1)})
    comparison = Comparison([backtest(bars, "random", seed=seed) for seed in range(2)])
    report = build_report(comparison, MARKUP, MARKUP, [(MARKUP, Period.parse("2020-01-02", "2020-01-05"))])
    times = report.equity.index[[0, 200]]
    more = {
        "warnings": [MARKUP],
        "in_sample": [report.equity],
        "spread": pd.DataFrame({"fold": [1, 2], "seed": 0, "total_return": [0.1, -0.1]}),
        "log": pd.DataFrame({"step": [1, 2], "diversity": [0.9, 0.6], "validation_return_bps": [None, 1.0]}),
        "allocation": pd.DataFrame({"timestamp": times, "holder": [MARKUP, "v2"], "share": 0.5}),
        "events": pd.DataFrame({"timestamp": times, "kind": ["promotion", MARKUP], "version": 2, "reason": MARKUP}),
    }
    write_report(path := tmp_path_factory.mktemp("report") / "report.html", Report(**vars(report) | more))
    return path


@pytest.mark.parametrize("width", [1280, 375])
def test_the_page_draws_offline_fits_its_width_and_keeps_text_as_text(open_page, full_report, width):
    page, faults = open_page(full_report, width)
    headings = page.locator("h2").all_text_contents()
    assert headings[0].startswith("No edge")
    assert headings[1:6] == ["Warnings", "Equity", "Drawdown", "In and out of sample", "Timeline"]
    assert page.locator(".js-plotly-plot").count() == 8
    assert page.evaluate("document.documentElement.scrollWidth") == width
    for place in ("h1", "#warnings li", "option", "td", ".legendtext", ".shape-label-text"):
        assert page.locator(place).first.text_content() == MARKUP
    assert page.locator("main b").count() == 0
    assert page.evaluate("document.querySelector('.chart').layout.xaxis.range[0]") == "2020-01-01"  # not Tokyo's time

    page.select_option("select", "plain")
    page.wait_for_selector(".choice figure:nth-child(2) .scatterlayer .point")
    assert page.locator(".choice figure:visible").count() == 1
    assert faults == []


def test_a_million_bars_fit_in_ten_megabytes_with_their_extremes(open_page, tmp_path):
    bars = planted_signal(1_000_000, 0.05, seed=0)
    result = backtest(bars, band_rule(bars["feature_signal"].to_numpy(), 0.5))
    equity, seeds = result.equity, {str(seed): result.equity for seed in range(10)}
    report = Report("big", equity=equity, seeds=seeds, prices=result.history, fills=result.fills)
    write_report(path := tmp_path / "report.html", report)
    assert path.stat().st_size < 10e6

    page, faults = open_page(path, 1280)
    drawn = page.evaluate("[...document.querySelectorAll('.chart')].map(chart => chart.data.map(trace => trace.y))")
    assert (min(drawn[0][-1]), max(drawn[0][-1])) == pytest.approx((equity.min(), equity.max()), rel=1e-6)
    assert min(drawn[1][-1]) == pytest.approx(result.metrics["max_drawdown"], rel=1e-6)
    assert (min(drawn[2][0]), max(drawn[2][0])) == pytest.approx((bars["close"].min(), bars["close"].max()), rel=1e-6)
    assert faults == []


@pytest.mark.parametrize("width", [1280, 375])
def test_a_portfolio_of_500_symbols_stays_readable(open_page, tmp_path, width):
    bars = relative_signal(500, 400, 0.1, seed=0)
    bars["symbol"] = bars["symbol"].astype(str).replace(bars["symbol"].iloc[0], MARKUP)
    weights = dict.fromkeys(bars["symbol"].unique(), -0.001) | {MARKUP: 0.5}
    result = backtest(bars, weights, portfolio=True, rebalance="1mo")
    write_report(path := tmp_path / "report.html", report := build_report(Comparison([result]), "wide", ""))
    assert path.stat().st_size < 10e6
    assert len(section(report, "Profit and costs by symbol").charts[0].data[0]["y"]) == 40

    page, faults = open_page(path, width)
    assert {"Weights", "Exposure and turnover"} <= set(page.locator("h2").all_text_contents())
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert MARKUP in page.locator("td").all_text_contents()
    assert page.locator("main b").count() == 0
    assert faults == []


def test_what_a_policy_learned_is_drawn(open_page, tmp_path):
    bars = planted_signal(1000, 0.1, seed=0).rename(columns={"feature_signal": (name := f"feature_{MARKUP}")})
    result = backtest(bars, lambda seen: 1 + (seen[0] > -2), features=[name, "gap"])
    write_report(path := tmp_path / "report.html", build_report(Comparison([result]), "mine", ""))
    page, faults = open_page(path, 375)
    learned = page.locator("section", has_text="What it learned")
    assert "in effect buy-and-hold" in learned.text_content()
    assert name in learned.locator(".ytick").all_text_contents()
    assert page.locator("section", has_text="Position against").locator(".scatterlayer .point").count() >= 10
    assert {"By year", "By side"} <= set(page.locator("h2").all_text_contents())
    assert (page.evaluate("document.documentElement.scrollWidth"), faults) == (375, [])


def test_thinning_keeps_every_lone_spike():
    values = np.zeros(100_003)
    values[[5, 50_000, 100_001]], values[[6, 70_000]], values[7] = 1, -1, np.nan
    kept = extremes(values, 100)
    assert len(kept) <= 100
    assert {0, 5, 6, 50_000, 70_000, 100_001, 100_002} <= set(kept)


def test_every_section_is_optional(tmp_path):
    nothing = pd.DataFrame()
    report = Report("bare", equity=curve([]), allocation=nothing, events=nothing, prices=nothing, log=nothing)
    assert sections(report) == []
    write_report(tmp_path / "report.html", report)


def test_monthly_returns_run_from_close_to_close():
    equity = curve([100] * 30 + [110] + [99] * 29 + [0] * 320)
    first, second = cells(section(Report("", equity=equity), "Monthly returns").table)
    assert first[:5] + first[-1:] == ["2020", "+10.0%", "-10.0%", "-100.0%", "+0.0%", "-100.0%"]
    assert second == ["2021", "+0.0%", *[""] * 11, "+0.0%"]


def test_costs_are_shown_by_kind():
    result = backtest(bars_of(100, 100), [1, 1], fee_bps=0, fee_fixed=30, slippage_bps=10)
    rows = cells(section(build_report(Comparison([result]), "p", ""), "Where the costs went").table)
    assert [row[1:] for row in rows] == [["30.00", "75%"], ["10.00", "25%"], ["0.00", "0%"], ["40.00", "100%"]]


def test_a_holder_keeps_its_share_until_its_next_row():
    equity = curve([1, 1, 1, 1])
    rows = {"timestamp": equity.index[[0, 1, 1, 2]], "holder": ["a", "a", "b", "a"], "share": [1, 0.8, 0.2, 0]}
    [chart] = section(Report("", equity=equity, allocation=pd.DataFrame(rows)), "Timeline").charts
    assert {trace["name"]: trace["y"] for trace in chart.data} == {"a": [1, 0.8, 0, 0], "b": [0, 0.2, 0.2, 0.2]}


def test_train_and_backtest_write_reports_and_a_plain_backtest_loads_nothing_for_them(tmp_path):
    planted_signal(3000, 0.5, seed=0).to_parquet(tmp_path / "bars.parquet")
    script = """if True:
        import json, sys, tradesim_agents
        from tradesim_agents.cli import app

        app(["backtest", "bars.parquet", "--json"], standalone_mode=False)
        print(json.dumps([name for name in ("plotly", "jinja2", "scipy.optimize", "optuna") if name in sys.modules]))
        tradesim_agents.train("bars.parquet", algo="dqn", steps=20_000, out="run", device="cpu", tensorboard=False)
        app(["backtest", "bars.parquet", "--policy", "run", "--out", "all", "--json"], standalone_mode=False)
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout.splitlines()[1]) == []

    def body(folder):
        return html.unescape(re.search("<main>.*</main>", (tmp_path / folder / "report.html").read_text(), re.S)[0])

    assert all(words in body("run") for words in ("DQN on bars.parquet", "Edge: it made", "Diversity weight"))
    assert all(words in body("all") for words in ("Inconclusive: the policy has seen", "was trained on or chosen by"))
