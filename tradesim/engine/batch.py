"""A batch of envs on one device: its buffers, which are allocated once, and the calls that step and reset it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import numpy as np

from tradesim.engine.all_actions import Outcomes
from tradesim.engine.buffers import Autoreset, Cursor, Fault, Flag, LegValue, Moment, Output, Request, State, Value
from tradesim.engine.custom_reward import not_finite
from tradesim.engine.packing import reward_tables
from tradesim.engine.portfolio.weights import MAX_TARGET
from tradesim.engine.reward import PART_PLANES, TERM_COUNT
from tradesim.engine.reward_settings import RewardSettings
from tradesim.engine.simulation import Simulation, read_only
from tradesim.engine.types import Array, Variant, map_arrays
from tradesim.errors import InputError

GOLDEN = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio, by which SplitMix64 spaces its inputs


def split_mix(bits: np.ndarray) -> np.ndarray:
    """Return the SplitMix64 hash of each 64-bit value. Distinct values give distinct, unrelated hashes."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


class Device(Protocol):
    """The CPU or a GPU: where a batch keeps its arrays and runs its kernels."""

    name: str
    state_order: Literal["C", "F"]  # the memory order in which single-symbol envs' state is fastest there

    def put(self, array: np.ndarray) -> Array:
        """Return the array on the device. On the CPU that is the same array, and not a copy."""

    def mailbox(self, size: int) -> Array:
        """Return `size` zeroed integers that kernels can write and the host can read without synchronising."""

    def get(self, array: Array) -> np.ndarray:
        """Return a device array's values on the host, once all launched work has finished."""

    def write(self, values: np.ndarray, array: Array) -> None:
        """Copy values from the host into a device array."""

    def wait(self) -> None:
        """Block until all launched work has finished."""

    def run_once(self, rule: Callable[[Array], None], array: Array) -> None:
        """Run the function `rule` once on the device, with a device array as its argument and no copy to the host."""

    def stepper(self, variant: Variant, envs: int, *buffers: Any) -> Callable[[], None]:
        """Return a function of no arguments that advances all `envs` envs by one bar.

        It runs the step kernel that is compiled for the options in `variant`, with `buffers` (such as the actions,
        state and outputs) as its arguments.
        """

    def resetter(self, variant: Variant, envs: int, *buffers: Any) -> Callable[[], None]:
        """Return a function of no arguments that starts new episodes in a batch of `envs` envs.

        It runs the reset kernel that is compiled for the options in `variant`, with `buffers` as its arguments. One of
        them says which envs start a new episode and which are left as they are.
        """

    def action_trier(self, variant: Variant, outcomes: int, *buffers: Any) -> Callable[[], None]:
        """Return a function of no arguments that finds the result of every action in every env of a batch.

        It runs the kernel that is compiled for the options in `variant`, with `buffers` as its arguments. `outcomes` is
        the number of envs times the number of actions.
        """


class Batch:
    """Many envs over one simulation, which are stepped together by one kernel on one device."""

    def __init__(
        self, simulation: Simulation, spans: np.ndarray, envs: int, autoreset: Autoreset, device: Device
    ) -> None:
        self.simulation = simulation
        self.settings = simulation.settings
        self.spans = spans
        self.envs = envs
        self.autoreset = autoreset
        self.device = device

        put = device.put
        symbols = simulation.symbols_shape
        # On any device, the legs of a portfolio are stepped side by side.
        self._state_order: Literal["C", "F"] = "C" if symbols else device.state_order
        # The batch has its own copies of the reward's tables, because `set_reward` changes them.
        self._reward = {name: put(table) for name, table in reward_tables(self.settings).items()}
        # Kernels see them as read-only, as in a backtest, so that Numba compiles the step's rules once for both.
        views = {name: read_only(own) if isinstance(own, np.ndarray) else own for name, own in self._reward.items()}
        self.market = map_arrays(put, simulation.market)._replace(**views)
        self.actions = put(np.zeros((envs, *symbols)))
        self.requests = put(np.zeros(envs, np.int8))
        self.state = State(
            ledger=put(np.zeros((envs, simulation.ledger_width), order=self._state_order)),
            cursor=put(np.zeros((envs, len(Cursor)), np.int64, order=self._state_order)),
        )
        self.out = Output(
            observations=put(np.zeros((len(Moment), envs, *symbols, simulation.observation_size), np.float32)),
            values=put(np.zeros((len(Value), envs))),
            flags=put(np.zeros((len(Flag), envs), np.bool_)),
            legs=put(np.zeros((len(LegValue), envs, *symbols) if symbols else (1, 1, 1))),
            terms=put(simulation.new_terms(envs)),
            fault=device.mailbox(2),
        )
        self._spans = put(spans)
        self.step_arguments = (self.market, self._spans, int(autoreset), self.actions, self.state, self.out)
        self._bind(simulation.variant)

    def _bind(self, variant: Variant) -> None:
        """Bind the step and reset kernels that are compiled for these options (`variant`) to the batch's buffers."""
        self.stepper = self.device.stepper(variant, self.envs, *self.step_arguments)
        reset_arguments = (self.market, self._spans, self.requests, self.state, self.out)
        self._reset = self.device.resetter(variant, self.envs, *reset_arguments)
        self.variant = variant

    @staticmethod
    def bytes_per_env(simulation: Simulation) -> int:
        """Return roughly how much memory each env of a batch over this simulation takes."""
        # A leg has its action, its values, and two float32 observations.
        words_per_leg = 1 + len(LegValue) + simulation.observation_size
        words = simulation.ledger_width + len(Cursor) + len(Value) + PART_PLANES * TERM_COUNT
        return 8 * (words + math.prod(simulation.symbols_shape) * words_per_leg)

    def seed(self, seed: int | Sequence[int], first_env: int = 0, chosen: np.ndarray | slice = slice(None)) -> None:
        """Reseed the random number generators of the `chosen` envs.

        With a single seed, each env's generator is derived from that seed and the env's index plus `first_env`. With a
        sequence of seeds, each env's generator is derived from its own seed alone.
        """
        if isinstance(seed, Sequence):
            seeds = seed
            indices = np.zeros(self.envs, np.uint64)
        else:
            seeds = [seed]
            indices = np.arange(first_env, first_env + self.envs, dtype=np.uint64)
        base = np.concatenate([np.random.SeedSequence(each).generate_state(1, np.uint64) for each in seeds])
        keys = split_mix(base + indices * np.uint64(GOLDEN))[chosen]
        cursor = self.device.get(self.state.cursor)
        cursor[chosen, Cursor.KEY_LOW] = keys & 0xFFFFFFFF
        cursor[chosen, Cursor.KEY_HIGH] = keys >> 32
        cursor[chosen, Cursor.DRAWS] = 0
        self.device.write(cursor, self.state.cursor)

    def reset(self, requests: np.ndarray | int = Request.RESTART) -> None:
        """Start new episodes. `requests` says which envs restart: one `Request` for all, or one for each env."""
        self.device.write(np.full(self.envs, requests, np.int8), self.requests)
        self._reset()

    def step(self) -> None:
        """Step every env with its action in `self.actions`.

        On a GPU this is asynchronous, so an error such as an invalid action may be raised only by a later `step` or
        `check`.
        """
        self.stepper()
        self.check_without_waiting()

    def check_without_waiting(self) -> None:
        """Raise `InputError` if a step that has already run reported an error."""
        if self.out.fault[0]:
            self.check()

    def check(self) -> None:
        """Wait for all launched steps, and raise `InputError` if one reported an error, such as an invalid action."""
        self.device.wait()
        fault, env = self.out.fault.tolist()
        self.out.fault[:] = Fault.NONE
        if fault == Fault.NEEDS_RESET:
            raise InputError(f"The episode of env {env} has ended. Reset it before the next step.")
        if fault == Fault.BAD_REWARD:
            raise not_finite(self.variant, self.device.get(self.out.terms)[:, :, env])
        if fault == Fault.BAD_ACTION:
            raise InputError(f"Env {env} got {self._describe_bad_action(env)}. {self.settings.action_rule}")

    def _describe_bad_action(self, env: int) -> str:
        if self.device.name != "cpu":  # later steps may have overwritten the action by now
            return "a bad action, and held its position"
        action = self.actions[env]
        if np.ndim(action) == 0:
            return f"the bad action {action:g}"
        symbol = int((np.abs(action) > MAX_TARGET).argmax())
        when = self.simulation.panel.describe_time(self.state.cursor[env, Cursor.ROW], symbol)
        return f"the weight {action[symbol]:g} for {when}"

    def set_reward(self, reward: RewardSettings) -> None:
        """Use these reward weights from the next step on.

        Terms with zero weight are left out of the compiled step kernel, so turning one on switches to another kernel.
        """
        changed = self.simulation.with_reward(reward)
        self.settings = changed.settings
        for name, table in reward_tables(self.settings).items():
            self.device.write(table, self._reward[name])
        self.device.write(np.zeros(self.out.terms.shape), self.out.terms)  # a term that is off is never written
        if changed.variant.terms & ~self.variant.terms:
            self._bind(changed.variant)

    def save(self) -> dict[str, np.ndarray]:
        """Return host copies of the arrays from which `restore` can continue every episode."""
        return {name: np.array(self.device.get(array), order="C") for name, array in self._saved_arrays().items()}

    def restore(self, saved: dict[str, np.ndarray]) -> None:
        """Continue the episodes that `save` recorded, which may have been on another device."""
        for name, array in self._saved_arrays().items():
            order = self._state_order if name in State._fields else "C"
            self.device.write(np.array(saved[name], order=order).reshape(array.shape, order="A"), array)

    def _saved_arrays(self) -> dict[str, Array]:
        return {**self.state._asdict(), "observations": self.out.observations}

    def __getstate__(self) -> tuple[Any, ...]:
        """Return the state for copying or pickling, without the kernels, which are bound to this batch's memory."""
        arguments = (self.simulation, self.spans, self.envs, self.autoreset, type(self.device))
        return *arguments, self.settings.reward, self.save(), self.device.get(self.out.values)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        simulation, spans, envs, autoreset, device_class, reward, saved, values = state
        Batch.__init__(self, simulation, spans, envs, autoreset, device_class())
        self.set_reward(reward)
        self.restore(saved)
        self.device.write(values, self.out.values)


class AllActions:
    """Finds the result of every discrete action in each env of a single-symbol batch, and leaves the envs unchanged."""

    def __init__(self, batch: Batch) -> None:
        simulation = batch.simulation
        assert simulation.layout is not None
        assert batch.settings.action_type == "discrete"
        self.device = batch.device
        self.variant = batch.variant

        put = self.device.put
        outcomes = batch.envs * len(batch.settings.positions)
        self.out = Outcomes(
            rewards=put(np.zeros(outcomes)),
            terminated=put(np.zeros(outcomes, np.bool_)),
            accounts=put(np.zeros((outcomes, len(simulation.layout.account)), np.float32)),
            terms=put(simulation.new_terms(outcomes)),
            fault=self.device.mailbox(2),
        )
        self._launch = self.device.action_trier(self.variant, outcomes, batch.market, batch.state, self.out)

    def run(self) -> None:
        """Write into `self.out` what each action would bring in the envs' next step.

        Raise `InputError` if the user's `reward_fn` fails for any action. On a GPU, only a later call may raise it.
        """
        self._launch()
        if self.out.fault[0]:
            self.device.wait()
            raise not_finite(self.variant, self.device.get(self.out.terms)[:, :, self.out.fault[1]])
