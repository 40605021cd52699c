"""Whether a fit can be trusted: checks of its residuals, its terms and its simulations."""
