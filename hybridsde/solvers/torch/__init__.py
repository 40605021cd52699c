"""The differentiable loops in torch, for any model and device."""
