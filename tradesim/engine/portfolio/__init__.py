"""Many legs under one account: its ledger, its weights, its step, what it observes, and its episodes."""
