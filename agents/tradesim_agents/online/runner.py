"""The `Runner`, which trades incoming bars on paper, stores the results, and reviews and retrains the policies."""

import math
from collections import deque
from collections.abc import Iterator

import numpy as np
import pandas as pd

from tradesim.engine import record_type
from tradesim.errors import notify
from tradesim.market import BarValidator, FeedFaults, Period, most_common
from tradesim.policies import Policy
from tradesim.strategies import Strategy
from tradesim_agents.online import journal
from tradesim_agents.online.deployment.canary import Deployment
from tradesim_agents.online.deployment.schedule import RetrainingSchedule
from tradesim_agents.online.history import History
from tradesim_agents.online.own_code import OwnCode
from tradesim_agents.online.registry import CorruptVersion, Registry
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.online.state import LoopState
from tradesim_agents.online.trading.batch import Batch
from tradesim_agents.online.trading.loop import Trading
from tradesim_agents.online.trading.portfolio import PortfolioTrading
from tradesim_agents.online.trading.symbols import SymbolTrading
from tradesim_agents.online.types import Limits, Role, Row

MIN_STEPS = 8  # between a symbol's first bars, from which their length is measured
_ANNOUNCED_EVENTS = {"promotion": "promoted", "rollback": "rolled back", "retired": "retired"}


class Runner:
    """Trades a registry's policies on incoming bars, in one database transaction per batch. Call `close` at the end.

    Args:
        streamed: Whether the bars come from a feed, and so have not yet been validated as a file's bars are.
        open_ended: Whether more bars may follow. If not, a portfolio's symbol whose bars stop is sold as delisted.
        holdout: The date from which a feed's bars are hidden, if any.
        strategy: The user's strategy, if the registry was started from one.
    """

    def __init__(
        self,
        registry: Registry,
        state: LoopState,
        settings: OnlineSettings,
        *,
        streamed: bool = False,
        open_ended: bool = True,
        holdout: str | None = None,
        strategy: Strategy | None = None,
    ) -> None:
        self.registry = registry
        self.state = state
        self.settings = settings
        self.streamed = streamed
        self._holdout = holdout
        self.faults = FeedFaults()
        self.code = OwnCode(strategy, settings, self.faults, journal.has_fills(registry))
        self.deployment = Deployment(registry, state, settings)
        self._open_ended = open_ended
        self._policies: dict[int, Policy] = {}  # the deployed ones, by version
        self._open_history()
        self._limits = _limits(settings, self.trading.gate_scale)
        self._logged_times = deque(journal.logged_times(registry), maxlen=settings.log_bars)
        self._announced = len(registry.events())

    def _open_history(self) -> None:
        """Read the stored bars, and make the objects that validate, trade and retrain on them."""
        state = self.state
        settings = self.settings
        self.history = journal.read_history(self.registry, state, settings)
        self.validator = BarValidator(
            self.history,
            settings,
            self.faults,
            bar_ns=state.bar_ns,
            streamed=self.streamed,
            follow=settings.follow,
            jump_ranges=settings.guard.jump_ranges,
            positive_prices=settings.sizing != "units",
            holdout=self._holdout,
        )
        kind = PortfolioTrading if settings.portfolio else SymbolTrading
        self.trading: Trading = kind(self.history, state, settings, self.faults, self._open_ended, self.code)
        self.retraining = RetrainingSchedule(self.deployment, self.history, self._policies)

    def start(self) -> None:
        """Save the settings in the registry, give each deployed policy its share of the capital, and load them all.

        Call this before `trade`.
        """
        if self.state.old_rules_notice:
            self.faults.notify(self.state.old_rules_notice)
        if self.state.frozen and not self.settings.frozen:
            folder = self.registry.folder
            notify(f"{folder} last ran frozen, and will now explore and retrain. Give --frozen to keep it so.")
        last_settings = OnlineSettings.parse(self.state.settings)
        with self.registry.transaction(self.state):
            if self.settings.guard.max_position != last_settings.guard.max_position:
                # The cap acts on new targets, which a portfolio would not have until its next rebalance.
                statuses = self.state.accounts.statuses
                statuses["must_decide"] = statuses["started"]
            self.state.settings = self.settings.remembered()
            self.state.frozen = self.settings.frozen
            if self.settings.frozen:
                self.deployment.retire_canary("The loop was restarted frozen.")
            self.deployment.allocate()
            self.load_policies()
        self._announce()
        self.code.update_features(self.history, self.complete_bars)

    @property
    def complete_bars(self) -> dict[str, int]:
        """Each symbol's number of bars, without those for which a portfolio is still waiting on other symbols."""
        return self.state.decided_bars if self.settings.portfolio else self.history.counts

    def adapted_to(self, arrivals: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        """Yield tables of bars, after learning from the first ones what a new registry must know for the user's code.

        That is the columns which the code might read and, since a strategy does not say, the length of a bar.
        """
        if not self.code.is_used or self.registry.has_bars():
            yield from arrivals
            return
        first_tables = []
        steps = np.zeros(0, np.int64)
        for bars in arrivals:
            first_tables.append(bars)
            steps = _steps_between_bars(first_tables)
            if self.code.strategy is None or len(steps) >= MIN_STEPS:
                break
        if self.code.strategy is not None:
            self.state.bar_ns = most_common(steps) or self.state.bar_ns
        standard = History(self.state.layout, {}, self.settings).columns
        numeric = (name for bars in first_tables for name in bars.select_dtypes(["number", "bool"]))
        # The reader's own working columns begin with a space.
        self.state.input_columns = [name for name in dict.fromkeys(numeric) if name not in standard and name[:1] != " "]
        self._open_history()
        yield from first_tables
        yield from arrivals

    def trade(self, bars: pd.DataFrame) -> Iterator[Batch]:
        """Validate and trade a DataFrame of new bars, in batches, in the order of their arrival.

        Yield each batch, with its decisions and fills, once it has been committed to the registry's database.
        """
        for stored, batch in self.trading.deliveries(self.validator.validate(bars)):
            with self.registry.transaction(self.state):
                if batch is not None:
                    self.trade_batch(batch)
                journal.add_bars(self.registry, self.history, stored)
            self._announce()
            if batch is not None:
                yield batch

    def trade_batch(self, batch: Batch) -> None:
        """Trade a batch of bars and store the results, pausing to review the deployed policies or to retrain when due.

        Call this inside a registry transaction.
        """
        keeps_log = self.settings.log_bars > 0
        index = 0
        while index < len(batch):
            accounts = self.state.accounts
            accounts.clock["review_at"] = min(self.deployment.next_review(), self.retraining.next_due())
            policies = [self._policies.get(version) for version in accounts.policies["version"].tolist()]
            index = self.trading.run(batch, index, policies, self._limits)
            if index == len(batch):
                break
            self.deployment.review()
            if self.retraining.is_due:
                journal.add_batch(self.registry, batch, index, keeps_log)  # which retraining and the gate read
                self.retraining.advance()
            self.load_policies()
        journal.add_batch(self.registry, batch, len(batch), keeps_log)
        self._trim_log(batch)

    def learn(self) -> None:
        """With a live feed, backtest the candidate policies if they are due, and start any pending background training.

        Call this after a batch's decisions have been delivered, so that it does not delay them.
        """
        if self.settings.frozen:
            return
        if self.retraining.is_background_gate_due():
            with self.registry.transaction(self.state):
                self.retraining.advance()
                self.load_policies()
            self._announce()
        self.retraining.start_background()

    def close(self) -> None:
        """Stop the background retraining process. If it has finished, its policies stay on disk for the next run."""
        self.retraining.background.close()

    def load_policies(self) -> None:
        """Load each newly deployed policy version, and roll back any whose file is missing or corrupt."""
        for role in (Role.FALLBACK, Role.CANARY, Role.PRODUCTION):
            version = self.deployment.version(role)
            if version is None or version in self._policies:
                continue
            try:
                self._policies[version] = self.registry.load(version)
            except CorruptVersion as error:
                if self.settings.frozen and role == Role.PRODUCTION:
                    raise
                notify(str(error))
                self.deployment.roll_back(role, "Its file does not match its hash.", gate="hash")
        for version in self._policies.keys() - set(self.state.accounts.policies["version"].tolist()):
            del self._policies[version]

    def _trim_log(self, batch: Batch) -> None:
        """Delete the event log's rows that are older than the latest `log_bars` timestamps."""
        logged = self._logged_times
        times = np.unique(batch.arrays.bars["time"])
        logged.extend(times[times > logged[-1]].tolist() if logged else times.tolist())
        journal.trim_log(self.registry, logged[0] if logged else Period.end)

    def _announce(self) -> None:
        """Tell the user of each policy version that has been promoted, rolled back or retired since the last call."""
        for event in self.registry.events(skip=self._announced):
            self._announced += 1
            if event["kind"] in _ANNOUNCED_EVENTS:
                when = f" at {event['timestamp']}" if event["timestamp"] else ""
                notify(f"Version {event['version']} was {_ANNOUNCED_EVENTS[event['kind']]}{when}. {event['reason']}")


def _steps_between_bars(tables: list[pd.DataFrame]) -> np.ndarray:
    """Return the nanoseconds between the bars of the symbol that has most of them in these tables."""
    bars = pd.concat([table[["timestamp", "symbol"]].astype({"symbol": str}) for table in tables])
    times = bars["timestamp"].array.asi8[bars["symbol"].isin(bars["symbol"].mode()[:1])]
    return np.diff(np.unique(times))


def _limits(settings: OnlineSettings, gate_scale: float) -> Row:
    """Pack the risk limits, exploration rate and rollback thresholds into a record for compiled code.

    The rollback thresholds, on drawdown, loss and costs, are multiplied by `gate_scale`.
    """
    limits = Limits(
        max_position=settings.guard.max_position or math.inf,
        daily_loss=settings.guard.daily_loss or 0.0,
        explore_rate=settings.explore_rate,
        has_gates=not settings.frozen,
        stage_bars=settings.stage.bars or 0,
        drawdown=gate_scale * settings.stage.drawdown,
        shortfall=gate_scale * settings.stage.shortfall,
        cost=gate_scale * settings.stage.cost,
    )
    return np.array([limits], record_type(Limits))[0]
