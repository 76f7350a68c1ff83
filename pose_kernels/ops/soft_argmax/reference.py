"""soft_argmax in plain PyTorch."""

import torch
from torch import Tensor

from ..checks import get_accumulator_dtype


def soft_argmax(logits: Tensor, beta: float | Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The mean voxel index under softmax(beta · logits), then its peak, variance and logsumexp."""
    logits = logits.to(get_accumulator_dtype(logits.dtype))
    # The shift changes nothing but the rounding of the product.
    shift = logits.detach().amax((2, 3, 4), keepdim=True).nan_to_num(0, 0, 0)
    scores = beta * (logits - shift)
    weights = scores.exp()
    total = weights.sum((2, 3, 4), keepdim=True)
    probabilities = weights / total

    means, variances = [], []
    for others in ((3, 4), (2, 4), (2, 3)):
        marginal = probabilities.sum(others)
        index = torch.arange(marginal.shape[-1], dtype=logits.dtype, device=logits.device)
        mean = (marginal * index).sum(-1)
        means.append(mean)
        variances.append((marginal * (index - mean[..., None]).square()).sum(-1))
    logsumexp = (total.log() + beta * shift)[..., 0, 0, 0]
    # From the scores, so that only equal logits tie, not all that round to one probability.
    peak = scores.amax((2, 3, 4)).exp() / total[..., 0, 0, 0]
    return torch.stack(means, dim=-1), peak, torch.stack(variances, dim=-1), logsumexp


def soft_argmax_2d(logits: Tensor, beta: float | Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The same for (P, C, H, W), with the mean and variance as x and y."""
    mean, peak, variance, logsumexp = soft_argmax(logits.mT[..., None], beta)
    return mean[..., :2].contiguous(), peak, variance[..., :2].contiguous(), logsumexp
