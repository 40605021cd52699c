"""The sequential loops that step a model through time."""
