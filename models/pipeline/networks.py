"""The networks of a pipeline: which ones run, on which joints, and in which frame and scale."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.skeleton import COCO17, Skeleton
from pose_kernels.geometry.world import World, format_direction
from pose_kernels.io import InputError

from ..ctp import CTP, PaperCTP
from ..hourglass_gcn import HourglassGCN, RayGCN
from ..network import Network
from ..trained_rig import RigMatch
from .estimator import MODELS

DEFAULT_MODEL = "ctp+gcn"
_MIN_UP_COSINE = np.cos(np.radians(30))
_MAX_UNIT_RATIO = 1.5


class EstimatorFrame(NamedTuple):
    """A point X, in metres in the calibration's axes, is at `scale * axes @ (X - origin)`."""

    axes: NDArray
    origin: NDArray
    scale: float  # makes the subjects about as large as adults


class TrainedNetwork(NamedTuple):
    file: Path
    network: Network

    @property
    def is_general(self) -> bool:
        """Whether it is for the people and rigs that the shipped weights are for."""
        network = self.network
        return network.skeleton == COCO17 and network.body_size == 1 and not network.is_rig_specific

    def match_rig(self, cameras: Cameras, names: Sequence[str] | None) -> RigMatch | None:
        """Match the recorded rig, if any. Another rig raises only for a rig-specific network."""
        if self.network.rig is None or self.is_general:
            return None
        with suppress(*(() if self.network.is_rig_specific else (InputError,))):
            return self.network.rig.match_cameras(cameras, names, self.file)
        return None


class NetworkSet(NamedTuple):
    """The networks of one of `MODELS`. Those that are not in `trained` are the shipped ones."""

    model: str
    trained: dict[type[Network], TrainedNetwork]  # by their class in `MODELS`

    @classmethod
    def from_files(cls, model: str | None, files: Iterable[str | Path]) -> Self:
        """Load `files`. The default `model` adds no shipped network to a specialized one."""
        if model is not None and model not in MODELS:
            raise ValueError(f"model must be one of {', '.join(MODELS)}, got {model!r}")
        trained: dict[type[Network], TrainedNetwork] = {}
        for file in map(Path, files):
            network = Network.load(file)
            base = RayGCN if isinstance(network, HourglassGCN | RayGCN) else CTP
            is_used = (
                isinstance(network, base | HourglassGCN) and base in MODELS[model or DEFAULT_MODEL]
            )
            if not is_used:
                model = model or DEFAULT_MODEL
                raise InputError(f"{file}: contains {network.name}, which `{model=}` does not use")
            if base in trained:
                raise InputError(f"{file}: weights for {base.name} are given twice")
            trained[base] = TrainedNetwork(file, network)
        if model is None and not all(entry.is_general for entry in trained.values()):
            model = next(name for name, bases in MODELS.items() if {*bases} == {*trained})
        networks = cls(model or DEFAULT_MODEL, trained)
        networks._check_skeletons()
        return networks

    @property
    def specialized(self) -> list[TrainedNetwork]:
        """The networks for a certain rig, skeleton or size. A CTP is first: it needs its frame."""
        entries = (self.trained.get(base) for base in (CTP, RayGCN))
        return [entry for entry in entries if entry and not entry.is_general]

    @property
    def skeleton(self) -> Skeleton | None:
        """The networks' joints, or None without networks."""
        if self.specialized:
            return self.specialized[0].network.skeleton
        return COCO17 if MODELS[self.model] else None

    @property
    def requires_humans(self) -> bool:
        return self.skeleton == COCO17 and all(x.network.body_size == 1 for x in self.specialized)

    def find_world(self, cameras: Cameras, names: Sequence[str] | None = None) -> World | None:
        """Return the world that was recorded with these `cameras`, in their unit, or None.

        Raises:
            InputError: if a network was trained for another rig.
        """
        matches = [
            (entry.network.rig, entry.match_rig(cameras, names)) for entry in self.specialized
        ]
        return next((rig.world._replace(unit=x.unit) for rig, x in matches if rig and x), None)

    def compute_frame(
        self, cameras: Cameras, world: World, names: Sequence[str] | None = None
    ) -> EstimatorFrame:
        """Return the frame that the networks were trained in, or else that of `world`."""
        axes, origin = world.compute_frame(cameras)
        if not self.specialized:
            return EstimatorFrame(axes, origin, world.estimator_scale)
        entry, match = next(
            ((x, match) for x in self.specialized if (match := x.match_rig(cameras, names))),
            (self.specialized[0], None),
        )
        ratio, network = 1.0, self.specialized[0].network
        if match:
            ratio = match.unit / world.unit
            _check_world(entry, world, ratio)
            axes, origin = match.axes, match.origin / ratio
        if isinstance(network, PaperCTP) and network.on_floor:
            # Training without labels only guesses the floor. The subjects show where it is.
            if world.floor is not None and np.dot(world.up, axes[2]) > _MIN_UP_COSINE:
                origin = origin + (world.floor - origin @ world.up) * axes[2]
            elif not match:  # the origin is where the cameras aim, at about the bodies' centers
                origin = origin - network.cube_size / 2 * axes[2]
        return EstimatorFrame(axes, origin, ratio / network.body_size)

    def find_trained_views(self, cameras: Cameras) -> list[int] | None:
        """Return the graph network's `RigMatch.views`, if it has a rig."""
        match = self.trained[RayGCN].match_rig(cameras, None) if RayGCN in self.trained else None
        return match.views if match else None

    def prepare_network[Base: Network](self, base: type[Base], device: torch.device) -> Base | None:
        """Return the fused network of class `base` for the estimator's frame, or None."""
        if base not in MODELS[self.model]:
            return None
        network = self.trained[base].network if base in self.trained else base.pretrained()
        # It was built in torch's default dtype, and the estimator's tensors are float32.
        network = network.fuse_for_inference().to(device, torch.float32)
        if base in self.trained and not self.trained[base].is_general:
            network.scale_lengths(1 / self.specialized[0].network.body_size)
        return network  # type: ignore[return-value]

    def _check_skeletons(self) -> None:
        for entry in self.specialized:
            for base in MODELS[self.model]:
                other = self.trained[base].network.skeleton if base in self.trained else COCO17
                if other.joint_names != entry.network.skeleton.joint_names:
                    raise InputError(
                        f"{entry.file}: it has the joints of {entry.network.skeleton.name}, but "
                        f"`model={self.model!r}` also runs {base.name}, on {other.name}: "
                        "omit `model`"
                    )


def _check_world(entry: TrainedNetwork, world: World, unit_ratio: float) -> None:
    """Raise if the people contradict the world that training assumed. Animals do not measure it."""
    assert entry.network.rig is not None
    trained = entry.network.rig.world
    if not (world.is_human and entry.network.skeleton.is_human):
        return
    if np.dot(trained.up, world.up) < _MIN_UP_COSINE:
        raise InputError(
            f"{entry.file}: trained with the vertical {format_direction(trained.up)}, but it is "
            f"{format_direction(world.up)}: train again with that `up`"
        )
    if not 1 / _MAX_UNIT_RATIO < unit_ratio < _MAX_UNIT_RATIO:
        raise InputError(
            f"{entry.file}: trained with {unit_ratio * world.unit:g} m per unit of the "
            f"calibration, but it is {world.unit:g} m: train again with that `unit`"
        )
