"""Reference data: simulated systems, and motion capture."""
