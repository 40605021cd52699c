"""Quantities that follow from a fitted model, with its uncertainty carried through."""
