"""What Binance and Bybit share. Symbols are written as in ccxt, such as BTC/USDT:USDT, or as a coin alone."""

from tests.support.venues.server import Venue


def coin(symbol):
    return symbol.partition("/")[0]


def market_id(symbol):
    return f"{coin(symbol)}USDT"


class Perpetuals(Venue):
    def symbol_for(self, request):
        """Return the symbol whose market id a request gives, or None if it gives none. Refuse an unknown one."""
        wanted = request.params.get("symbol")
        if wanted is None:
            return None
        for symbol in self.listings:
            if market_id(symbol) == wanted:
                return symbol
        raise self.unknown_symbol()

    def symbols_for(self, request):
        symbol = self.symbol_for(request)
        return list(self.listings) if symbol is None else [symbol]

    def fault_in_order(self, symbol, units, reduce_only):
        """Return the name of the rule that a market order breaks, or None."""
        account = self.account
        listing = self.listings[symbol]
        rules = {
            "forbidden": not account.can_trade,
            "mode": account.hedge_mode,
            "lot": not units or units % listing.lot != 0,
            "size": abs(units) > listing.max_units,
            "reduce": reduce_only and units * account.positions[symbol] >= 0,
            "notional": not reduce_only and abs(float(units)) * listing.price() < listing.min_notional,
            "margin": not reduce_only and not account.can_afford(symbol, units),
        }
        return next((name for name, is_broken in rules.items() if is_broken), None)

    def history(self, records, request):
        """Return the fills or payments that a request's symbol, startTime and endTime select, oldest first."""
        symbols = self.symbols_for(request)
        start_ms = int(request.params.get("startTime", 0))
        end_ms = int(request.params.get("endTime", 2**62))
        return [record for record in records if record.symbol in symbols and start_ms <= record.time_ms <= end_ms]
