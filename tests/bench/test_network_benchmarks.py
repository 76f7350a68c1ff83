import importlib

import pytest
import torch

from bench.networks import plain_layers
from bench.networks.benchmarks import NetworkBenchmark
from bench.networks.cases import NETWORK_CASES

INFERENCE, STEP = NETWORK_CASES["tiny"][:2]


def make_benchmark(case, name):
    return NetworkBenchmark(case, "float32", torch.device("cpu"), True, "eager", name)


def scale_gradient(y):
    return y + 0.2 * (y - y.detach())


@pytest.mark.parametrize(
    ("case", "corrupt", "cause"),
    [(INFERENCE, lambda y: y.roll(1, 1), "the output"), (STEP, scale_gradient, "the gradient")],
)
def test_incorrect_baseline_raises(case, corrupt, cause, monkeypatch):
    make_benchmark(case, "einsum").warm_up()
    forward = plain_layers.PlainGraphConv.forward
    monkeypatch.setattr(plain_layers.PlainGraphConv, "forward", lambda *x: corrupt(forward(*x)))
    with pytest.raises(AssertionError, match=f"{cause} has error norm"):
        make_benchmark(case, "einsum").warm_up()


def test_timed_training_step_updates_the_weights():
    benchmark = make_benchmark(STEP, "gather")
    with benchmark.apply_settings():
        losses = [benchmark.step_function() for _ in range(30)]
    assert losses[-1] < 0.9 * losses[0]


def test_baselines_call_none_of_the_ops():
    for case in NETWORK_CASES["tiny"][:3]:
        benchmark = make_benchmark(case, case.list_formulations("float32", compiled=False)[0])
        with benchmark.apply_settings(), pytest.MonkeyPatch.context() as patch:
            step = benchmark.step_function  # fusing the network calls graph_conv once
            for op in ("graph_conv", "unproject", "soft_argmax"):
                patch.delattr(importlib.import_module(f"pose_kernels.ops.{op}.reference"), op)
            step()
