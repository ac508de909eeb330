"""Chooses which kernel a market needs: the lean one, the full one, or the full one with brokers' terms."""

from collections.abc import Iterable, Sequence

import numpy as np

from tradesim.engine.conditions import LeanVariant
from tradesim.engine.custom_reward import variant_class_for
from tradesim.engine.packing import weight_table
from tradesim.engine.reward import TERM_COUNT, TERMS
from tradesim.engine.settings import MarketSettings
from tradesim.engine.types import Group, Variant
from tradesim.market.feature_names import ACCOUNT_FEATURES

BROKER_GROUPS = Group.EVENTS | Group.BROKER
LEAN_TERMS = ("v6", "pnl")


def variant_of(rules: np.ndarray, account_features: Sequence[str], settings: MarketSettings) -> Variant:
    """Return the options for a kernel that has all the trading rules, reward terms and account features in use.

    Each kernel takes seconds to compile, so there are few sorts. Any optional rule or term brings in all the others,
    each of which then costs a test of its bit. Brokers' terms are brought in only if one of them is on.
    """
    reward_fn = settings.custom_reward
    groups_on = int(np.bitwise_or.reduce(rules["groups"]))
    terms_on = _bits(weight_table(settings) != 0)
    lean_terms = _bits(term in LEAN_TERMS or (term == "fn" and reward_fn is not None) for term in TERMS)
    if groups_on or terms_on & ~lean_terms:
        groups = sum(Group) if groups_on & BROKER_GROUPS else sum(Group) - BROKER_GROUPS
        terms = 2**TERM_COUNT - 1
    else:
        groups = 0
        terms = lean_terms

    features = _bits(name in account_features for name in ACCOUNT_FEATURES)
    options = (groups, terms, features, int(settings.portfolio))
    if reward_fn:
        fingerprint = 1 + int(reward_fn[-8:], 16)  # from its last 8 hex digits, and never 0
        return variant_class_for(reward_fn)(*options, fingerprint)
    return Variant(*options) if groups else LeanVariant(*options)


def _bits(flags: Iterable[object]) -> int:
    """Return the integer that has a bit set for each true flag, starting from the lowest bit."""
    return sum(2**bit for bit, flag in enumerate(flags) if flag)
