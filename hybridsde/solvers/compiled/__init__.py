"""The loops that Numba compiles, for models whose parts all have expressions."""
