import pytest
import torch

from bench.ops.benchmarks import OpBenchmark, Workload
from bench.ops.cases import CASES

WORKLOAD = Workload(CASES["tiny"][0], 0, "bfloat16", True, torch.device("cpu"), tiny=True)
EINSUM = OpBenchmark(WORKLOAD, "eager", "einsum")


@pytest.mark.parametrize("name", WORKLOAD.case.formulations)
def test_correct_baseline_passes_for_every_seed(name):
    """For one seed in twenty, flipped ReLUs change a gradient of this small case by over 10%."""
    for seed in range(100):
        OpBenchmark(WORKLOAD, "eager", name).assert_matches_reference(WORKLOAD.make_inputs(seed))


def scale_gradient(y):
    y.register_hook(lambda gradient: 1.05 * gradient)
    return y


def zero_one_node(y):
    return y.index_fill(1, torch.tensor([3]), 0)


def omit_relu_in_backward(*inputs):
    linear = WORKLOAD.case.formulations["einsum"](WORKLOAD.case.adjacency.bfloat16())(*inputs)
    return linear + (linear.relu() - linear).detach()


@pytest.mark.parametrize(
    ("function", "result_index"),
    [
        (lambda *inputs: scale_gradient(EINSUM.function(*inputs)), 1),
        (lambda *inputs: zero_one_node(EINSUM.function(*inputs)), 0),
        (omit_relu_in_backward, 1),
    ],
    ids=["gradient 5% off", "outputs zeroed", "gradient through inactive ReLUs"],
)
def test_incorrect_implementation_raises(function, result_index):
    with pytest.raises(AssertionError, match=f"result {result_index} has error norm"):
        OpBenchmark(WORKLOAD, "eager", "wrong", function).assert_matches_reference(
            WORKLOAD.make_inputs()
        )
