"""Unknown functions inside the physics: their start, their priors, and formulas for them."""
