"""Chooses which trading rules are compiled into the simulator's Numba kernels, so that unused ones cost no time.

There are three levels: no optional rules, rules such as stops, or those plus broker rules such as limit orders.
"""

from collections.abc import Sequence

import numpy as np

from tradesim.engine.conditions import BasicVariant
from tradesim.engine.custom_reward import variant_class_for
from tradesim.engine.packing import bits, reward_tables
from tradesim.engine.reward import TERM_COUNT, TERMS
from tradesim.engine.settings import MarketSettings
from tradesim.engine.types import Group, Variant
from tradesim.market.feature_names import ACCOUNT_FEATURES

BROKER_GROUPS = Group.EVENTS | Group.BROKER
BASIC_TERMS = ("v6", "pnl")


def variant_of(rules: np.ndarray, account_features: Sequence[str], settings: MarketSettings) -> Variant:
    """Return kernel compile options that cover all the trading rules, reward terms and account features in use.

    Each specialisation takes seconds to compile, so options are bundled to keep their number small. Using any optional
    rule or reward term compiles in all of them, each behind a cheap run-time flag. Broker rules, such as limit orders
    and dividends, are compiled in only if one of them is used.
    """
    reward_fn = settings.custom_reward
    groups_on = int(np.bitwise_or.reduce(rules["groups"]))
    terms_on = int(reward_tables(settings)["reward_terms"][0])
    basic_terms = bits(term in BASIC_TERMS or (term == "fn" and reward_fn is not None) for term in TERMS)
    if groups_on or terms_on & ~basic_terms:
        groups = sum(Group) if groups_on & BROKER_GROUPS else sum(Group) - BROKER_GROUPS
        terms = 2**TERM_COUNT - 1
    else:
        groups = 0
        terms = basic_terms

    features = bits(name in account_features for name in ACCOUNT_FEATURES)
    options = (groups, terms, features, int(settings.portfolio))
    if reward_fn:
        fingerprint = 1 + int(reward_fn[-8:], 16)  # from its last 8 hex digits, and never 0
        return variant_class_for(reward_fn)(*options, fingerprint)
    return Variant(*options) if groups else BasicVariant(*options)


def without_rewards(variant: Variant) -> Variant:
    """Return compile options with the same trading rules, for a kernel that gives no reward and no observation."""
    kind = Variant if variant.groups else BasicVariant
    return kind(variant.groups, terms=0, features=0, portfolio=variant.portfolio)
