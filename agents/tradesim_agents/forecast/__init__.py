"""The forecast that learners start from: its sample, its terms, its models, and the choice among them."""
