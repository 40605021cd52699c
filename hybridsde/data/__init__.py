"""Measured series in memory."""
