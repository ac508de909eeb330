from tradesim.evaluation import text


def test_a_loss_that_rounds_to_zero_has_no_minus_sign():
    table = text.metrics_table([("a", {"total_return": -1e-6, "cagr": -1e-6, "sharpe": -1e-6})])
    assert table.splitlines()[1].split()[1:4] == ["+0.00%", "+0.00%", "0.00"]


def test_the_mean_weight_of_one_symbol_among_hundreds_is_readable():
    assert "-0.04%" in text.metrics_table([("a", {"mean_weight": -0.0004})], text.LEG_COLUMNS)
