"""No kernel holds the per-category, per-view or per-coordinate tensor that plain PyTorch does."""

import pytest
import torch

from bench.measure import measure_peak_bytes

from .harness import differentiate, get_scratch_limit, make_grad_outputs
from .problems import make_headline_problem
from .targets import each_op_and_target, is_default_kernel


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "training"])
@each_op_and_target(lambda target: is_default_kernel(target) and not target.emulated)
def test_peak_memory(op, target, backward):
    problem = make_headline_problem(op).to(target.device)
    grad_outputs = make_grad_outputs(problem())

    def call():
        return differentiate(problem, lambda _: grad_outputs, None if backward else [])

    results = sum(x.nbytes for x in call().values())
    threads = 2 if target.on_gpu else torch.get_num_threads()
    allowed = results + get_scratch_limit(problem, backward, threads)
    assert measure_peak_bytes(call, torch.device(target.device)) <= allowed
