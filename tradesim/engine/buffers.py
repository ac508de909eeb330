"""The layout of the arrays that a batch of envs keeps its state in, and writes its outputs to."""

from typing import NamedTuple

from tradesim.compiler.enums import IntEnum
from tradesim.engine.types import Array


class Cursor(IntEnum):
    """The columns of `State.cursor`, which say where each env is in its episode and in its random stream."""

    ROW = 0  # the current row, or a portfolio's time index
    STOP = 1  # the row at which the episode is truncated
    SYMBOL = 2
    ENDED = 3  # 1 from the end of an episode until the env is reset
    KEY_LOW = 4  # the two halves of the random stream's key
    KEY_HIGH = 5
    DRAWS = 6  # the number of random numbers drawn so far
    FIRST = SYMBOL  # a portfolio has every symbol, so it keeps its episode's first time index in that column


class State(NamedTuple):
    """The mutable arrays of a batch of envs: each one's cash and positions, and its place in its episode."""

    ledger: Array  # (envs, ledger width) float64
    cursor: Array  # (envs, Cursor) int64


class Moment(IntEnum):
    """Indices into the first axis of `Output.observations`: the current observation, or an ended episode's last."""

    CURRENT = 0
    FINAL = 1  # the last observation of the episode that has just ended


class Value(IntEnum):
    """Row indices of `Output.values`, the envs' scalar outputs. `FINAL_` rows are for an episode that just ended."""

    REWARD = 0
    EQUITY = 1
    POSITION = 2
    FINAL_EQUITY = 3
    FINAL_POSITION = 4
    SHORTFALL = 5


class LegValue(IntEnum):
    """Indices into the first axis of `Output.legs`, which holds each portfolio symbol's weight and reward."""

    WEIGHT = 0
    FINAL_WEIGHT = 1
    REWARD = 2


class Flag(IntEnum):
    """Row indices of `Output.flags`, which say whether each env's episode has ended, and how."""

    TERMINATED = 0
    TRUNCATED = 1
    DONE = 2


class Fault(IntEnum):
    """The errors that a kernel can report. It cannot raise them, so the host does."""

    NONE = 0
    BAD_ACTION = 1
    NEEDS_RESET = 2
    BAD_REWARD = 3


class Autoreset(IntEnum):
    """When an env whose episode has ended starts the next, as in Gymnasium's `AutoresetMode`."""

    NEXT_STEP = 0
    SAME_STEP = 1
    DISABLED = 2


class Request(IntEnum):
    """Whether a batch's reset leaves an env as it is or starts a new episode in it."""

    KEEP = 0
    RESTART = 1
    RESTART_STAGGERED = 2  # with a first episode of random length, so that the envs do not all end together


class Output(NamedTuple):
    """The arrays to which a batch of envs writes its observations, rewards and end-of-episode flags at each step.

    A reset writes to them too. They also hold the reward's separate terms, and a code for any error.
    """

    observations: Array  # (Moment, envs, size) float32; a portfolio's is (Moment, envs, symbols, size)
    values: Array  # (Value, envs) float64
    flags: Array  # (Flag, envs) bool
    legs: Array  # (LegValue, envs, symbols) float64 for a portfolio; otherwise one unwritten value
    terms: Array  # (planes, terms, envs) float64; after a step, plane 0 has the reward's weighted terms
    fault: Array  # (2,) int64: a `Fault`, and the env that has it
