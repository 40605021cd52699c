"""How likely the data is under a model: by its steps, or through a filter."""
