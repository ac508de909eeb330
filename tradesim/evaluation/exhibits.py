"""Makes the tables of a report from a policy's backtests. To add one, write a function and list it in `exhibits`.

With separate accounts, money is that of the mean account, as in the equity curve, unless a row names one symbol.
"""

from collections.abc import Sequence
from functools import partial

import pandas as pd

from tradesim.backtesting.baselines import benchmark_name
from tradesim.backtesting.metrics import cagr, format_percent
from tradesim.backtesting.run import run_jobs
from tradesim.errors import InputError
from tradesim.evaluation import attribution
from tradesim.evaluation.comparison import Comparison
from tradesim.evaluation.result import BacktestResult, PortfolioResult, shown_risk
from tradesim.evaluation.text import CONFLICTS, market_name
from tradesim.market.periods import YEAR_NS
from tradesim.report.contents import Chapter, Exhibit
from tradesim.validation.capacity import capacity_caveats
from tradesim.validation.reference.wording import describe_periods
from tradesim.validation.statistics import interquartile_mean
from tradesim.validation.stress import describe_stress

TRADES_LISTED = 5  # of the best, and of the worst
ACCOUNT_COLUMNS = ["total_return", "sharpe", "max_drawdown", "trades", "exposure", "max_leverage", "costs"]
LEG_COLUMNS = ["profit", "costs", "turnover", "trades", "exposure", "mean_weight"]
RISK_KINDS = ("predicted", "realised")
COST_KINDS = {"fees": "Fees", "slippage": "Spread, slippage and impact", "financing": "Borrowing and funding"}


def exhibits(comparison: Comparison, symbols: pd.DataFrame) -> list[Exhibit]:
    """Return the tables that every kind of report has, in order. `symbols` is the table from `symbols_table`."""
    # These two take longest, and one is mostly compiled code while the other is not.
    by_side, capacity = run_jobs([partial(_by_side, comparison), partial(_capacity, comparison)], comparison.records[0])
    return [
        _by_year(comparison),
        _benchmark(comparison),
        _factors(comparison),
        _stress(comparison),
        _limits(comparison),
        *_risk(comparison),
        _costs(comparison),
        by_side,
        _orders(comparison),
        _symbols(comparison, symbols),
        _best_and_worst_trades(comparison),
        capacity,
    ]


def years_of(comparison: Comparison) -> float:
    """Return the length of the backtests in years."""
    return (comparison.period.end - comparison.period.start) / YEAR_NS


def symbols_table(results: Sequence[BacktestResult]) -> pd.DataFrame:
    """Return each symbol's metrics, the most profitable first. They are interquartile means over any seeds."""
    columns = LEG_COLUMNS if isinstance(results[0], PortfolioResult) else ACCOUNT_COLUMNS
    seeds = [pd.DataFrame(result.metrics["symbols"]).T[columns].astype(float) for result in results]
    table = seeds[0]
    if len(seeds) > 1:
        means = interquartile_mean([seed.fillna(0).to_numpy() for seed in seeds])
        table = pd.DataFrame(means, table.index, columns)
    return table.sort_values(columns[0], ascending=False, kind="stable")


def describe_money(comparison: Comparison) -> str:
    """Return the sentence that says whose money a total is, or "" if there is only one account."""
    accounts = len(comparison.records[0])
    if accounts == 1:
        return ""
    return f"Money is the mean of the {accounts:,} accounts, as equity is. Trades are counted over all."


def _describe_first_seed(comparison: Comparison) -> str:
    """Return the sentence that says that a table is of the first seed alone, or "" if there is only one."""
    return "This is the first seed alone." if len(comparison.records) > 1 else ""


def _sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _by_year(comparison: Comparison) -> Exhibit:
    """Return the table of each calendar year's return, beside the benchmark's."""
    benchmark = benchmark_name(comparison.simulation.settings)
    note = "The first and the last may be parts of a year."
    formats = {"benchmark_return": (benchmark.capitalize(), "+,.2%"), "total_return": ("Return", "+,.2%")}
    return Exhibit("By year", attribution.by_year(comparison), note, formats=formats)


def _benchmark(comparison: Comparison) -> Exhibit:
    """Return the table of how the policy tracked the user's benchmark. It is empty if there is none."""
    benchmark = comparison.verdict["benchmark"]
    formats = {
        "name": ("Benchmark", ""),
        "active_return": ("Active return a year", "+z,.2%"),
        "tracking_error": ("Tracking error a year", ",.2%"),
        "information_ratio": ("Information ratio", "z.2f"),
        "beta": ("Beta", "z.2f"),
    }
    note = (
        "The active return is the policy's return less the benchmark's, and the tracking error is its volatility. "
        "The information ratio is the first divided by the second."
    )
    table = pd.DataFrame([benchmark] if benchmark else [], columns=list(formats))
    return Exhibit("Against the benchmark", table, note, formats=formats)


def _factors(comparison: Comparison) -> Exhibit:
    """Return the table of the policy's loading on each of the user's factors. It is empty if there are none."""
    factors = comparison.verdict["factors"]
    if factors is None:
        return Exhibit("Factor loadings", pd.DataFrame())
    table = pd.DataFrame({"loading": factors["loadings"], "interval": factors["loading_intervals"]})
    if factors["yearly"] is None:
        alpha = "{:+z.2f} bp a bar (95% interval {:+z.2f} to {:+z.2f})".format(factors["bps"], *factors["interval_bps"])
    else:
        low, high = map(format_percent, factors["yearly_interval"])
        alpha = f"{format_percent(factors['yearly'])} a year (95% interval {low} to {high})"
    note = (
        "A loading of 0.5 means that the policy gains 0.5% when that factor gains 1% and the others stand still. "
        f"Over {describe_periods(factors)}, the factors explain {factors['r_squared']:.0%} of the variance of its "
        f"returns. They leave an alpha of {alpha}. "
        "The verdict's alpha also allows for holding the traded symbols, and for any benchmark."
    )
    formats = {"factor": ("Factor", ""), "loading": ("Loading", "+z.2f"), "interval": ("95% interval", "+z.2f")}
    return Exhibit("Factor loadings", table.reset_index(names="factor"), note, formats=formats)


def _capacity(comparison: Comparison) -> Exhibit:
    """Return the table and the curve of the Sharpe ratio against the starting cash. It is empty without trades."""
    if not comparison.summary["metrics"]["trades"]:
        return Exhibit("Capacity", pd.DataFrame())
    try:
        table = comparison.capacity
    except InputError as error:
        return Exhibit("Capacity", pd.DataFrame({"Not measured": [str(error)]}), chapter=Chapter.TRADING)
    note = _sentences(
        "The same decisions, replayed with more money. Each order also moves the price against itself, by the "
        "symbol's volatility over one bar times the square root of the order's share of a bar's volume.",
        "Each symbol's account starts with this cash." if len(comparison.records[0]) > 1 else "",
        *capacity_caveats(table, comparison.records[0]),
    )
    formats = {"cash": ("Starting cash", ",.0f"), "cut_orders": ("Orders cut short", ",.0f")}
    curve = table["sharpe"].dropna().rename("Sharpe ratio").rename_axis("Starting cash")
    return Exhibit("Capacity", table.reset_index(), note, Chapter.TRADING, formats, curve)


def _stress(comparison: Comparison) -> Exhibit:
    """Return the table of what the same decisions would have earned at other costs, or a bar later."""
    rows = describe_stress(comparison.summary["stress"]) if comparison.summary["metrics"]["trades"] else []
    years = years_of(comparison)
    yearly = [(condition, total, None if total is None else cagr(1 + total, years)) for condition, total in rows]
    note = "The same decisions, replayed in other conditions. The policy is not asked again."
    return Exhibit("Stress", pd.DataFrame(yearly, columns=["", "total_return", "cagr"]), note)


def _risk(comparison: Comparison) -> list[Exhibit]:
    """Return a portfolio's tables of predicted and realised risk, and of each symbol's share of it."""
    if not comparison.simulation.settings.portfolio:
        return []
    heading = "Predicted and realised"
    risk = shown_risk(comparison.policy.results[0])
    if risk is None:
        reason = "The risk model of so many bars takes some seconds. Read result.risk in Python before saving."
        return [Exhibit(heading, pd.DataFrame({"Not measured": [reason]}), chapter=Chapter.RISK)]

    target = comparison.simulation.settings.portfolio_vol
    rows = [
        (kind.capitalize(), risk.summary[f"{kind}_volatility"], risk.summary[f"{kind}_beta"]) for kind in RISK_KINDS
    ]
    note = _sentences(
        "The risk model predicts from the weights held at each close, and from past bars only.",
        f"The market is {market_name(risk.summary)}.",
        f"The target, portfolio_vol, is {100 * target:g}%." if target else "",
        _describe_first_seed(comparison),
    )
    table = pd.DataFrame(rows, columns=["", "volatility", "beta"])
    overall = Exhibit(heading, table, note, Chapter.RISK, {"beta": ("Beta to the market", "z.2f")})

    note = _sentences(
        "Each symbol's share of the predicted variance. One that hedges the others has a negative share.",
        _describe_first_seed(comparison),
    )
    shares = risk.shares_table().sort_values("share", ascending=False, kind="stable")
    formats = {"share": ("Over all bars", "z.1%"), "last_share": ("At the last close", "z.1%")}
    return [overall, Exhibit("Shares of the risk", shares, note, Chapter.RISK, formats, is_ranking=True)]


def _limits(comparison: Comparison) -> Exhibit:
    """Return the table of how often each of a portfolio's limits acted. It is empty if none did."""
    counts = comparison.policy.results[0].metrics.get("limits") or {}
    rows = [(CONFLICTS.get(name, f"{name} changed the weights"), count) for name, count in counts.items() if count]
    note = _sentences("Several limits can act on one decision.", _describe_first_seed(comparison))
    table = pd.DataFrame(rows, columns=["", "decisions"])
    return Exhibit("How often each limit acted", table, note, Chapter.RISK, {"decisions": ("Decisions", ",")})


def _costs(comparison: Comparison) -> Exhibit:
    """Return the table of the money paid for each kind of cost, and its share of the total."""
    metrics = comparison.policy.results[0].metrics
    paid = {label: metrics[kind] for kind, label in COST_KINDS.items()}
    total = sum(paid.values())
    rows = [(label, amount, amount / total if total > 0 else None) for label, amount in paid.items()]
    rows.append(("Total", total, 1.0 if total > 0 else None))
    note = _sentences(describe_money(comparison), _describe_first_seed(comparison))
    table = pd.DataFrame(rows, columns=["", "costs", "share"])
    return Exhibit("Where the costs went", table, note, Chapter.TRADING, {"share": ("Share", ".0%")})


def _by_side(comparison: Comparison) -> Exhibit:
    """Return the table of what the long trades and the short trades made."""
    note = _sentences("Profit is after costs.", describe_money(comparison), _describe_first_seed(comparison))
    return Exhibit("By side", attribution.by_side(comparison.policy.results[0]), note, Chapter.TRADING)


def _orders(comparison: Comparison) -> Exhibit:
    """Return the table of the orders that did not fill, or filled in part. It is empty if there were none."""
    metrics = comparison.summary["metrics"]
    counts = {"Did not fill": metrics["unfilled_orders"], "Filled in part": metrics["partial_fills"]}
    table = pd.DataFrame(counts.items() if any(counts.values()) else [], columns=["", "orders"])
    return Exhibit("Orders", table, chapter=Chapter.TRADING, formats={"orders": ("Orders", ",.0f")})


def _symbols(comparison: Comparison, symbols: pd.DataFrame) -> Exhibit:
    """Return the table of each symbol's figures, from the best to the worst. It is empty for a single symbol."""
    table = symbols if len(symbols) > 1 else symbols.head(0)
    if "turnover" in table:
        table = table.assign(turnover=table["turnover"] / years_of(comparison))
        table = table.rename(columns={"turnover": "yearly_turnover"})
        note = "From the best to the worst. Profits are after costs."
    else:
        note = "From the best to the worst. Each row is that symbol's own account."
    formats = {"yearly_turnover": ("Turnover a year", ",.3f")}  # Each of many symbols has a small part of it.
    return Exhibit("Symbols", table.reset_index(names="symbol"), note, Chapter.TRADING, formats, is_ranking=True)


def _best_and_worst_trades(comparison: Comparison) -> Exhibit:
    """Return the table of the trades that made and lost the most, with why each ended."""
    trades = comparison.policy.results[0].trades
    chosen = trades["pnl"].nlargest(TRADES_LISTED).index.union(trades["pnl"].nsmallest(TRADES_LISTED).index)
    shown = trades.loc[chosen].sort_values("pnl", ascending=False)
    formats = {
        "entry_time": ("Entry", ""),
        "exit_time": ("Exit", ""),
        "entry_price": ("Entry price", ",.6g"),
        "exit_price": ("Exit price", ",.6g"),
        "bars_held": ("Bars held", ","),
        "pnl": ("Profit", "+,.2f"),
        "exit_reason": ("Ended by", ""),
    }
    table = shown[["symbol", "side", *formats]].assign(
        exit_time=shown["exit_time"].astype(object).where(~shown["open"], "still open"),
        exit_reason=shown["exit_reason"].where(~shown["open"], "").str.replace("_", " "),
    )
    note = _sentences(
        f"These are {len(table)} of {len(trades):,} trades. A trade is one position, from entry to exit.",
        "Its profit is in its symbol's own account." if len(comparison.records[0]) > 1 else "",
        _describe_first_seed(comparison),
    )
    return Exhibit("Best and worst trades", table, note, Chapter.TRADING, formats, zoom=("entry_time", "exit_time"))
