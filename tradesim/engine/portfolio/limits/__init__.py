"""The limits on a portfolio as a whole: its universe, volatility, net weight, beta and turnover.

`stage.py` applies them in turn to a policy's targets. The other modules hold one kind of limit each.
"""
