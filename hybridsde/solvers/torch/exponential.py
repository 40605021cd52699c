"""The exponential Rosenbrock–Euler step for stiff models: exact for a linear drift, and of second order otherwise."""

import math

import torch
from torch import Tensor

_SMALL = 1 / 16  # the norm of h J at which a short Taylor series serves
_MOST_DOUBLINGS = 40


def exponential_step(rates: Tensor, jacobian: Tensor, process: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Solve dx = (rates + J x) dt + G dW from x = 0 for the time `h` (..., 1), where `process` is G Gᵀ.

    Returns the mean (..., d), the flow exp(h J) and the covariance (..., d, d). They are found for a tiny step and
    doubled, since Van Loan's single exponential would overflow.
    """
    norm = float((h[..., None] * jacobian).detach().abs().sum(-1).nan_to_num(0, 0, 0).max())
    doublings = min(math.ceil(math.log2(max(norm / _SMALL, 1))), _MOST_DOUBLINGS)
    short, identity = h[..., None] / 2**doublings, torch.ones_like(rates).diag_embed()
    tiny = short * jacobian
    average = identity + tiny @ (identity / 2 + tiny / 6)
    mean, flow = short * average @ rates[..., None], identity + tiny @ average
    covariance = short * average @ process @ average.mT
    for _ in range(doublings):
        mean, covariance, flow = mean + flow @ mean, covariance + flow @ covariance @ flow.mT, flow @ flow
    return mean[..., 0], flow, covariance
