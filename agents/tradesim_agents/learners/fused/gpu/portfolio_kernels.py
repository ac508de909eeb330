"""The CUDA kernels that run before and after each step of a portfolio's rollout, with a thread for each symbol.

The allocation and the no-trade band are the functions that the CPU runs on arrays. Here each thread holds one symbol's
values as scalars, and the team of threads adds them up. A thread beyond the last symbol acts as one that is not listed.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from tradesim.compiler import RULE_OPTIONS, rule
from tradesim.engine import (
    Array,
    Cursor,
    Flag,
    LegValue,
    Moment,
    Output,
    Value,
    cuda_kernel,
    place_in_team,
    team_number,
    team_sum,
)
from tradesim.policies import (
    NoTradeBand,
    band_centre,
    count_listed,
    risk_centres,
    shares_to_targets,
    shares_toward,
    sum_over_symbols,
    through_factors,
)
from tradesim_agents.learners.fused.gpu.kernels import ActorArguments, Choices, Head, chooser


def _through_factors(loadings: Array, matrix: Array, values: float) -> float:
    """Return one symbol's entry of `through_factors`, given its row of the loadings and its own value."""
    result = 0.0
    for column in range(len(loadings)):
        factor_value = team_sum(loadings[column] * values)
        for row in range(len(loadings)):
            result += loadings[row] * matrix[row, column] * factor_value
    return result


_FOR_ONE_SYMBOL = {
    sum_over_symbols: lambda *_: lambda values: team_sum(values),
    count_listed: lambda *_: lambda listed: max(team_sum(listed), 1.0),
    through_factors: lambda *_: _through_factors,
    shares_to_targets: lambda *_: shares_to_targets,
}
for _function, _implementation in _FOR_ONE_SYMBOL.items():
    overload(_function, RULE_OPTIONS, strict=False, target="cuda")(_implementation)


class AllocationFields(NamedTuple):
    """The attributes of a `RiskAllocation`: either as tables that start with (times, threads), or for one symbol."""

    listed: Any
    unit: Any
    band_unit: Any
    lowest: Any
    highest: Any
    precision: Any
    weighted_loadings: Array
    inverse: Array  # its table is (times, factors, factors)
    hedges: Any  # its table is (times, threads, 2, 2), with zeros for a hedge that the settings do not ask for


class TargetSettings(NamedTuple):
    """The market settings that `shares_to_targets` reads."""

    weight_range: tuple[float, float]
    sized_by_risk: bool
    max_gross: float


class Sizing(NamedTuple):
    """The no-trade band, allocation tables and settings that turn the network's scores into target weights."""

    allocations: AllocationFields
    band: NoTradeBand
    settings: Any  # `TargetSettings`, in place of `MarketSettings`
    position_index: int  # in the network's inputs


@rule
def _allocation_of(tables: AllocationFields, time_index: int, symbol: int) -> AllocationFields:
    """Return one symbol's entries in the tables, at one time."""
    hedges = tables.hedges[time_index, symbol]
    return AllocationFields(
        listed=tables.listed[time_index, symbol],
        unit=tables.unit[time_index, symbol],
        band_unit=tables.band_unit[time_index, symbol],
        lowest=tables.lowest[time_index, symbol],
        highest=tables.highest[time_index, symbol],
        precision=tables.precision[time_index, symbol],
        weighted_loadings=tables.weighted_loadings[time_index, symbol],
        inverse=tables.inverse[time_index],
        hedges=((hedges[0, 0], hedges[0, 1]), (hedges[1, 0], hedges[1, 1])),
    )


@cache
def decide_kernel(head: Head) -> Any:
    """Return the kernel that samples each leg's score at the step `current_step[0]`, and gives the envs its target."""
    choose = chooser(head)

    def decide_cuda(
        current_step: Array,
        actor: ActorArguments,
        sizing: Sizing,
        noise: Array,
        log_probs: Array,
        cursor: Array,
        targets: Array,
        shares: Array,
        rollout: Any,
    ) -> None:
        _, envs, symbols = shares.shape
        env = team_number()
        if env >= envs:
            return
        step = current_step[0]
        symbol = place_in_team()
        leg = env * symbols + symbol
        time_index = cursor[env, Cursor.ROW]

        signal = 0.0
        position = 0.0
        if symbol < symbols:
            inputs = rollout.observations[step]
            choose(actor, inputs, leg, Choices(noise[step], rollout.actions[step], log_probs[step], targets))
            score = rollout.actions[step, leg]
            signal = band_centre(sizing.band, 0.0 if math.isnan(score) else score, inputs[leg, -1])
            position = inputs[leg, sizing.position_index]

        allocation = _allocation_of(sizing.allocations, time_index, symbol)
        # Positions are observed in float32. Rounded alike, a share that is kept asks for the same target again.
        share = np.float32(shares_toward(allocation, sizing.band, risk_centres(allocation, signal), position))
        target = np.float32(shares_to_targets(sizing.settings, share, allocation.listed))
        if symbol < symbols:
            targets[leg] = target
            shares[step, env, symbol] = share
            rollout.rows[step, leg] = time_index

    return cuda_kernel(decide_cuda, head)


@cache
def record_kernel() -> Any:
    """Return the kernel that copies the step `current_step[0]` into the rollout, as `Legs.step` would give it.

    Its rewards are the simulator's for each leg, from which `Legs.rewards` then computes the learner's.
    """

    def record_cuda(
        current_step: Array, input_columns: Array, listed_column: int, out: Output, leg_rewards: Array, rollout: Any
    ) -> None:
        _, envs, symbols = leg_rewards.shape
        env = team_number()
        if env >= envs:
            return
        step = current_step[0]
        symbol = place_in_team()
        leg = env * symbols + symbol
        is_leg = symbol < symbols
        observations = out.observations[Moment.CURRENT, env]

        listed = observations[symbol, listed_column] if is_leg else 0.0
        listed_count = count_listed(listed)
        for cell in range(len(input_columns)):
            value = observations[symbol, input_columns[cell]] if is_leg else 0.0
            mean = team_sum(value) / listed_count
            if is_leg:
                rollout.observations[step + 1, leg, cell] = mean
                rollout.observations[step + 1, leg, len(input_columns) + cell] = value

        if is_leg:
            leg_rewards[step, env, symbol] = out.legs[LegValue.REWARD, env, symbol]
            rollout.terminated[step, leg] = out.flags[Flag.TERMINATED, env]
            rollout.ended[step + 1, leg] = out.flags[Flag.DONE, env] or listed == 0
            rollout.equity[step + 1, leg] = out.values[Value.EQUITY, env]

    return cuda_kernel(record_cuda)
