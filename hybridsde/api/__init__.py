"""`fit`, the `Fit` it returns, and their storage."""
