"""The step's stages, used as a live runner would: an order sized at the close, and a fill that a broker supplies."""

import numpy as np
import pytest

from tests.support.bars import bars_of
from tradesim import load_bars
from tradesim.engine.accounting import opening_account
from tradesim.engine.legs import flat_position, new_leg
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import Simulation
from tradesim.engine.sizing import size_order
from tradesim.engine.step import advance, book_trade
from tradesim.engine.types import Fill, Reason
from tradesim.market.panel import Panel

CASH = 10_000.0


@pytest.fixture(scope="module")
def simulation():
    """Return a market that closes at 100 and then gaps up to 125."""
    bars = load_bars(bars_of(100, 125))
    return Simulation.build(Panel(bars), MarketSettings.parse({"fee_bps": 0}), None)


def units_after_step(simulation, leg):
    terms = simulation.new_terms(1)[:, :, 0]
    with np.errstate(all="ignore"):
        _, leg, _ = advance(simulation.variant, simulation.market, opening_account(CASH), leg, False, terms)
    return leg.position.units


def test_an_order_for_a_target_is_sized_at_the_next_open(simulation):
    assert units_after_step(simulation, new_leg(0, 0, 1.0, flat_position())) == 80


def test_an_order_that_was_sized_at_the_close_keeps_its_units(simulation):
    leg = new_leg(0, 0, 1.0, flat_position())
    order = size_order(simulation.variant, simulation.market, leg, CASH, 100.0)
    assert units_after_step(simulation, leg._replace(order=order)) == order.units == 100


def test_a_fill_from_outside_the_simulator_changes_the_account(simulation):
    fill = Fill(
        Reason.ORDER,
        40.0,
        price=126.0,
        quote=125.0,
        fee=3.0,
        slippage=40.0,
        units_after=40.0,
        after_open=False,
        unfilled=0.0,
    )
    leg = new_leg(0, 0, 0.5, flat_position())
    cash, leg = book_trade(simulation.variant, simulation.market, leg, CASH, fill, 0.5)
    assert cash == CASH - 40 * 126 - 3
    assert leg.position.units == 40
    assert leg.position.target == 0.5
