"""The `filter` likelihood: fits to data that is noisy, coarse, gappy or partly measured."""
