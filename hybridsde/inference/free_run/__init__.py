"""Models that run free: fits for a horizon, learned hidden states, delays, and bounded free runs."""
