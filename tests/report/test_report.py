"""What a report holds, as far as that shows without a browser."""

import html
import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from tests.support.bars import bars_of, random_bars, several
from tests.support.reports import explorer_data, number
from tradesim import backtest
from tradesim.evaluation.comparison import Comparison
from tradesim.evaluation.reporting import build_report
from tradesim.market.synthetic import planted_signal, relative_signal
from tradesim.report import Report, charts, render, tables
from tradesim.report.colours import BASELINE_COLOURS, curve_colours
from tradesim.report.drawdowns import drawdowns_exhibit, worst_drawdowns
from tradesim.report.page import chapters
from tradesim.report.thinning import bars_to_keep, extremes

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")


def report_of(result):
    return build_report(Comparison([result]), "mine", "")


def section(report, heading):
    return next(found for sections in chapters(report).values() for found in sections if found.heading == heading)


def cells(table):
    return [[cell.text for cell in row] for row in table.rows]


def allow(monkeypatch, extra_bytes):
    """Limit a report to this many bytes more than an empty one, and return that limit."""
    max_bytes = len(render(Report(""))) + extra_bytes
    monkeypatch.setattr("tradesim.report.page.MAX_FILE_BYTES", max_bytes)
    return max_bytes


def curve(values, every="D"):
    return pd.Series(values, pd.date_range("2020-01-01", periods=len(values), freq=every, tz="UTC"), float)


@pytest.fixture(scope="module")
def separate_accounts():
    """Three accounts, of which one starts late and one ends early."""
    bars = several(A=random_bars(300), B=random_bars(300, seed=1)[100:], C=random_bars(300, seed=2)[:200])
    return backtest(bars, "momentum", fee_bps=5)


def test_thinning_keeps_every_lone_spike():
    values = np.zeros(100_003)
    values[[5, 50_000, 100_001]], values[[6, 70_000]], values[7] = 1, -1, np.nan
    kept = extremes(values, 100)
    assert len(kept) <= 100
    assert {0, 5, 6, 50_000, 70_000, 100_001, 100_002} <= set(kept)


@pytest.mark.parametrize(
    ("fall", "whole"),
    [(range(500, 600), range(480, 620)), (range(500, 1400), range(500, 1400)), (range(9000), range(8700, 9100))],
)
def test_thinning_keeps_rare_fills_and_every_bar_down_to_the_trough(fall, whole):
    traded = np.array([17, 40_001, 99_998])
    kept = bars_to_keep([np.random.default_rng(0).normal(size=100_000)], traded, fall, 1000)
    assert len(kept) == 1000
    assert {*traded, *whole} <= set(kept)


@pytest.mark.slow
def test_a_report_that_is_too_large_is_cut_to_true_bars_with_all_their_fills(monkeypatch):
    max_bytes = allow(monkeypatch, 250_000)
    result = backtest(relative_signal(40, 500, 0.1, seed=0), "random", portfolio=True)
    page = render(report_of(result))
    assert max_bytes - 25_000 < len(page) < max_bytes + 1000
    assert b"of the 20,000 bars of single symbols" in page

    data = explorer_data(page)
    symbols = data["symbols"]

    def table(kind, counts):
        times = pd.to_datetime(data["time"][symbols[kind]["row"].astype(int)], unit="ms", utc=True)
        return pd.DataFrame(symbols[kind], [np.repeat(symbols["names"], symbols[counts]), times])

    bars = table("bars", "barCounts")
    assert bars.groupby(level=0).size().min() > 10
    history = result.history.set_index(["symbol", "timestamp"]).loc[bars.index]
    columns = ["close", "units", "position", "decision"]
    np.testing.assert_allclose(bars[columns], history[columns], rtol=1e-6)
    fills = result.fills.set_index(["symbol", "timestamp"])
    fills = fills[fills.index.isin(bars.index)]
    np.testing.assert_allclose(table("fills", "fillCounts")[["units", "price"]], fills[["units", "price"]], rtol=1e-8)


@pytest.mark.slow
def test_a_thinned_report_keeps_each_symbols_first_and_last_bar(monkeypatch):
    allow(monkeypatch, 60_000)
    bars = several(A=random_bars(5000), B=random_bars(5000, seed=1)[1237:3911])
    data = explorer_data(render(report_of(backtest(bars, "buy-and-hold"))))
    symbols = data["symbols"]
    assert len(data["number"]) < 2000
    rows_of_b = symbols["bars"]["row"][symbols["barCounts"][0] :].astype(int)
    assert list(data["number"][rows_of_b[[0, -1]]]) == [1237, 3910]


@pytest.mark.slow
def test_the_symbol_that_lost_most_in_the_worst_drawdown_keeps_its_bars(monkeypatch):
    allow(monkeypatch, 120_000)
    report = report_of(backtest(relative_signal(40, 500, 0.1, seed=0), "buy-and-hold"))
    data = explorer_data(render(replace(report, ranking=[], positions=None)))
    counts = dict(zip(data["symbols"]["names"], data["symbols"]["barCounts"], strict=True))
    assert counts.pop(data["worst"]["symbol"]) == 500 > max(counts.values())


def test_a_drawdown_in_which_no_symbol_lost_names_none():
    bars = several(A=bars_of(100, 100, 101), B=bars_of(100, 100, 102))
    report = report_of(backtest(bars, "buy-and-hold", fee_bps=0))
    falling = report.equity * [1, 1, 0.5]
    [row] = tables.from_exhibit(drawdowns_exhibit(report, falling)).rows
    assert [cell.text for cell in row[-4:]] == ["", "n/a", "", "Zoom"]
    assert [cell.symbol for cell in row] == [None] * len(row)


def test_the_in_sample_chart_keeps_the_cents_of_millions():
    equity = curve([1_000_000, 1_234_567.89])
    [chart] = charts.in_and_out_of_sample(Report("", equity=equity, in_sample={"training": equity}))
    assert f"{chart.data[0]['y'][1]:,.2f}" == "1,234,567.89"


def test_the_validation_curve_compounds_as_the_command_line_does(separate_accounts):
    log = pd.DataFrame({"step": [1], "validation_return_bps": [1.0]})
    [chart] = charts.learning(replace(report_of(separate_accounts), log=log))
    assert chart.data[0]["y"] == pytest.approx([np.expm1(1e-4 * separate_accounts.metrics["periods_per_year"])])


def test_every_section_is_optional():
    nothing = pd.DataFrame()
    report = Report("bare", equity=curve([]), allocation=nothing, events=nothing, log=nothing)
    assert chapters(report) == {}
    assert b"<h1>bare</h1>" in render(report)
    assert b"Worst drawdown</button>" not in render(report_of(backtest(bars_of(100, 101, 102), "flat")))


def test_monthly_returns_run_from_close_to_close():
    equity = curve([100] * 30 + [110] + [99] * 29 + [0] * 320)
    first, second = cells(section(Report("", equity=equity), "Monthly returns").table)
    assert first[:5] + first[-1:] == ["2020", "+10.0%", "-10.0%", "-100.0%", "+0.0%", "-100.0%"]
    assert second == ["2021", "+0.0%", *[""] * 11, "+0.0%"]


def test_drawdowns_run_from_a_peak_to_its_recovery():
    found = worst_drawdowns(np.array([100, 100, 90, 95, 100, 120, 60, 90.0]))
    assert found == [(-0.5, 5, 6, None), (pytest.approx(-0.1), 1, 2, 4)]


def test_a_drawdown_names_the_symbol_that_lost_most():
    bars = several(A=bars_of(100, 100, 110, 99), B=bars_of(100, 100, 100, 60))
    report = report_of(backtest(bars, "buy-and-hold", fee_bps=0))
    [row] = cells(tables.from_exhibit(drawdowns_exhibit(report, report.equity)))
    # Of 21,000 at the peak, B lost 4,000 and A lost 1,100.
    assert row == ["-24.29%", "2020-01-03", "2020-01-04", "not yet", "1", "1", "B", "-19.05%", "A\xa0-5.24%", "Zoom"]


def test_costs_are_shown_by_kind():
    result = backtest(bars_of(100, 100), [1, 1], fee_bps=0, fee_fixed=30, slippage_bps=10)
    rows = cells(section(report_of(result), "Where the costs went").table)
    assert [row[1:] for row in rows] == [["30.00", "75%"], ["10.00", "25%"], ["0.00", "0%"], ["40.00", "100%"]]


def test_every_total_of_separate_accounts_is_that_of_the_mean_account_and_says_so(separate_accounts):
    report = report_of(separate_accounts)
    costs, sides = section(report, "Where the costs went"), section(report, "By side")
    paid = (separate_accounts.fills["fee"] + separate_accounts.fills["slippage"]).sum() / 3
    assert number(cells(costs.table)[-1][1]) == pytest.approx(paid, abs=0.01)
    assert number(cells(tables.metrics(report))[0][-1]) == pytest.approx(paid, abs=0.01)
    assert sum(number(row[2]) for row in cells(sides.table)) == pytest.approx(paid, abs=0.02)
    gain = separate_accounts.equity.iloc[-1] - 10_000
    assert sum(number(row[1]) for row in cells(sides.table)) == pytest.approx(gain, abs=0.02)
    assert all("mean of the 3 accounts" in note for note in (costs.note, sides.note, report.metrics_note))


def test_the_exposure_of_separate_accounts_is_over_all_their_equity(separate_accounts):
    report = report_of(separate_accounts)
    history = separate_accounts.history.query("symbol != '(total)'")
    values = (history["units"] * history["close"]).groupby(history["timestamp"])
    equity = 3 * separate_accounts.equity
    fills = separate_accounts.fills
    traded = (fills["units"].abs() * fills["price"]).groupby(fills["timestamp"]).sum()
    np.testing.assert_allclose(report.exposure["gross"], values.agg(lambda each: each.abs().sum()) / equity)
    np.testing.assert_allclose(report.exposure["net"], values.sum() / equity, atol=1e-12)
    np.testing.assert_allclose(report.exposure["turnover"], (traded / equity.shift()).fillna(0))
    positions = history.pivot(index="timestamp", columns="symbol", values="position")
    np.testing.assert_array_equal(report.positions, positions[list(report.ranking)])


def test_the_main_table_has_yearly_figures_and_explains_each_baseline(separate_accounts):
    table = tables.metrics(report_of(separate_accounts))
    shown = dict(zip((" ".join(cell.text.split()) for cell in table.header), cells(table)[0], strict=True))
    metrics = separate_accounts.metrics
    assert number(shown["Volatility a year"]) == pytest.approx(metrics["volatility"], abs=0.001)
    assert number(shown["Turnover a year"]) == pytest.approx(metrics["turnover"] / (299 / 24 / 365.25), abs=0.5)
    assert all(row[0].detail for row in table.rows[1:])


def test_a_saved_report_says_what_produced_it_without_naming_folders(tmp_path):
    random_bars(300).to_parquet(path := tmp_path / "prices.parquet")
    result = backtest(path, "momentum", slippage_bps=3, stop_loss=0.05)
    result.save(tmp_path / "out")
    page = html.unescape((tmp_path / "out" / "report.html").read_text().split("</main>")[0])
    facts = dict(re.findall("<dt>([^<]*)</dt><dd>([^<]*)</dd>", page))
    assert "<h1>Backtest of momentum on prices.parquet</h1>" in page
    assert [number(facts[name]) for name in ("fee_bps", "slippage_bps", "stop_loss")] == [5, 3, 0.05]
    assert facts["SHA-256"] == result.provenance.data["sha256"]
    assert facts["Bars"].startswith("300 of 1h")
    assert facts["To repeat it"].startswith("tradesim backtest prices.parquet --policy momentum")
    assert str(tmp_path) not in page
    assert "bars of asset" not in page


def test_no_two_curves_get_one_colour():
    names = [*BASELINE_COLOURS, "mine", "yours"]
    assert len(set(curve_colours("policy", names).values())) == len(names) + 1


def test_a_holder_keeps_its_share_until_its_next_row():
    equity = curve([1, 1, 1, 1])
    rows = {"timestamp": equity.index[[0, 1, 1, 2]], "holder": ["a", "a", "b", "a"], "share": [1, 0.75, 0.25, 0]}
    pane = explorer_data(render(Report("", equity=equity, allocation=pd.DataFrame(rows))))["panes"][-1]
    shares = {line["name"]: list(line["values"]) for line in pane["lines"]}
    assert shares == {"a": [1, 0.75, 0, 0], "b": [0, 0.25, 0.25, 0.25]}


def test_what_a_policy_learned_is_drawn():
    bars = planted_signal(1000, 0.1, seed=0)
    report = report_of(backtest(bars, lambda seen: 1 + (seen[0] > -2), features=["feature_signal", "gap"]))
    learned = section(report, "What it learned")
    assert "in effect buy-and-hold" in learned.remarks[0]
    assert learned.charts[0].data[0]["y"][0] == "feature_signal"
    assert len(section(report, "Position against the strongest features").charts[0].data[0]["x"]) == 10


@pytest.mark.slow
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
    assert all(words in body("run") for words in ("tradesim train bars.parquet", "Sharpe ratio added by RL"))
    assert all(words in body("all") for words in ("Inconclusive: the policy has seen", "was trained on or chosen by"))
