"""Decision makers: the `Actor` interface, the no-trade band, the compiled network and saved policies.

Nothing here loads torch.
"""
