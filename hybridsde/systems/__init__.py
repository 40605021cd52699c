"""Simulated reference systems."""
