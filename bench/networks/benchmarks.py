"""Network benchmarks: one network on the ops or on plain PyTorch, eager or compiled."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from bench.networks.cases import NETWORK_CASES, NetworkCase
from bench.networks.plain_layers import replace_layers, use_plain_ops
from bench.ops.benchmarks import DTYPES, TOLERANCES, Kind, assert_near, use_torch_settings
from bench.results import KERNELS_COMPILED, Row
from pose_kernels.models.network import Network

# Rounding flips ReLUs and maxima, which changes a whole network's gradient more than an op's.
_GRADIENT_TOLERANCE = 0.02
_KERNEL_NAMES: dict[Kind, str] = {"eager": "auto", "compiled": KERNELS_COMPILED}


@dataclass(frozen=True)
class NetworkBenchmark:
    case: NetworkCase
    precision: str
    device: torch.device
    tiny: bool
    kind: Kind
    name: str  # a back end, or a baseline's formulation

    @property
    def labels(self) -> Row:
        labels = {"op": self.case.op, "size": self.case.size, "rank": 0}
        labels |= {"precision": self.precision, "kind": self.kind, "name": self.name}
        return labels | {"direction": "step" if self.case.recipe else "forward"}

    @contextlib.contextmanager
    def apply_settings(self) -> Iterator[None]:
        is_kernel, trains = self.kind == "kernel", self.case.recipe is not None
        with (
            contextlib.nullcontext() if is_kernel else use_plain_ops(),
            use_torch_settings(self.name if is_kernel else "reference", self.precision, trains),
        ):
            yield

    def _build_network_and_inputs(self) -> tuple[Network, tuple]:
        """Return the network and its inputs, which have the same values in every benchmark."""
        case, dtype = self.case, DTYPES[self.precision]
        torch.manual_seed(0)
        network = case.build_network()
        with torch.no_grad():
            for parameter in network.parameters():
                # Zeros would mask an incorrect layer, and run faster.
                if not parameter.any():
                    parameter.normal_(std=0.02)
        inputs = case.make_inputs(self.device, dtype)
        if case.recipe is None:
            network = network.eval() if self.name == "reference" else network.fuse_for_inference()
        network.to(self.device, dtype if case.casts_weights else None)
        if self.kind != "kernel":
            replace_layers(network, [self.name], dtype=dtype)
        return network, inputs

    @functools.cached_property
    def step_function(self) -> Callable[[], Tensor]:
        """The timed function. It returns the output, or the loss before the update."""
        network, inputs = self._build_network_and_inputs()
        recipe, dtype = self.case.recipe, DTYPES[self.precision]
        forward: Any = self.case.run_forward
        is_compiled = self.kind == "compiled" or self.name == KERNELS_COMPILED
        if is_compiled:
            options: Any = {"backend": "eager"} if self.tiny else {"mode": "reduce-overhead"}
            forward = torch.compile(forward, fullgraph=True, dynamic=False, **options)
        if dtype != torch.float32 and not self.case.casts_weights:
            forward = torch.autocast(self.device.type, dtype)(forward)
        optimizer = None if recipe is None else recipe.make_optimizer(network, recipe.learning_rate)

        def run_step() -> Tensor:
            if is_compiled:
                torch.compiler.cudagraph_mark_step_begin()
            if optimizer is None:
                return forward(network, *inputs)
            optimizer.zero_grad()
            loss = forward(network, *inputs)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return run_step

    def _compute_exact_results(self) -> list[Tensor]:
        """Return the result and any gradient, eagerly in float32 and without dropout."""
        exact = replace(self, precision="float32")
        with exact.apply_settings(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            network, inputs = exact._build_network_and_inputs()
            for module in network.modules():
                if isinstance(module, nn.Dropout):
                    module.eval()
            result = self.case.run_forward(network, *inputs)
            if self.case.recipe is None:
                return [result]
            gradients = torch.autograd.grad(result, list(network.parameters()))
            return [result.detach(), torch.cat([gradient.flatten() for gradient in gradients])]

    @functools.cached_property
    def _comparisons(self) -> list[tuple[str, Tensor, Tensor, float]]:
        """Run the first steps, which compile. Return the arguments of each `assert_near`."""
        reference = replace(self, kind="kernel", name="reference")
        expected, *expected_gradient = reference._compute_exact_results()
        with self.apply_settings():
            # CUDA graphs are warmed up in the first call, recorded in the second, then replayed.
            calls = [self.step_function] * (1 if self.tiny else 3)
            results = [call().to(torch.float32, copy=True) for call in calls]
        if self.case.recipe is None:
            return [("the output", results[-1], expected, TOLERANCES[DTYPES[self.precision]])]
        loss, gradient = self._compute_exact_results()
        return [
            ("the loss", loss, expected, TOLERANCES[torch.float32]),
            ("the gradient", gradient, expected_gradient[0], _GRADIENT_TOLERANCE),
            # Dropout is on here, and draws other masks when it is compiled.
            ("the timed step's loss", results[0], expected, TOLERANCES[torch.bfloat16]),
        ]

    def warm_up(self) -> None:
        """Compile, and compare with the unfused network on the reference ops."""
        for comparison in self._comparisons:
            assert_near(*comparison)


def list_network_benchmarks(
    device: torch.device, precisions: Sequence[str], tiny: bool
) -> list[NetworkBenchmark]:
    benchmarks = []
    cases = NETWORK_CASES["tiny" if tiny else device.type]
    for case, precision, kind in itertools.product(cases, precisions, _KERNEL_NAMES):
        names = case.list_formulations(precision, kind == "compiled")
        if names and (precision != "tf32" or case.op in ("hourglass_gcn", "gcn_step")):
            make = functools.partial(NetworkBenchmark, case, precision, device, tiny)
            benchmarks += [make("kernel", _KERNEL_NAMES[kind]), *(make(kind, n) for n in names)]
    return benchmarks
