"""A batch of envs on one device: its buffers, allocated once, and the calls that move it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import numpy as np

from tradesim.engine.custom_reward import not_finite
from tradesim.engine.portfolio.episodes import MAX_TARGET
from tradesim.engine.portfolio.ledger import ledger_width
from tradesim.engine.reward import TERMS, planes
from tradesim.engine.settings import RewardSettings
from tradesim.engine.simulation import Simulation
from tradesim.engine.types import (
    LEDGER_FIELDS,
    Array,
    Autoreset,
    Cursor,
    Fault,
    Flag,
    LegValue,
    Market,
    Moment,
    Output,
    Request,
    State,
    Value,
    Variant,
)
from tradesim.errors import InputError

GOLDEN = 0x9E3779B97F4A7C15


def split_mix(bits: np.ndarray) -> np.ndarray:
    """SplitMix64: distinct values give distinct, unrelated ones."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


class Device(Protocol):
    name: str
    state_order: Literal["C", "F"]

    def put(self, array: np.ndarray) -> Array: ...
    def mailbox(self, size: int) -> Array: ...
    def get(self, array: Array) -> np.ndarray: ...
    def write(self, values: np.ndarray, array: Array) -> None: ...
    def wait(self) -> None: ...
    def run_once(self, rule: Callable[[Array], None], array: Array) -> None: ...
    def stepper(self, variant: Variant, envs: int, *buffers: Any) -> Callable[[], None]: ...
    def resetter(self, variant: Variant, envs: int, *buffers: Any) -> Callable[[], None]: ...


def _ledger_width(simulation: Simulation) -> int:
    return ledger_width(*simulation.symbols_shape) if simulation.settings.portfolio else len(LEDGER_FIELDS)


class Batch:
    def __init__(
        self, simulation: Simulation, spans: np.ndarray, envs: int, autoreset: Autoreset, device: Device
    ) -> None:
        self.simulation, self.settings, self.envs, self.device = simulation, simulation.settings, envs, device
        self.spans, self.autoreset = spans, autoreset
        put, order, legs = device.put, device.state_order, simulation.symbols_shape
        # The rules and weights are copied because `set_reward` writes to them.
        market = simulation.market
        self.market = Market(*map(put, market._replace(rules=market.rules.copy(), weights=market.weights.copy())))
        self.actions = put(np.zeros((envs, *legs)))
        self.requests = put(np.zeros(envs, np.int8))
        self.state = State(
            put(np.zeros((envs, _ledger_width(simulation)), order=order)),
            put(np.zeros((envs, len(Cursor)), np.int64, order=order)),
        )
        self.out = Output(
            put(np.zeros((len(Moment), envs, *legs, simulation.observation_size), np.float32)),
            put(np.zeros((len(Value), envs))),
            put(np.zeros((len(Flag), envs), np.bool_)),
            put(np.zeros((len(LegValue), envs, *legs) if legs else (1, 1, 1))),
            put(np.zeros((planes(simulation.variant), len(TERMS), envs))),
            device.mailbox(2),
        )
        self._spans = put(spans)
        self._bind(simulation.variant)

    def _bind(self, variant: Variant) -> None:
        fixed, moving = (variant, self.envs, self.market, self._spans), (self.state, self.out)
        self.stepper = self.device.stepper(*fixed, int(self.autoreset), self.actions, *moving)
        self._reset, self.variant = self.device.resetter(*fixed, self.requests, *moving), variant

    @staticmethod
    def bytes_per_env(simulation: Simulation) -> int:
        legs = math.prod(simulation.symbols_shape) * (1 + len(LegValue) + simulation.observation_size)
        return 8 * (_ledger_width(simulation) + len(Cursor) + len(Value) + 2 * len(TERMS) + legs)

    def seed(self, seed: int | Sequence[int], first_env: int = 0, chosen: np.ndarray | slice = slice(None)) -> None:
        """Give each env a stream that depends on the seed and its global index alone, or on its own seed alone."""
        if isinstance(seed, Sequence):
            seeds, indices = seed, np.zeros(self.envs, np.uint64)
        else:
            seeds, indices = [seed], np.arange(first_env, first_env + self.envs, dtype=np.uint64)
        base = np.concatenate([np.random.SeedSequence(each).generate_state(1, np.uint64) for each in seeds])
        keys = split_mix(base + indices * np.uint64(GOLDEN))[chosen]
        cursor = self.device.get(self.state.cursor)
        cursor[chosen, Cursor.KEY_LOW], cursor[chosen, Cursor.KEY_HIGH] = keys & 0xFFFFFFFF, keys >> 32
        cursor[chosen, Cursor.DRAWS] = 0
        self.device.write(cursor, self.state.cursor)

    def reset(self, requests: np.ndarray | int = Request.RESTART) -> None:
        self.device.write(np.full(self.envs, requests, np.int8), self.requests)
        self._reset()

    def step(self) -> None:
        """Apply `actions`. On a GPU this returns at once, and a fault surfaces in a later call."""
        self.stepper()
        if self.out.fault[0]:
            self.check()

    def check(self) -> None:
        """Wait for the steps launched so far, and raise any fault that they met."""
        self.device.wait()
        problem, env = self.out.fault.tolist()
        self.out.fault[:] = Fault.NONE
        if problem == Fault.NEEDS_RESET:
            raise InputError(f"The episode of env {env} has ended. Reset it before the next step.")
        if problem == Fault.BAD_REWARD:
            raise not_finite(self.variant, self.device.get(self.out.terms)[:, :, env])
        if problem == Fault.BAD_ACTION:
            on_cpu = self.device.name == "cpu"
            given = self._bad_action(env) if on_cpu else "a bad action, and held its position"
            raise InputError(f"Env {env} got {given}. {self.settings.action_rule}")

    def _bad_action(self, env: int) -> str:
        action, panel = self.actions[env], self.simulation.panel
        if not self.settings.portfolio:
            return f"the bad action {action:g}"
        symbol, slot = int((np.abs(action) > MAX_TARGET).argmax()), self.state.cursor[env, Cursor.ROW]
        return f"the weight {action[symbol]:g} for {panel.describe_time(slot, symbol)}"

    def set_reward(self, reward: RewardSettings) -> None:
        self.settings = self.settings.model_copy(update={"reward": reward})
        changed = self.simulation.with_settings(self.settings)
        self.device.write(changed.market.rules, self.market.rules)
        self.device.write(changed.market.weights, self.market.weights)
        self.device.write(np.zeros(self.out.terms.shape), self.out.terms)  # a term that is off is never written
        if changed.variant.terms & ~self.variant.terms:
            self._bind(changed.variant)

    def save(self) -> dict[str, np.ndarray]:
        return {name: np.array(self.device.get(array), order="C") for name, array in self._resumable().items()}

    def restore(self, saved: dict[str, np.ndarray]) -> None:
        for name, array in self._resumable().items():
            order = self.device.state_order if name in State._fields else "C"
            self.device.write(np.array(saved[name], order=order).reshape(array.shape, order="A"), array)

    def __getstate__(self) -> tuple[Any, ...]:
        """For copies and pickles. The kernels are bound to these very buffers, so a copy is built afresh."""
        made_from = self.simulation, self.spans, self.envs, self.autoreset, type(self.device)
        return *made_from, self.settings.reward, self.save(), self.device.get(self.out.values)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        simulation, spans, envs, autoreset, kind, reward, saved, values = state
        Batch.__init__(self, simulation, spans, envs, autoreset, kind())
        self.set_reward(reward)
        self.restore(saved)
        self.device.write(values, self.out.values)

    def _resumable(self) -> dict[str, Array]:
        return {**self.state._asdict(), "observations": self.out.observations}
