"""The report in Chromium, where the mouse really hovers and the tooltips are compared with the backtest's files."""

import os
import shutil
from dataclasses import replace
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest

from tests.support.bars import random_bars, several
from tests.support.reports import MARKUP, Reader, number
from tradesim import backtest, load_bars
from tradesim.backtesting.tables import symbol_tables
from tradesim.evaluation.comparison import Comparison
from tradesim.evaluation.reporting import build_report
from tradesim.market.periods import Period
from tradesim.market.synthetic import band_rule, planted_signal, relative_signal
from tradesim.report import Exhibit, Headline, Report, write_report

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::tradesim.Notice")]

QUIET_BROWSER = (
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
)
MONTH = pd.Timedelta(days=30)
CENT = 0.0051
BASIS_POINT = 0.51e-4


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not (chromium and find_spec("playwright")):
        give_up = pytest.fail if os.environ.get("TRADESIM_REQUIRE_BROWSER") else pytest.skip
        give_up("These tests need Playwright, and chromium on PATH.")
    playwright = import_module("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=QUIET_BROWSER)
        yield browser
        browser.close()


@pytest.fixture
def read(browser, tmp_path):
    """Open a report offline, in a zone that is not its own. It must raise no error and make no request."""
    readers = []

    def read(report, width=1280, **options):
        write_report(path := tmp_path / "report.html", report)
        viewport = {"width": width, "height": 720}
        page = browser.new_page(viewport=viewport, timezone_id="Asia/Tokyo", offline=True, **options)
        readers.append(Reader(page, path))
        return readers[-1]

    yield read
    for reader in readers:
        reader.page.close()
        assert reader.faults == []


def saved(result, folder):
    """Return the result's report, and its equity.parquet and fills.parquet as they are read back."""
    result.save(folder)
    report = build_report(Comparison([result]), "mine", "A backtest")
    return report, pd.read_parquet(folder / "equity.parquet"), pd.read_parquet(folder / "fills.parquet")


def assert_tooltip_matches(entries, bar, fills):
    """Compare a tooltip with one symbol's row of equity.parquet, and its rows of fills.parquet at that time."""
    shown = dict(entries)
    assert number(shown[f"{bar['symbol']} close"]) == pytest.approx(bar["close"], rel=1e-6)
    assert number(shown["held"]) == pytest.approx(bar["position"], abs=BASIS_POINT)
    assert number(shown["units held"]) == pytest.approx(bar["units"], rel=1e-6)
    assert number(shown["target"]) == pytest.approx(bar["decision"], abs=BASIS_POINT)

    own = fills[(fills["symbol"] == bar["symbol"]) & (fills["timestamp"] == bar["timestamp"])]
    sizes = [(label, *map(number, text.split(" at "))) for label, text in entries if label in ("buy", "sell")]
    signed = [(units if side == "buy" else -units, price) for side, units, price in sizes]
    np.testing.assert_allclose(np.reshape(signed, (-1, 2)), own[["units", "price"]], rtol=1e-6)
    costs = [number(text) for label, text in entries if label == "costs"]
    assert costs == pytest.approx(list(own["fee"] + own["slippage"]), abs=CENT)
    words = {"order": "the policy's order", "resize": "resized to its target", "stop_loss": "stop loss"}
    assert [text for label, text in entries if label == "reason"] == [words[reason] for reason in own["reason"]]


def assert_readable(reader):
    assert reader.clipped_tables() == []
    assert reader.width() == 1280
    colours = reader.line_colours()
    assert len(set(colours.values())) == len(colours) > 5


def test_one_symbols_tooltips_and_lines_are_those_of_its_files(read, tmp_path):
    bars = load_bars().query("symbol == 'AAPL'")
    report, history, fills = saved(backtest(bars, "momentum", stop_loss=0.08, slippage_bps=3), tmp_path / "out")
    reader = read(report)
    assert_readable(reader)
    by_time = history.set_index("timestamp", drop=False)
    assert reader.drawn("equity", "mine").to_numpy() == pytest.approx(history["equity"].to_numpy(), rel=1e-8)
    assert reader.drawn("position", "held").to_dict() == by_time["position"].to_dict()
    assert reader.drawn("price", "forced exit").index.equals(pd.Index(fills.query("reason != 'order'")["timestamp"]))
    assert sum(len(reader.drawn("price", kind)) for kind in ("buy", "sell", "forced exit")) == len(fills)

    # Zoomed out, several bars share a pixel. Whichever the tooltip names, its figures are that bar's.
    for time in history["timestamp"].iloc[:-9].sample(4, random_state=0):
        date, entries = reader.hover("equity", time)
        assert abs(pd.Timestamp(date, tz="UTC") - time) < pd.Timedelta(days=6)
        assert number(dict(entries)["mine"]) == pytest.approx(by_time.loc[date, "equity"], abs=CENT)
        assert number(dict(entries)["trend"]) == pytest.approx(report.baselines["trend"][date], abs=CENT)
        assert_tooltip_matches(entries, by_time.loc[date], fills)

    depth = by_time["equity"] / by_time["equity"].cummax() - 1
    for time in fills.groupby("reason").sample(2, random_state=0)["timestamp"]:
        reader.zoom(max(time - MONTH, by_time.index[0]), min(time + MONTH, by_time.index[-1]))
        date, entries = reader.hover("price", time)
        assert date == f"{time:%Y-%m-%d}"
        assert number(dict(entries)["drawdown"]) == pytest.approx(depth[time], abs=BASIS_POINT)
        assert_tooltip_matches(entries, by_time.loc[time], fills)


def test_a_portfolios_tooltips_are_those_of_its_files_and_its_charts_zoom_together(read, tmp_path):
    report, history, fills = saved(backtest(None, "momentum", portfolio=True), tmp_path / "out")
    reader = read(report)
    assert_readable(reader)
    equity = history.query("symbol == '(total)'").set_index("timestamp")["equity"]
    weights = history.query("symbol != '(total)'").pivot(index="timestamp", columns="symbol", values="position")
    traded = (fills["units"].abs() * fills["price"]).groupby(fills["timestamp"]).sum()
    turnover = (traded / equity.shift()).fillna(0)
    assert reader.drawn("exposure", "gross").to_numpy() == pytest.approx(weights.abs().sum(axis=1), abs=1e-5)
    assert reader.drawn("turnover", "turnover").max() == pytest.approx(turnover.max(), rel=1e-5)
    risk = pd.read_parquet(tmp_path / "out" / "risk.parquet")
    for name in risk.columns.drop("timestamp"):
        kind, measure = name.split("_")
        assert reader.drawn(measure, f"{kind} {measure}").max() == pytest.approx(risk[name].max(), rel=1e-5)

    drawn = fills[fills["timestamp"] < "2013"].sample(3, random_state=0)
    cases = [("IBM", pd.Timestamp(day, tz="UTC")) for day in ("2003-12-10", "2008-10-09")]
    for symbol, time in [*cases, *zip(drawn["symbol"], drawn["timestamp"], strict=True)]:
        reader.zoom(time - MONTH, time + MONTH)
        height = (report.ranking.index(symbol) + 0.5) / len(report.ranking)
        reader.page.mouse.click(*reader.place("positions", time, height))  # which charts that symbol
        reader.wait()
        date, entries = reader.hover("positions", time, height)
        shown = dict(entries)
        assert date == f"{time:%Y-%m-%d}"
        assert number(shown["mine"]) == pytest.approx(equity[time], abs=CENT)
        held = weights.loc[time]
        expected = [held[symbol], held.abs().sum(), held.sum(), turnover[time]]
        figures = [number(shown[label]) for label in (symbol, "gross", "net", "turnover")]
        assert figures == pytest.approx(expected, abs=BASIS_POINT)
        bar = history[(history["symbol"] == symbol) & (history["timestamp"] == time)].iloc[0]
        assert_tooltip_matches(entries, bar, fills)
        # Any chart's tooltip says what the whole account held.
        listed = {label: number(text) for label, text in reader.hover("equity", time)[1] if label in held}
        assert listed == pytest.approx(held[held.abs() > 0].to_dict(), abs=BASIS_POINT)

    # Each cell of the heat map is the weight at the latest bar, and neither a mean nor a later one.
    times, cells = reader.page.locator("#positions .chart").evaluate("chart => [chart.data[0].x, chart.data[0].z]")
    latest = weights.fillna(0).reindex(pd.to_datetime(times, utc=True), method="ffill")
    np.testing.assert_allclose(np.transpose(cells), latest[list(report.ranking)], atol=1e-6)

    trough = (equity / equity.cummax()).idxmin()
    peak = equity[:trough].idxmax()
    assert f"{peak:%Y-%m-%d}{trough:%Y-%m-%d}" in reader.page.locator(".card", has_text="Bars falling").text_content()
    reader.choose("GOOG")
    reader.press("Worst drawdown")
    panes = ("equity", "drawdown", "exposure", "turnover", "positions", "price", "position")
    [(start, end)] = {tuple(pd.to_datetime(reader.axis_range(pane, "x"), utc=True)) for pane in panes}
    assert peak - 8 * MONTH < start < peak < trough < end < trough + 8 * MONTH
    low, high = reader.axis_range("equity", "y")
    assert low < equity[trough] < equity[peak] < high < report.baselines["equal-weight"].max() / 2  # y follows
    profits = history.pivot(index="timestamp", columns="symbol", values="equity").drop(columns="(total)")
    assert reader.page.input_value("#symbol") == (profits.loc[trough] - profits.loc[peak]).idxmin()
    reader.page.check("#all-symbols")
    in_view = fills["timestamp"].between(start, end).sum()
    assert reader.page.locator("#fills .count").text_content() == f"1 to 10 of {in_view:,}"

    reader.page.mouse.move(*reader.place("drawdown", peak))
    reader.page.mouse.down()
    reader.page.mouse.move(*reader.place("drawdown", peak + 6 * MONTH))
    reader.page.mouse.up()
    reader.wait()
    start, end = pd.to_datetime(reader.axis_range("price", "x"), utc=True)
    assert max(abs(start - peak), abs(end - peak - 6 * MONTH)) < pd.Timedelta(days=3)


def test_fills_and_closes_keep_their_own_times_where_markets_stamp_a_day_hours_apart(read, tmp_path):
    early = random_bars(40, every="D")
    early["timestamp"] += pd.Timedelta(hours=6)
    late = random_bars(40, seed=1, every="D")
    late["timestamp"] += pd.Timedelta(hours=21)
    result = backtest(several(early=early, late=late), "random")
    report, _, fills = saved(result, tmp_path / "out")
    assert set(report.equity.index[:-1].hour) == {6}  # Each late bar goes with the next morning's.
    reader = read(report)
    reader.choose("late")
    times = fills.query("symbol == 'late'")["timestamp"]
    listed = reader.page.locator("#fills td:first-child").all_text_contents()
    assert listed == [f"{time:%Y-%m-%d} 21:00" for time in times[:10]]
    next_morning = times.iloc[5] + pd.Timedelta(hours=9)
    date, entries = reader.hover("price", next_morning)
    assert (date, dict(entries)["its bar"]) == (f"{next_morning:%Y-%m-%d} 06:00", listed[5])


@pytest.fixture(scope="module")
def full_report():
    """Every section, with markup wherever a user's text can go, on bars that span a change of the clocks."""
    start = "2020-10-25"
    bars = several(**{MARKUP: random_bars(400, start=start), "plain": random_bars(400, seed=1, start=start)})
    bars["timestamp"] = bars["timestamp"].dt.tz_convert("America/New_York")
    comparison = Comparison([backtest(bars, "random", seed=seed) for seed in range(2)])
    report = build_report(comparison, MARKUP, MARKUP, [(MARKUP, Period.parse("2020-10-26", "2020-10-30"))])
    times = report.equity.index[[0, 200]]
    curve = pd.Series([1.0, 0.5], pd.Index([1e4, 1e7], name=MARKUP), name=MARKUP)
    return replace(
        report,
        warnings=[MARKUP],
        headlines=[Headline(MARKUP, "1", MARKUP), *report.headlines],
        provenance={MARKUP: {MARKUP: MARKUP + 200 * "f"}},
        exhibits=[Exhibit(MARKUP, pd.DataFrame({MARKUP: [MARKUP]}), MARKUP, curve=curve), *report.exhibits],
        in_sample={MARKUP: report.equity},
        spread=pd.DataFrame({"fold": [1, 2], "seed": 0, "total_return": [0.1, -0.1]}),
        log=pd.DataFrame({"step": [1, 2], "diversity": [0.9, 0.6], "validation_return_bps": [None, 1.0]}),
        allocation=pd.DataFrame({"timestamp": times, "holder": [MARKUP, "v2"], "share": 0.5}),
        events=pd.DataFrame({"timestamp": times, "kind": [MARKUP, "promotion"], "version": "v2", "reason": MARKUP}),
        dependence=pd.Series({MARKUP: 0.9, "gap": 0.1}, name=MARKUP),
        responses={MARKUP: pd.Series([-1.0, 1.0], [-0.8, 0.8])},
    )


def test_text_stays_text_and_times_keep_their_own_zone_in_both_themes(read, full_report):
    reader = read(full_report)
    page = reader.page
    assert_readable(reader)
    assert page.locator("h2").first.text_content().startswith("No edge")
    assert page.locator(".small-chart .js-plotly-plot").count() == page.locator(".small-chart").count() >= 7
    reader.choose(MARKUP)
    for place in ("h1", "h3", "#warnings li", "dt", "option", "td", "#fills td", ".legendtext", ".annotation-text"):
        assert MARKUP in page.locator(place).all_text_contents(), place
    assert MARKUP in page.locator(".small-chart .ytick").all_text_contents()

    promoted = full_report.equity.index[200].tz_convert("America/New_York")
    reader.zoom(promoted - pd.Timedelta(days=2), promoted)
    date, entries = reader.hover("capital", promoted, height=0.75)
    assert date == "2020-11-02 03:00 (UTC-5)"
    assert {("v2", "50.00%"), ("promotion", f"2020-11-02 03:00, v2: {MARKUP}")} <= set(entries)
    assert number(dict(entries)[f"{MARKUP} (mean of 2)"]) == pytest.approx(full_report.equity[promoted], abs=CENT)
    assert page.locator("main b").count() == 0

    # 01:00 came twice that night, and the arrow keys reach both.
    reader.hover("drawdown", pd.Timestamp("2020-11-01 00:00"))
    page.locator("#panes").evaluate("panes => panes.focus({preventScroll: true})")
    for expected in ("2020-11-01 01:00 (UTC-4)", "2020-11-01 01:00 (UTC-5)"):
        page.keyboard.press("ArrowRight")
        assert reader.tooltip()[0] == expected

    light_colours = reader.line_colours()
    page.click("#theme")
    reader.wait()
    assert_readable(reader)
    assert not set(reader.line_colours().values()) & set(light_colours.values())


def test_a_dark_phone_zooms_by_buttons_and_reads_a_bar_by_tapping(read, full_report):
    reader = read(full_report, 375, color_scheme="dark", has_touch=True)
    page = reader.page
    assert reader.width() == 375
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 19, 26)"
    assert page.locator("#ranges button:visible").all_text_contents() == ["All", "Worst drawdown", "1W", "1D"]

    page.get_by_role("button", name="1D").tap()
    reader.wait()
    last = full_report.equity.index[-1].tz_convert("America/New_York")
    start, end = pd.to_datetime(reader.axis_range("position", "x"))
    assert (end, end - start) == (last.tz_localize(None), pd.Timedelta(days=1))
    time = last - pd.Timedelta(hours=7)
    page.touchscreen.tap(*reader.place("equity", time))
    date, entries = reader.tooltip()
    assert date.startswith(f"{time:%Y-%m-%d %H:%M}")
    assert number(dict(entries)["first seed"]) == pytest.approx(full_report.seeds[0][time], abs=CENT)
    box = page.locator("#tooltip").bounding_box()
    assert 0 <= box["x"] < box["x"] + box["width"] <= 375


def test_a_million_bars_fit_in_fifteen_megabytes_and_only_true_bars_are_shown(read, tmp_path):
    bars = planted_signal(1_000_000, 0.05, seed=0)
    result = backtest(bars, band_rule(bars["feature_signal"].to_numpy(), 0.5))
    equity = result.equity
    baselines = {f"baseline {number}": equity * (1 + number / 7) for number in range(1, 6)}
    reader = read(Report("big", equity=equity, baselines=baselines, symbols=symbol_tables(result.records)))
    assert 13.5e6 < (tmp_path / "report.html").stat().st_size < 15e6
    assert "of the 1,000,000 bars" in reader.page.locator("#thinned").text_content()

    drawn = reader.drawn("equity", "policy")
    assert drawn.to_numpy() == pytest.approx(equity[drawn.index].to_numpy(), rel=1e-8)
    assert (drawn.min(), drawn.max()) == pytest.approx((equity.min(), equity.max()), rel=1e-8)
    assert reader.drawn("drawdown", "drawdown").min() == pytest.approx(result.metrics["max_drawdown"], rel=1e-6)

    history = result.history.set_index("timestamp", drop=False)
    day = pd.Timedelta(days=1)
    trough = (equity / equity.cummax()).idxmin()
    far_away = equity.index[(equity.index.get_loc(trough) + 500_000) % 1_000_000]
    for time, is_whole in ((trough, True), (far_away, False)):
        reader.zoom(time - 5 * day, time + day)
        drawn = reader.drawn("price", "close")
        assert drawn.hasnans != is_whole  # A line breaks where bars were left out.
        assert (len(drawn) == 7 * 24) == is_whole
        date, entries = reader.hover("price", time)
        assert_tooltip_matches(entries, history.loc[date], result.fills)

    # Baselines that are far from the policy in this view would flatten it, until all are shown as returns.
    assert reader.page.locator("#off-scale").text_content().endswith("baseline 4, baseline 5")
    reader.page.check("#rebase")
    reader.wait()
    returns = reader.drawn("equity", "baseline 5").dropna()
    in_view = equity[returns.index]
    assert returns.to_numpy() == pytest.approx(in_view / in_view.iloc[0] - 1, abs=1e-7)


def test_any_of_500_symbols_can_be_charted_and_the_best_and_worst_come_first(read):
    bars = relative_signal(500, 400, 0.1, seed=0)
    weights = dict(zip(bars["symbol"].unique(), np.linspace(-0.002, 0.002, 500), strict=True))
    result = backtest(bars, weights, portfolio=True, rebalance="1w")
    reader = read(build_report(Comparison([result]), "wide", ""))
    page = reader.page
    assert_readable(reader)
    ranking = list(pd.DataFrame(result.metrics["symbols"]).loc["profit"].sort_values(ascending=False).index)
    options = page.locator("option").all_text_contents()
    assert (options[:20], sorted(options)) == (ranking[:10] + ranking[:-11:-1], sorted(ranking))

    table = page.locator(".card", has_text="From the best to the worst")
    assert table.locator("[data-symbol]:visible").all_text_contents() == ranking[:10] + ranking[-10:]
    table.get_by_text("Show 480 more rows").click()
    table.locator("[data-symbol]").nth(250).click()
    reader.wait()
    own = result.history[result.history["symbol"] == ranking[250]]
    assert reader.drawn("price", "close").to_numpy() == pytest.approx(own["close"].to_numpy(), rel=1e-8)
    assert reader.clipped_tables() == []
    script = files("tradesim.report").joinpath("scripts/format.js").read_text(encoding="utf-8")
    amounts = page.evaluate(f"() => {{ {script}; return [0, 0.00123, -0.004, 1234.5].map(money); }}")
    assert amounts == ["0.00", "0.0012", "-0.0040", "1,234.50"]
