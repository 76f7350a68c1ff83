import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bench import results, steps, sweep
from bench.ops.cases import CASES
from bench.ops.graph_conv_cases import SharedGraphConvCase
from bench.ops.graph_network_cases import ModulatedGcnCase, SemGcnCase, StGcnCase
from bench.ops.sweep_cases import SEARCH_SPACES, SweepCase, sample_cases
from bench.ops.unproject_cases import LearnedCamerasCase, QueryPointsCase, UnprojectCase


@pytest.fixture(autouse=True)
def _restore_thread_count():
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


@settings(max_examples=3)
@given(seed=st.integers(0, 1000))
def test_every_seed_covers_the_bounds_of_every_range(seed):
    cases_by_op = {op: sample_cases(op, 16, seed) for op in SEARCH_SPACES}
    assert cases_by_op["soft_argmax"] == sample_cases("soft_argmax", 16, seed)

    def collect_values(op, get_value):
        return {get_value(item.case) for item in cases_by_op[op]}

    assert collect_values("graph_conv", lambda case: case.batch) >= {1, 1024}
    assert collect_values("graph_conv", lambda case: case.nodes) == {17, 5, 1}
    assert collect_values("graph_conv", lambda case: case.widths[1]) >= {2, 512}
    assert collect_values("unproject", lambda case: case.views) >= {1, 12}
    assert len(collect_values("unproject", lambda case: case.reduce)) == 4
    for op in ("unproject", "soft_argmax"):
        assert collect_values(op, lambda case: case.joints) >= {1, 133}
        assert collect_values(op, lambda case: math.prod(case.shape)) >= {16**3, 128**3}
    for cases in cases_by_op.values():
        assert len({case.precision for case in cases}) == 4
        assert {case.threads for case in cases} == {1, 2}


@pytest.mark.parametrize(
    "case",
    [
        SharedGraphConvCase(2, 2, (3, 4), 5, channels_first=True),
        *(case(2, 2, (3, 4), 5) for case in (SemGcnCase, StGcnCase, ModulatedGcnCase)),
        *(
            UnprojectCase(2, 3, 2, (9, 12), (3, 4, 5), reduce, True)
            for reduce in ("sum", "max", "softmax", "variance", "none")
        ),
        LearnedCamerasCase(2, 3, 2, (9, 12), (3, 4, 5)),
        QueryPointsCase(2, 3, 2, (9, 12), (1, 4, 5)),
    ],
    ids=lambda case: case.size,
)
def test_baselines_match_the_op_for_each_option(case):
    assert (
        sweep.time_case(SweepCase(case, "float64", True, 1), compiled=False, rounds=1)[
            "baseline_us"
        ]
        > 0
    )


def test_tiny_sweep_updates_the_page_worst_case_first(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- sweep -->\n<!-- end of sweep -->\n")
    sweep.main(["--tiny", f"--results={tmp_path / 'sweep.json'}", f"--page={page}"])
    rows = results.read_results(tmp_path / "sweep.json")["rows"]
    count = len(CASES["tiny"])
    assert [list(sweep.compute_speedups(row)) for row in rows] == [list(sweep.INTERFACES)] * count
    page_sizes = [line.split(" | ")[1] for line in page.read_text().splitlines()[-count - 1 : -1]]
    rows.sort(key=lambda row: min(sweep.compute_speedups(row).values()))
    assert page_sizes == [row["size"] for row in rows]


def test_tiny_networks_agree_on_the_ops_and_on_plain_layers(capsys):
    steps.main(["--tiny", "--eager"])
    assert capsys.readouterr().out.count("×**") == len(steps.TASKS)
