"""Words for a percentage that is too large to write out, so that the terminal and the report agree."""

MAX_PLAIN_RETURN = 1e4  # A few good days come to more than this when they are compounded over a year.


def huge_percent(fraction: float) -> str | None:
    """Return "over +1,000,000%" or "under -1,000,000%" for a fraction beyond those bounds, and otherwise None."""
    if fraction >= MAX_PLAIN_RETURN:
        return f"over +{MAX_PLAIN_RETURN:,.0%}"
    if fraction <= -MAX_PLAIN_RETURN:
        return f"under -{MAX_PLAIN_RETURN:,.0%}"
    return None
