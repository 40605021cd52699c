"""The state-space model and the parts that it is made of."""
