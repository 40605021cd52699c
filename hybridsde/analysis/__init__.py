"""What is computed from a fitted model."""
