"""The three-scale hourglass that both graph networks are built on."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from pose_kernels.geometry import Skeleton
from pose_kernels.nn.constants import ModuleWithConstants

from .graph import WHOLE_BODY, partition_skeleton

MakeBlock = Callable[[Skeleton, int], nn.Module]
# The arguments are the node count, the input width and the output width.
MakeLinear = Callable[[int, int, int], nn.Module]


class Hourglass(ModuleWithConstants):
    """Six blocks: on joints, parts and the whole body, and back, with a skip at each scale.

    Features are (B, views × nodes, width). `make_block(skeleton, width)` builds a module that
    preserves that shape and also receives the `context` of `forward`. `make_decoder`, if given,
    replaces `make_block` in the decoder.
    """

    constant_names = ("part_members", "part_of_joint", "view_of_part")

    def __init__(
        self,
        skeleton: Skeleton,
        views: int,
        widths: Sequence[int],
        make_block: MakeBlock,
        make_linear: MakeLinear,
        make_decoder: MakeBlock | None = None,
        skips: bool = True,
    ) -> None:
        super().__init__()
        parts, part_indices = partition_skeleton(skeleton)
        self.skips, self.part_shape = skips, (views, len(parts))
        scales = list(zip((skeleton, parts, WHOLE_BODY), widths, strict=True))
        self.encoder = nn.ModuleList(make_block(*scale) for scale in scales)
        self.decoder = nn.ModuleList((make_decoder or make_block)(*scale) for scale in scales)
        transitions = list(zip((views * len(parts), views), pairwise(widths), strict=True))
        self.widen = nn.ModuleList(make_linear(count, *pair) for count, pair in transitions)
        self.narrow = nn.ModuleList(make_linear(count, *pair[::-1]) for count, pair in transitions)

        self.view_of_part = torch.arange(views).repeat_interleave(len(parts))
        self.part_of_joint = torch.tensor(
            [view * len(parts) + part for view in range(views) for part in part_indices]
        )
        groups = [
            (self.part_of_joint == part).nonzero()[:, 0] for part in range(views * len(parts))
        ]
        # Pad each group by repetition: the maximum is unchanged, and one gather serves all.
        slots = torch.arange(max(map(len, groups)))
        self.part_members = torch.stack([group[slots % len(group)] for group in groups])

    def forward(self, joints: Tensor, *context: Tensor) -> Tensor:
        encode_joints, encode_parts, encode_body = self.encoder
        decode_joints, decode_parts, decode_body = self.decoder
        (widen_parts, widen_body), (narrow_parts, narrow_body) = self.widen, self.narrow

        joints = encode_joints(joints, *context)
        parts = encode_parts(widen_parts(self._gather_members(joints).amax(2)), *context)
        body = encode_body(widen_body(torch.unflatten(parts, 1, self.part_shape).amax(2)), *context)
        unpooled = narrow_body(decode_body(body, *context)).index_select(1, self.view_of_part)
        parts = decode_parts(parts + unpooled if self.skips else unpooled, *context)
        unpooled = narrow_parts(parts).index_select(1, self.part_of_joint)
        return decode_joints(joints + unpooled if self.skips else unpooled, *context)

    def _gather_members(self, joints: Tensor) -> Tensor:
        """Return each part's joints, (B, views × parts, members, width)."""
        members = self.part_members
        if joints.requires_grad:
            # Indexing is one op, but on a GPU its backward pass sorts the indices.
            return joints.index_select(1, members.flatten()).unflatten(1, members.shape)
        return joints[:, members]
