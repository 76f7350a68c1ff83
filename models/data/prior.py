"""A small Gaussian mixture over body poses: the default when no pose bank is given.

`python -m pose_kernels.models.data.prior BANK FILE` fits it.
"""

from pathlib import Path

import numpy as np
from scipy.cluster.vq import kmeans2

from pose_kernels.io.files import atomic_write

from .bodies import PoseBank

_PRIOR_PATH = Path(__file__).with_name("prior.npz")
_COMPONENT_COUNT, _RANK = 64, 12
_BANK_SIZE = 20_000


def fit_prior(bank: PoseBank, path: Path) -> None:
    """Cluster `bank`, and write each cluster's weight, mean and principal axes to `path`."""
    points = np.concatenate([bank.limbs.reshape(len(bank), -1, 3), bank.head[:, None]], 1)
    poses = (points - points.mean(1, keepdims=True)).reshape(len(bank), -1)
    means, labels = kmeans2(poses, _COMPONENT_COUNT, iter=20, minit="++", seed=0)
    axes = []
    for component, mean in enumerate(means):
        offsets = poses[labels == component] - mean
        variances, directions = np.linalg.eigh(offsets.T @ offsets / max(len(offsets), 1))
        axes.append((directions * np.sqrt(variances.clip(0))).T[-_RANK:])
    weights = np.bincount(labels, minlength=_COMPONENT_COUNT) / len(labels)
    with atomic_write(path) as file:
        np.savez(file, shares=weights, means=means.astype("f2"), axes=np.array(axes, "f2"))


def sample_builtin_bank(held_out: bool = False, path: Path = _PRIOR_PATH) -> PoseBank:
    """Sample poses from the mixture in `path`, with one fixed seed per value of `held_out`."""
    rng = np.random.default_rng(int(held_out))
    with np.load(path) as file:
        components = rng.choice(_COMPONENT_COUNT, _BANK_SIZE, p=file["shares"])
        offsets = rng.normal(size=(_BANK_SIZE, 1, _RANK)) @ file["axes"][components]
        points = (file["means"][components] + offsets[:, 0]).reshape(_BANK_SIZE, -1, 3)
    return PoseBank(points[:, :-1].reshape(_BANK_SIZE, -1, 2, 3), points[:, -1])


if __name__ == "__main__":
    from ..cli.fit_prior import main

    main()
