"""The built-in residual by empirical Bayes: the marginal likelihood sets its prior, and selects terms beside it."""
