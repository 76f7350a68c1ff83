"""graph_conv in plain PyTorch."""

import torch
from torch import Tensor

from ...geometry import CategoryGraph
from ..checks import get_accumulator_dtype


def graph_conv(
    x: Tensor,
    graph: CategoryGraph,
    weight: Tensor,
    node_weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    edge_weight: Tensor | None = None,
    sender_weight: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """y = act(Σ_c ((A_c ⊙ E_c) ((x W_c) ⊙ S_c)) ⊙ F_c + bias), for x of shape (B, N, Din)."""
    accumulator_dtype = get_accumulator_dtype(x.dtype)
    categories, nodes, _ = graph.shape
    receiver, category, sender = graph.edges[0].long().unbind(-1)
    receives, sends = graph.offsets.diff().view(2, nodes, categories).mT[..., None] > 0
    values = graph.values[0].to(accumulator_dtype)
    if edge_weight is not None:
        values = values * edge_weight[category, receiver, sender]

    def sum_messages(messages: Tensor) -> Tensor:
        """Edge by edge: a dense product would spread a NaN through A's zeros."""
        sums = messages.new_zeros(x.shape[0], categories * nodes, messages.shape[2])
        sums = sums.index_add(1, category * nodes + receiver, messages * values[:, None])
        return sums.unflatten(1, (categories, nodes))

    def multiply(rows: Tensor) -> Tensor:
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
            return torch.einsum("bcni,cio->bcno", rows, weight.to(accumulator_dtype))

    features = x.to(accumulator_dtype)
    if sender_weight is None:
        terms = multiply(sum_messages(features[:, sender]))
    else:
        products = multiply(torch.where(sends, features[:, None], 0))
        terms = sum_messages(products[:, category, sender] * sender_weight[category, sender])
    if node_weight is not None:
        terms = terms * node_weight
    y = torch.where(receives, terms, 0).sum(1, dtype=accumulator_dtype)
    if bias is not None:
        y = y + bias
    return (y.relu() if activation == "relu" else y).to(x.dtype).contiguous()
