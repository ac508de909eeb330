"""The controllers. Each is one function over the signal bus, run on the CPU or as a one-thread CUDA kernel."""

from tradesim.compiler.jit import rule
from tradesim.engine.types import Array
from tradesim_agents.control.settings import DEFAULT_ROLLOUT_STEPS, MAX_ROLLOUT_STEPS, MIN_ROLLOUT_STEPS

_HOMEOSTASIS = ("target", "release", "decay", "baseline", "minimum", "maximum")
CALIBRATION_UPDATES = 5
SLOTS = (
    *("rollout_steps", "noise_ratio", "noise_target", "noise_gain"),
    *("noise_measured", "noise_level", "noise_trend", "signal_variance", "noise_variance", "noise_count"),
    *(f"noise_sample_{i}" for i in range(CALIBRATION_UPDATES)),
    *("diversity", "diversity_weight", *(f"diversity_{name}" for name in _HOMEOSTASIS), "diversity_dual_rate"),
    *("entropy", "entropy_coef", *(f"entropy_{name}" for name in _HOMEOSTASIS)),
    *("kl", "kl_coef", "kl_target"),
)
ROLLOUT_STEPS, NOISE_RATIO, NOISE_TARGET, NOISE_GAIN = range(4)
MEASURED, LEVEL, TREND, SIGNAL_VARIANCE, NOISE_VARIANCE, COUNT, SAMPLES = range(4, 11)
DIVERSITY, DUAL_RATE, ENTROPY, KL = map(SLOTS.index, ("diversity", "diversity_dual_rate", "entropy", "kl"))
# Slots counted from a measurement's own: the weight that it steers, and that weight's settings.
WEIGHT, TARGET, RELEASE, DECAY, BASELINE, MINIMUM, MAXIMUM = range(1, 8)


def smooth_noise(bus: Array) -> None:
    """Turn this update's measured noise ratio into the rollout controller's input, target and Wiener gain."""
    measured = bus[MEASURED]
    if measured <= 0:  # nothing was at stake: there is no input, and the last one must not be acted on again
        bus[NOISE_RATIO] = 0
        return
    if bus[COUNT] == 0:
        bus[LEVEL] = bus[TREND] = measured
    bus[LEVEL] += 0.3 * (measured - bus[LEVEL])
    bus[TREND] += 0.1 * (bus[LEVEL] - bus[TREND])
    # What smoothing removes is noise; how far the smoothed level strays from its slow trend is signal.
    bus[NOISE_VARIANCE] += 0.2 * ((measured - bus[LEVEL]) ** 2 - bus[NOISE_VARIANCE])
    bus[SIGNAL_VARIANCE] += 0.2 * ((bus[LEVEL] - bus[TREND]) ** 2 - bus[SIGNAL_VARIANCE])
    variance = bus[SIGNAL_VARIANCE] + bus[NOISE_VARIANCE]
    bus[NOISE_GAIN] = bus[SIGNAL_VARIANCE] / variance if variance > 0 else 0.0
    # The measured ratio does not depend on the rollout's length, so alone it gives the controller no feedback.
    # An estimate's variance falls as 1 / length, and the input is scaled likewise.
    bus[NOISE_RATIO] = bus[LEVEL] * DEFAULT_ROLLOUT_STEPS / max(bus[ROLLOUT_STEPS], 1.0)

    count = int(bus[COUNT])
    if count < CALIBRATION_UPDATES:
        at = SAMPLES + count
        while at > SAMPLES and bus[at - 1] > measured:  # kept sorted, for the median
            bus[at] = bus[at - 1]
            at -= 1
        bus[at] = measured
        bus[COUNT] = count + 1
    if bus[COUNT] == CALIBRATION_UPDATES and bus[NOISE_TARGET] == 0:
        bus[NOISE_TARGET] = bus[SAMPLES + CALIBRATION_UPDATES // 2]


def control_rollout(bus: Array) -> None:
    """Gather more before each update when advantages are noisy, and less when they are clean."""
    steps, noise, target = bus[ROLLOUT_STEPS], bus[NOISE_RATIO], bus[NOISE_TARGET]
    if steps == 0:
        bus[ROLLOUT_STEPS] = MIN_ROLLOUT_STEPS
    elif target > 0 and noise >= 0.01 * target:
        factor = 1.5 if noise > 1.5 * target else 1 / 1.5 if noise < target / 1.5 else 1.0
        wanted = min(max(steps * factor, MIN_ROLLOUT_STEPS), MAX_ROLLOUT_STEPS)
        blend = 1.0 if steps == MIN_ROLLOUT_STEPS else max(bus[NOISE_GAIN], 0.4)
        bus[ROLLOUT_STEPS] = steps + blend * (wanted - steps)


@rule
def _homeostasis(bus: Array, at: int) -> None:
    """Release, decay, clamp."""
    weight = bus[at + WEIGHT] + bus[at + RELEASE] * max(bus[at + TARGET] - bus[at], 0.0)
    weight = bus[at + DECAY] * weight + (1 - bus[at + DECAY]) * bus[at + BASELINE]
    bus[at + WEIGHT] = min(max(weight, bus[at + MINIMUM]), bus[at + MAXIMUM])


def control_diversity(bus: Array) -> None:
    _homeostasis(bus, DIVERSITY)


def constrain_diversity(bus: Array) -> None:
    """Dual ascent on the constraint that diversity is at least its target."""
    missing = bus[DIVERSITY + TARGET] - bus[DIVERSITY]
    bus[DIVERSITY + WEIGHT] = max(bus[DIVERSITY + WEIGHT] + bus[DUAL_RATE] * missing, 0.0)


def control_entropy(bus: Array) -> None:
    _homeostasis(bus, ENTROPY)


def control_kl(bus: Array) -> None:
    """Tighten the penalty when the policy strays past its target KL from the reference, and ease it well short."""
    kl, target = bus[KL], bus[KL + TARGET]
    factor = 1.5 if kl > 1.5 * target else 1 / 1.5 if kl < target / 1.5 else 1.0
    if bus[KL + WEIGHT] > 0:
        bus[KL + WEIGHT] = min(max(bus[KL + WEIGHT] * factor, 1e-4), 100.0)
