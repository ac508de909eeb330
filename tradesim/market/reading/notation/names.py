"""The names that vendors give to each kind of column.

A role is what a column holds, such as "close" or "volume". Within a role, an earlier name is preferred to a later one.
"""

import re
import unicodedata
from functools import lru_cache

_ALIASES = {
    "timestamp": """
        open_time time_open timestamp ts_event unix unix_timestamp unix_time epoch datetime date_time date_and_time
        time_utc gmt_time utc_time date_utc datetime_utc timestamp_utc candle_date_time_utc start_time start_at
        starts_at start window_start begin begins_at period_start time_period_start candle_begin_time bar_time
        timestamp_ms time_ms local_time date time trade_date trading_date trade_time trading_day quote_date
        dlycaldt mthcaldt caldt yyyymm
        observation_date price_date as_of_date dates dtyyyymmdd yyyymmdd ts mts dt ds t day snapped_at utc
        datum fecha data tarih дата 日期 交易日期 日付 날짜 일자 zeit uhrzeit zeitstempel heure hora ora czas tijd
        время 时间 時間 時刻 hour minute hhmm hhmmss week month period
    """,
    "end_time": "close_time end_time time_close time_period_end period_end end",
    "available_at": """
        available_at available available_date known_at published_at published publish_date publication_date
        released_at release_date release_time filed filed_at filing_date realtime_start vintage_date
    """,
    "symbol": "symbol ticker symbols tickers sym tic ts_code ticker_symbol pair trading_symbol 股票代码 证券代码 代码",
    # Taken as the symbol only where times repeat: a continuous future also has a column for its contract.
    "possible_symbol": """
        instrument asset code stock security secid coin market product product_id contract name ric isin permno
        stock_code sec_code security_code 종목코드 코드 銘柄コード コード 股票代號 證券代號
        currency_pair company s t instrument_id asset_id item_id unique_id id
    """,
    "open": """
        open open_price opening opening_price price_open px_open o first eroffnung eroeffnung eroffnungskurs erster
        eroffn ouverture ouv apertura abertura otwarcie acilis açılış откр открытие 开盘 开盘价 開盤 開盤價 始値 시가
    """,
    "high": """
        high high_price highest highest_price price_high px_high day_high hi h max maximum hoch hochstkurs tageshoch
        hoechstkurs haut plus_haut maximo maxima massimo najwyzszy hoog yuksek
        макс максимум 最高 最高价 最高價 高値 고가
    """,
    "low": """
        low low_price lowest lowest_price price_low px_low day_low lo l min minimum tief tiefstkurs tagestief
        bas plus_bas minimo minima najnizszy laag dusuk мин минимум 最低 最低价 最低價 安値 저가
    """,
    "close": """
        close close_price closing closing_price price_close close_last px_last px_close
        close_close_price_adjusted_for_splits c last last_price latest trade_price price settle settlement
        prc dlyprc mthprc
        schluss schlusskurs zuletzt letzter kurs cloture fermeture dernier cierre ultimo fechamento chiusura
        zamkniecie slot slotkoers kapanis kapanış simdi закрытие цена 收盘 收盘价 收盤 收盤價 終値 종가
    """,
    "adj_close": """
        adj_close adjusted_close close_adj close_adjusted adjusted adj_close_price adjusted_closing_price
        adj_close_adjusted_close_price_adjusted_for_splits_and_dividend_and_or_capital_gain_distributions
    """,
    "volume": """
        stuck stucke stueck stuecke stuckzahl stueckzahl
        volume base_volume volume_base volume_from real_volume vol total_volume volume_traded traded_volume px_volume
        candle_acc_trade_volume shares_traded total_traded_quantity tick_volume tick_vol v
        dlyvol mthvol tottrdqty ttl_trd_qnty
        volumen volumi wolumen hacim объем 成交量 交易量 出来高 거래량
    """,
    "returns": "ret dlyret mthret return returns total_return daily_return monthly_return simple_return",
    "delisting_return": "delisting_return dlret delret delist_return",
    "crsp_price": "prc dlyprc mthprc",
    "pre_close": "pre_close pre_close_price 前收盘 前收盘价 昨收 昨收价 昨收盘",
    "adj_factor": "adj_factor adjust_factor cumulative_adj_factor hfq_factor qfq_factor cfacpr 复权因子",
    "series": "series",
    "instrument_id": "instrument_id",
    "funding_rate": "funding_rate last_funding_rate",
    "funding_hours": "funding_interval_hours",
    "spread_bps": "spread_bps",
    "risk_free": "risk_free",
    "dividend": "dividend dividends div_cash cash_dividend dividend_amount ex_dividend",
    "capital_gain": "capital_gains",
    "split": "split splits stock_splits stock_split split_ratio split_factor split_coefficient",
    "contract": "contract contract_code contract_id contract_month contract_symbol active_contract",
}
_HEADER_ROLES = (
    "timestamp", "end_time", "symbol", "open", "high", "low", "close", "adj_close", "volume", "returns", "pre_close",
    "funding_rate", "spread_bps", "risk_free",
)  # fmt: skip
_UNIT_SUFFIX_PENALTY = 1_000  # added to the rank of a name that matches only without its unit


def fold_text(text: str) -> str:
    """Return the text in lower case and without accents."""
    letters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


@lru_cache(maxsize=4_096)
def normalize_name(name: str) -> str:
    """Return a column name without case, accents, punctuation or numbering. `<CLOSE>` and `4. close` give `close`."""
    unnumbered = re.sub(r"^\d+[a-z]?\. ", "", fold_text(name.strip()))
    return "".join(letter for letter in unnumbered if letter.isalnum() or letter == "%")


_RANKS = {
    role: {normalize_name(name): rank for rank, name in enumerate(names.split())} for role, names in _ALIASES.items()
}


def role_rank(name: str, role: str) -> int | None:
    """Return how well a column name suits a role such as "close", where 0 is best, or None if it does not suit it.

    A name that matches only without its unit, as `Close (USD)` does, ranks below every name that matches outright.
    """
    ranks = _RANKS[role]
    rank = ranks.get(normalize_name(name))
    if rank is not None:
        return rank
    if "(" not in name and "[" not in name:
        return None
    rank = ranks.get(normalize_name(without_unit(name)))
    return None if rank is None else _UNIT_SUFFIX_PENALTY + rank


def without_unit(name: str) -> str:
    """Return a column name without a unit in brackets, such as that of `Close (USD)`. A percent sign is kept."""
    return re.sub(r"[(\[][^%]*[)\]]", "", name)


def has_role(name: str) -> bool:
    """Return whether a column name is one that vendors use for any role at all."""
    return matches_role(name, *_RANKS)


def matches_role(name: str, *roles: str) -> bool:
    """Return whether a column name is one that vendors use for any of these roles, such as "Last" for "close"."""
    return any(role_rank(name, role) is not None for role in roles)


def is_header_name(name: str) -> bool:
    """Return whether a cell is a known name of a main column, such as "Date", and so suggests a header line."""
    return matches_role(name, *_HEADER_ROLES)
