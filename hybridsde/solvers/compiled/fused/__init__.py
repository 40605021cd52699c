"""The training rollout on the CPU, compiled, with a hand-written backward pass.

At these sizes the torch loop in `solvers.torch.rollout` is nearly all dispatch. It is the reference, and serves GPUs,
torchsde, torch-module physics and sampled noise laws.
"""
