"""cvxportfolio, replaying a table of weights from open to open."""

import pandas as pd
import workloads as w


def replay(opens, weights, fee):
    import cvxportfolio as cvx

    opens, weights = pd.read_parquet(opens), pd.read_parquet(weights).shift().iloc[1:-1]
    returns = (opens.shift(-1) / opens - 1).iloc[:-1].assign(cash=0.0)
    market = cvx.UserProvidedMarketData(returns, cash_key="cash", min_history=pd.Timedelta(0))
    simulator = cvx.MarketSimulator(market_data=market, costs=[cvx.TransactionCost(a=fee, b=None)])
    policy = cvx.FixedWeights(weights.assign(cash=1 - weights.sum(axis=1)))
    result = simulator.backtest(policy, start_time=weights.index[0], initial_value=w.CASH)
    return {"equities": result.v.tolist()}


w.serve(replay)
