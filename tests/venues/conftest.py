import pytest


@pytest.fixture(scope="session", autouse=True)
def _yfinance_cache(tmp_path_factory):
    """Keep the test symbols' time zones out of the user's own cache."""
    import yfinance

    yfinance.set_tz_cache_location(str(tmp_path_factory.mktemp("yfinance")))
