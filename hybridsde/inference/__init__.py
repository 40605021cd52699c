"""Likelihood fits of the sparse terms, the physics and the noise."""
