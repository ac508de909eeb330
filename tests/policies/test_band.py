"""The no-trade band: its values by hand, and that every kind of array gets the same ones."""

import numpy as np
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper

from tradesim.engine.settings import MarketSettings
from tradesim.market.forecast import ForecastRule
from tradesim.policies.allocation import Allocation
from tradesim.policies.band import (
    NoTradeBand,
    action_score,
    next_position,
    rule_position,
    shares_to_targets,
)
from tradesim.policies.export import IR_VERSION, OPSET
from tradesim.policies.onnx_nodes import Node

BAND = NoTradeBand(signal_gain=0.5, half_width=0.25)


def test_a_position_trades_only_to_the_nearer_edge():
    positions = np.array([-1.0, 0.5, 0.75, 0.9, 1.0, 2.0])
    # The centre is 0.25 + 0.5 × 1, so the band runs from 0.5 to 1.
    assert_array_equal(next_position(BAND, positions, 0.25, 1.0), [0.5, 0.5, 0.75, 0.9, 1.0, 1.0])


def test_the_score_has_a_gradient_only_outside_the_band():
    scores = torch.tensor([0.1, 1.0, -1.0], requires_grad=True)
    half_width = torch.full((3,), 0.25, requires_grad=True)
    next_position(NoTradeBand(0.5, half_width), torch.zeros(3), scores, torch.zeros(3)).sum().backward()
    assert scores.grad.tolist() == [0, 1, 1]
    assert half_width.grad.tolist() == [0, -1, 1]


def test_a_gradual_band_trades_part_of_the_way_to_the_nearer_edge():
    positions = np.array([-1.0, 0.5, 0.9, 2.0])
    assert_array_equal(next_position(BAND._replace(rate=0.25), positions, 0.25, 1.0), [-0.625, 0.5, 0.9, 1.75])


@pytest.mark.parametrize("rate", [1.0, 0.3])
def test_a_rules_band_holds_the_position_that_scores_highest(rate):
    rule = ForecastRule(threshold=0.3, risk_aversion=0.4, rate=rate)
    positions, forecasts = np.random.default_rng(0).uniform(-1, 1, (2, 200))
    targets = np.linspace(-1, 1, 2001)
    best = targets[action_score(targets, positions[:, None], forecasts[:, None], *rule).argmax(axis=1)]
    assert_allclose(rule_position(NoTradeBand.from_rule(rule), positions, forecasts, -1.0, 1.0), best, atol=1e-3)


def test_without_a_rule_the_band_goes_as_near_to_flat_as_it_may():
    positions = np.array([-1.0, 0.0, 1.0])
    assert_array_equal(rule_position(NoTradeBand.from_rule(None), positions, 3.0, -1.0, 1.0), [0, 0, 0])
    assert_array_equal(rule_position(NoTradeBand.from_rule(None), positions, 3.0, 0.5, 1.0), [0.5, 0.5, 0.5])


def targets_of(settings, scores, positions, forecasts, listed):
    shares = Allocation(settings, listed).next_shares(BAND, scores, positions, forecasts)
    return shares_to_targets(settings, shares, listed)


def with_torch(settings, *arrays):
    return targets_of(settings, *map(torch.from_numpy, arrays)).numpy()


def with_onnx(settings, *arrays):
    nodes = []
    names = ["scores", "positions", "forecasts", "listed"]
    output = targets_of(settings, *(Node(nodes, name) for name in names))
    *inputs, result = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in [*names, output.name])
    graph = helper.make_graph(nodes, "band", inputs, [result])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, dict(zip(names, arrays, strict=True)))[0]


@pytest.mark.parametrize("run", [targets_of, with_torch, with_onnx])
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        # The shares are 1 (kept), 3 (capped), −0.75 (the band's edge), 0.25 (the edge), and 0 (not listed).
        ({}, [0.25, 0.75, -0.1875, 0.0625, 0]),
        ({"max_gross": 2, "max_weight": 1}, [0.5, 1, -0.375, 0.125, 0]),
        ({"long_only": True}, [0.25, 0.75, 0, 0.0625, 0]),
        ({"vol_target": 0.2}, [1, 3, -0.75, 0.25, 0]),
    ],
    ids=str,
)
def test_a_portfolios_targets_by_hand(run, given, expected):
    scores = [1.125, 9, -1, 0, 5]
    positions = [1, 0, 0, 0, 0]
    forecasts = [0, 0, 0, 1, 0]
    listed = [1, 1, 1, 1, 0]
    arrays = np.float32([[scores], [positions], [forecasts], [listed]])
    assert_allclose(run(MarketSettings.parse({"portfolio": True}, given), *arrays), [expected])
