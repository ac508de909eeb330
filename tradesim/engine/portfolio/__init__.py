"""What differs when many symbols share one account: sizing by weights, shared limits, and margin on the whole."""
