"""Expressions: their parser, their tape, and their printing."""
