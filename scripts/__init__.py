"""Experiments and benchmarks. Run them from the checkout, as in `python -m scripts.recovery`."""
