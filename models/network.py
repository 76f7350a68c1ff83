"""Networks that save their configuration with their weights."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Self

import safetensors.torch
import torch

from pose_kernels.geometry.skeleton import COCO17, NonHumanSkeleton, Skeleton, find_skeleton
from pose_kernels.io.files import InputError, atomic_write, wrap_read_errors
from pose_kernels.nn.constants import ModuleWithConstants
from pose_kernels.nn.fusion import fuse_for_inference

from .trained_rig import TrainedRig

FORMAT_VERSION = 1
_HEADER_KEY = "pose_kernels"
_registry: dict[str, type["Network"]] = {}

# A skeleton, the name of a known one, or the result of `encode_skeleton`.
type SkeletonSpec = Skeleton | str | Mapping[str, Any]


def resolve_skeleton(spec: SkeletonSpec) -> Skeleton:
    if isinstance(spec, Skeleton):
        return spec
    if isinstance(spec, str):
        return find_skeleton(spec)
    skeleton_class = Skeleton if spec.get("is_human", True) else NonHumanSkeleton
    bones = tuple(map(tuple, spec["bones"]))
    return skeleton_class(spec["name"], tuple(spec["joint_names"]), bones)


def check_body_size(body_size: float) -> None:
    if not 0 < body_size < torch.inf:
        raise ValueError(f"body_size must be positive, got {body_size}")


def encode_skeleton(skeleton: Skeleton) -> dict[str, Any]:
    """Return `skeleton` as a value of `Network.config`."""
    is_declared_non_human = isinstance(skeleton, NonHumanSkeleton)
    return asdict(skeleton) | ({"is_human": False} if is_declared_non_human else {})


class Network(ModuleWithConstants):
    """A module that can be rebuilt from `config`, its constructor's keyword arguments.

    Weights files identify a class by its `name=` class keyword. A subclass without one reads and
    writes its parent's files.

    Attributes:
        skeleton: the joints of its input and output.
        body_size: its subjects' size relative to an adult's.
        rig: the cameras and the world that it was trained for, or None. Saved with the weights.
        split: the Panoptic split that it was trained on, or None. Saved likewise.
    """

    name: ClassVar[str]
    # The parameters' dtype in a file. Buffers are not cast: counts and variances would overflow.
    stored_dtype: ClassVar[torch.dtype] = torch.float16
    # Whether the network is valid only for its `rig`, if it has one.
    is_rig_specific: ClassVar[bool] = False
    is_fused = False
    skeleton: Skeleton = COCO17
    body_size = 1.0
    rig: TrainedRig | None = None
    split: str | None = None

    def __init_subclass__(cls, name: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if name is None:
            cls.name = getattr(cls, "name", cls.__name__)
            return
        # A notebook cell that runs again redefines its class.
        registered = _registry.get(name, cls)
        if (registered.__module__, registered.__qualname__) != (cls.__module__, cls.__qualname__):
            raise ValueError(f"name {name!r} belongs to {registered.__name__}: omit or change it")
        cls.name, _registry[name] = name, cls

    def __init__(self, **config: Any) -> None:
        super().__init__()
        self.config = config

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "Network":
        """Return the untrained published network. `name` is "paper"; `changes` override config."""
        if name != "paper":
            raise ValueError(f"preset name must be 'paper', got {name!r}")
        names = [vars(base)["name"] for base in cls.__mro__ if "name" in vars(base)]
        for base_name in names:
            if paper_class := _registry.get(f"{base_name.removesuffix('-paper')}-paper"):
                return (cls if issubclass(cls, paper_class) else paper_class)(**changes)
        raise ValueError(f"{cls.__name__} has no 'paper' preset")

    def fuse_for_inference(self) -> Self:
        """Return a frozen copy that computes what `eval()` does, with the batch norms folded.

        Later changes to this network do not affect the copy, and the copy cannot be saved.
        """
        return fuse_for_inference(self)

    def scale_lengths(self, factor: float) -> None:
        """Adapt a fused network, in place, to a world whose lengths are multiplied by `factor`."""
        self.body_size *= factor

    def make_fused(self) -> Self:
        self.is_fused = True
        return self

    def save(self, path: str | Path) -> None:
        """Write the config, the rig and the weights to the safetensors file `path`."""
        if self.is_fused:
            raise ValueError(
                "a fused network cannot be saved: save the original, and call "
                "fuse_for_inference() after loading it"
            )
        header = {"format_version": FORMAT_VERSION, "network": self.name, "config": self.config}
        if self.rig is not None:
            header["rig"] = self.rig.to_json()
        if self.split is not None:
            header["split"] = self.split
        tensors = {key: value.contiguous() for key, value in self.state_dict().items()}
        for key, _ in self.named_parameters():
            tensors[key] = tensors[key].to(self.stored_dtype)
        with atomic_write(Path(path)) as file:
            file.write(safetensors.torch.save(tensors, {_HEADER_KEY: json.dumps(header)}))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Return the network in file `path`, in evaluation mode. `Network.load` accepts any."""
        errors = (safetensors.SafetensorError, RuntimeError)
        with wrap_read_errors(Path(path), "a pose_kernels weights file", *errors):
            with safetensors.safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})[_HEADER_KEY])
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            if (version := header["format_version"]) > FORMAT_VERSION:
                raise InputError(f"{path}: format_version {version} needs a newer release")
            if not all(tensor.isfinite().all() for tensor in tensors.values()):
                raise InputError(f"{path}: some weights are not finite")
            name = header["network"]
            network_class = cls if getattr(cls, "name", None) == name else _registry[name]
            network = network_class(**header["config"])
            if not isinstance(network, cls):
                raise InputError(f"{path}: contains network {network.name}, expected {cls.name}")
            network.load_state_dict(tensors)
            if "rig" in header:
                network.rig = TrainedRig.from_json(header["rig"])
            network.split = header.get("split")
        return network.eval()

    @classmethod
    def pretrained(cls) -> Self:
        """Return the network with the shipped weights, which were trained on random rigs."""
        return cls.load(Path(__file__).parent / "pretrained" / f"{cls.name}.safetensors")
