"""The learning algorithms, and the parts that they are made of."""
