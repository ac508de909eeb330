"""Chooses between an account for each symbol and one portfolio, so that its callers need not."""

from tradesim.backtesting.baselines import Baseline
from tradesim.backtesting.episode import Episode
from tradesim.backtesting.portfolio.baselines import Allocation
from tradesim.backtesting.portfolio.replay import PortfolioReplay
from tradesim.backtesting.replay import Replay
from tradesim.engine.simulation import Simulation
from tradesim.policies.actor import Actor


def episode_over(simulation: Simulation, account: int, rows: range) -> Episode:
    return (PortfolioReplay if simulation.settings.portfolio else Replay)(simulation, account, rows)


def episodes(simulation: Simulation, usable: dict[int, range]) -> list[Episode]:
    return [episode_over(simulation, *account) for account in simulation.accounts(usable).items()]


def baseline(simulation: Simulation, name: str, seed: int = 0) -> Actor:
    return (Allocation if simulation.settings.portfolio else Baseline)(name, seed)


def benchmark(simulation: Simulation) -> str:
    """The baseline that only holds the market."""
    return "equal-weight" if simulation.settings.portfolio else "buy-and-hold"
