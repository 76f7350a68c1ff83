"""Metrics of predicted poses against labeled ones, by each benchmark's protocol."""

from .joint_metrics import align, auc, mpjpe, pck
from .pcp import PCPScore, score_pcp, to_campus_joints, to_shelf_joints
from .precision import score_ap
from .thresholds import Thresholds

__all__ = [
    "PCPScore",
    "Thresholds",
    "align",
    "auc",
    "mpjpe",
    "pck",
    "score_ap",
    "score_pcp",
    "to_campus_joints",
    "to_shelf_joints",
]
