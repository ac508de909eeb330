"""The risk model: every symbol's volatility and its correlation with the others, estimated from past bars only."""
