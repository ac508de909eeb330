"""The feedback rules that tune hyperparameters during training.

Each changes the array of hyperparameters and measurements (the bus) in place, on the CPU or in one CUDA thread.
"""

from tradesim.compiler import rule
from tradesim.engine import Array
from tradesim_agents.control.settings import DEFAULT_ROLLOUT_STEPS, MAX_ROLLOUT_STEPS, MIN_ROLLOUT_STEPS
from tradesim_agents.control.slots import HomeostasisOffset, Slot

# The rates of the noise filter's moving averages, per update.
LEVEL_RATE = 0.3
TREND_RATE = 0.1
VARIANCE_RATE = 0.2

CALIBRATION_UPDATES = Slot.NOISE_SAMPLE_4 - Slot.NOISE_SAMPLE_0 + 1  # whose median noise ratio is the default target
ADJUSTMENT_FACTOR = 1.5  # how far a measurement may stray from its target, and the step that is taken when it does
NOISE_FLOOR = 0.01  # a noise ratio under this share of its target counts as no measurement
MIN_ROLLOUT_BLEND = 0.4  # the least share of the way to its wanted length that a rollout moves
MIN_KL_COEF = 1e-4
MAX_KL_COEF = 100.0


def smooth_noise(bus: Array) -> None:
    """Update, in `bus`, the moving average of how noisy the advantage estimates are, which steers the rollout length.

    This also sets the target noise level from the first few measurements, and a Wiener gain: the fraction of the
    measurement's variance that is real change and not jitter. The gain sets how fast the rollout length adapts.
    """
    measured = bus[Slot.NOISE_MEASURED]
    if measured <= 0:
        # The rollout earned no reward, so there is no input. The previous one must not be acted on again.
        bus[Slot.NOISE_RATIO] = 0
        return

    if bus[Slot.NOISE_COUNT] == 0:
        bus[Slot.NOISE_LEVEL] = measured
        bus[Slot.NOISE_TREND] = measured
    bus[Slot.NOISE_LEVEL] += LEVEL_RATE * (measured - bus[Slot.NOISE_LEVEL])
    level = bus[Slot.NOISE_LEVEL]
    bus[Slot.NOISE_TREND] += TREND_RATE * (level - bus[Slot.NOISE_TREND])

    # What smoothing removes is noise. How far the smoothed level strays from its slow trend is signal.
    noise = measured - level
    signal = level - bus[Slot.NOISE_TREND]
    bus[Slot.NOISE_VARIANCE] += VARIANCE_RATE * (noise**2 - bus[Slot.NOISE_VARIANCE])
    bus[Slot.SIGNAL_VARIANCE] += VARIANCE_RATE * (signal**2 - bus[Slot.SIGNAL_VARIANCE])
    variance = bus[Slot.SIGNAL_VARIANCE] + bus[Slot.NOISE_VARIANCE]
    bus[Slot.NOISE_GAIN] = bus[Slot.SIGNAL_VARIANCE] / variance if variance > 0 else 0.0

    # The measured ratio does not depend on the rollout's length, so alone it gives the controller no feedback.
    # An estimate's variance falls as 1 / length, so the input is scaled by that.
    bus[Slot.NOISE_RATIO] = level * DEFAULT_ROLLOUT_STEPS / max(bus[Slot.ROLLOUT_STEPS], 1.0)
    _calibrate_noise_target(bus, measured)


@rule
def _calibrate_noise_target(bus: Array, measured: float) -> None:
    """Record the first few measurements of the advantages' noise, and make their median its target if none is set."""
    count = int(bus[Slot.NOISE_COUNT])
    if count < CALIBRATION_UPDATES:
        # One step of an insertion sort.
        slot = Slot.NOISE_SAMPLE_0 + count
        while slot > Slot.NOISE_SAMPLE_0 and bus[slot - 1] > measured:
            bus[slot] = bus[slot - 1]
            slot -= 1
        bus[slot] = measured
        bus[Slot.NOISE_COUNT] = count + 1
    if bus[Slot.NOISE_COUNT] == CALIBRATION_UPDATES and bus[Slot.NOISE_TARGET] == 0:
        bus[Slot.NOISE_TARGET] = bus[Slot.NOISE_SAMPLE_0 + CALIBRATION_UPDATES // 2]


@rule
def _adjustment(measured: float, target: float) -> float:
    """Return a hyperparameter's multiplier: 1.5 if `measured` > 1.5 × `target`, 1/1.5 if < `target` / 1.5, else 1."""
    if measured > ADJUSTMENT_FACTOR * target:
        return ADJUSTMENT_FACTOR
    if measured < target / ADJUSTMENT_FACTOR:
        return 1 / ADJUSTMENT_FACTOR
    return 1.0


def control_rollout(bus: Array) -> None:
    """Lengthen the next rollout if the advantage estimates are noisier than their target level, and shorten it if less.

    `bus` is the array of hyperparameters and training measurements, and is changed in place.
    """
    steps = bus[Slot.ROLLOUT_STEPS]
    noise = bus[Slot.NOISE_RATIO]
    target = bus[Slot.NOISE_TARGET]
    if steps == 0:
        bus[Slot.ROLLOUT_STEPS] = MIN_ROLLOUT_STEPS
    elif target > 0 and noise >= NOISE_FLOOR * target:
        wanted = min(max(steps * _adjustment(noise, target), MIN_ROLLOUT_STEPS), MAX_ROLLOUT_STEPS)
        blend = 1.0 if steps == MIN_ROLLOUT_STEPS else max(bus[Slot.NOISE_GAIN], MIN_ROLLOUT_BLEND)
        bus[Slot.ROLLOUT_STEPS] = steps + blend * (wanted - steps)


@rule
def _homeostasis(bus: Array, slot: int) -> None:
    """Adapt an exploration bonus's coefficient in place, to keep a measurement such as entropy at or above its target.

    The coefficient rises in proportion to any shortfall, decays toward a baseline, and is clamped. `bus[slot]` is the
    measurement, and the next entries of `bus` hold the coefficient, the target and the other settings.
    """
    shortfall = max(bus[slot + HomeostasisOffset.TARGET] - bus[slot], 0.0)
    weight = bus[slot + HomeostasisOffset.WEIGHT] + bus[slot + HomeostasisOffset.RELEASE] * shortfall

    decay = bus[slot + HomeostasisOffset.DECAY]
    weight = decay * weight + (1 - decay) * bus[slot + HomeostasisOffset.BASELINE]

    weight = max(weight, bus[slot + HomeostasisOffset.MINIMUM])
    bus[slot + HomeostasisOffset.WEIGHT] = min(weight, bus[slot + HomeostasisOffset.MAXIMUM])


def control_diversity(bus: Array) -> None:
    """Raise the weight of the reward bonus for rarely chosen actions while action diversity is below its target.

    Otherwise the weight decays. `bus` is the array of hyperparameters and measurements, and is changed in place.
    """
    _homeostasis(bus, Slot.DIVERSITY)


def constrain_diversity(bus: Array) -> None:
    """Take a dual ascent step on the rare-action bonus's weight, to keep action entropy at or above its target."""
    shortfall = bus[Slot.DIVERSITY_TARGET] - bus[Slot.DIVERSITY]
    weight = bus[Slot.DIVERSITY_WEIGHT] + bus[Slot.DIVERSITY_DUAL_RATE] * shortfall
    bus[Slot.DIVERSITY_WEIGHT] = max(weight, 0.0)


def control_entropy(bus: Array) -> None:
    """Raise the entropy coefficient while the policy's entropy is under the target, and otherwise let it decay."""
    _homeostasis(bus, Slot.ENTROPY)


def control_kl(bus: Array) -> None:
    """Raise the KL penalty's weight when the KL from the reference policy is over its target, and lower it when under.

    This is the adaptive KL penalty of Schulman et al. (2017). A weight of 0 switches it off, and stays 0.
    """
    if bus[Slot.KL_COEF] > 0:
        coef = bus[Slot.KL_COEF] * _adjustment(bus[Slot.KL], bus[Slot.KL_TARGET])
        bus[Slot.KL_COEF] = min(max(coef, MIN_KL_COEF), MAX_KL_COEF)
