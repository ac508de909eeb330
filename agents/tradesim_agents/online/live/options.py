"""The options of `tradesim live`, and the checks that refuse a policy or a mode before any venue is contacted."""

import math
from dataclasses import dataclass

from tradesim.engine import STOPS
from tradesim.errors import InputError, format_list
from tradesim.market import DAY_NS
from tradesim.venues import is_local_url
from tradesim_agents.online.live.brokers.base import Needs
from tradesim_agents.online.live.types import Account, Mode
from tradesim_agents.online.settings import OnlineSettings

BROKERS = ("alpaca", "binance", "bybit")
DEFAULT_FEED = "sip"
MODE_NAMES = {Mode.DRY: "a dry run", Mode.DEMO: "--demo", Mode.REAL: "--real-money"}
# These need an order that rests at the venue, or one that is timed for the close.
_UNHANDLED = (*STOPS, "limit_bps", "flat_overnight")


@dataclass(frozen=True)
class LiveOptions:
    """Where to trade, and within what limits. The command's help describes each option."""

    broker: str
    mode: Mode = Mode.DRY
    url: str | None = None
    max_capital: float | None = None
    max_order: float | None = None
    every: str | None = None
    feed: str | None = None
    history_bars: int = 2000
    adopt: bool = False

    def __post_init__(self) -> None:
        if self.broker not in BROKERS:
            raise InputError(
                f"Live trading does not support {self.broker!r}. Give --broker alpaca for US stocks, or binance or "
                "bybit for perpetual futures. For any other broker, `tradesim orders` gives the orders to place."
            )
        for flag, value in {"--max-capital": self.max_capital, "--max-order": self.max_order}.items():
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{flag} must be an amount of money above 0, not {value:g}.")
        if self.mode == Mode.REAL and self.max_capital is None:
            raise InputError("--real-money needs --max-capital, the most money that the policy may trade with.")
        if self.url is not None and not is_local_url(self.url) and self.mode != Mode.REAL:
            raise InputError(
                "Without --real-money, --url must be on this machine. Elsewhere it could be a real account."
            )

    def check_same_as(self, account: Account) -> None:
        """Refuse to trade a registry's account at another broker, in another mode or on another feed."""
        stored = _describe(account.broker, Mode(account.mode), account.has_url, account.feed)
        asked = _describe(self.broker, self.mode, self.url is not None, self.feed)
        if stored != asked:
            raise InputError(f"This registry trades on {stored}, and not on {asked}. Choose a new --registry.")


def _describe(broker: str, mode: Mode, has_url: bool, feed: str | None) -> str:
    """Return a broker's name, followed by the options that a registry is tied to."""
    details = [MODE_NAMES[mode]]
    if has_url:
        details.append("with --url")
    if feed not in (None, DEFAULT_FEED):
        details.append(f"with --feed {feed}")
    return f"{broker} ({', '.join(details)})"


def check_tradable(settings: OnlineSettings, bar_ns: int) -> None:
    """Refuse a policy that market orders, sent once a bar, cannot trade as its backtest did."""
    contracts = settings.contracts()
    unhandled = [name for name in _UNHANDLED if any(_is_set(getattr(each, name, None)) for each in contracts)]
    if unhandled:
        raise InputError(
            f"The policy trades with {format_list(unhandled)}, and live trading sends only market orders after a bar's "
            "close. Train or backtest it without that."
        )
    if settings.sizing == "units" or any(contract.multiplier != 1 for contract in contracts):
        raise InputError(
            "Live trading sizes positions in shares or coins, as a part of the capital. It cannot trade a policy that "
            "has sizing = units or a multiplier."
        )
    if bar_ns > DAY_NS:
        raise InputError(
            "Live trading takes bars of a day or shorter. A portfolio can trade less often by --rebalance."
        )


def _is_set(value: float | bool | None) -> bool:
    return value is not None and value is not False


def needs_of(settings: OnlineSettings) -> Needs:
    """Return the leverage that a policy may use under these settings, and whether it may sell short."""
    if settings.portfolio:
        return Needs(settings.max_gross, shorts=not settings.long_only)
    largest = math.inf if settings.vol_target else settings.guard.max_position or settings.largest_position
    return Needs(min(largest, settings.leverage_cap), shorts=min(settings.positions) < 0)
