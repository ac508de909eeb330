# The names that this package offers to the agents. Each is imported when it is first used.

from .clients import PERPETUALS_ONLY as PERPETUALS_ONLY
from .clients import alpaca_trading_client as alpaca_trading_client
from .clients import ccxt_client as ccxt_client
from .clock import Clock as Clock
from .extras import import_extra as import_extra
from .failures import VenueError as VenueError
from .failures import retrying as retrying
from .failures import venue_errors as venue_errors
from .keys import Keys as Keys
from .keys import keys_from_environment as keys_from_environment
from .keys import keys_withheld as keys_withheld
from .keys import scrub as scrub
from .routing import is_local_url as is_local_url
from .sources import open_source as open_source
from .sources.alpaca import AlpacaSource as AlpacaSource
from .sources.base import Source as Source
from .sources.base import UnknownSymbolError as UnknownSymbolError
