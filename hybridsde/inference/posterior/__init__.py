"""The posterior of a likelihood fit, by the no-U-turn sampler."""
