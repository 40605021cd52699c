"""Hydra config groups, installed as `hybridsde.conf`."""
