"""Starting values for the optimiser."""
