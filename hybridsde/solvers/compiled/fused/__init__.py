"""The training rollout on the CPU, compiled, with a hand-written backward pass.

At these sizes the torch loop in `solvers.rollout` is nearly all dispatch. It stays as the reference, and serves GPUs,
torchsde, torch-module physics and sampled noise laws.
"""
