import pytest

from bench import report, results

MACHINE = {"device": "A card", "backends": {}, "python": "3", "torch": "2", "date": "2000-01-01"}


def make_row(kind, name, device_us, wall_us, **metrics):
    labels = {"op": "unproject", "size": "big", "rank": 0, "precision": "float32"}
    labels |= {"direction": "forward", "kind": kind, "name": name, "peak_mb": 2, "results_mb": 1}
    return labels | {"device_us": device_us, "wall_us": wall_us} | metrics


ROWS = [
    make_row("eager", "slow", 900, 900),
    make_row("eager", "quick", 500, 510),
    make_row("compiled", "slow", 400, 2000),
    make_row("eager", results.CACHED_TABLE, 150, 340),
    make_row("kernel", "cuda", 100, 170, limit_us=80, gflops=1, gbps=1),
]


def test_fastest_baseline_is_selected_per_clock():
    assert report.format_speed_table(report.group_by_workload(ROWS)).endswith(
        "| 100 µs | 170 µs | 500 µs (quick) | 400 µs (slow) | **4.0×** | **3.0×** | 80% |\n"
    )


def test_terminal_summary_shows_both_clocks():
    summary = report.format_terminal_summary(report.group_by_workload(ROWS))
    assert summary.endswith("400 | cuda 100.0 4.0× 80% [170 3.0×]\n")


def test_cpu_results_have_only_wall_time():
    rows = [{key: value for key, value in row.items() if key != "device_us"} for row in ROWS]
    header, _, line = report.format_speed_table(report.group_by_workload(rows)).splitlines()
    assert header.endswith("| Time | Best eager | Best compiled | Speed-up | Of limit |")
    assert line.endswith("| cuda | 170 µs | 510 µs (quick) | 2.00 ms (slow) | **3.0×** | 47% |")


def test_networks_are_compared_with_the_same_compilation_on_both_clocks():
    rows = [
        make_row("eager", "einsum", 900, 3000),
        make_row("eager", "gather", 800, 4000),
        make_row("compiled", "gather", 600, 630),
        make_row("kernel", "auto", 400, 1000),
        make_row("kernel", "auto+compile", 200, 420),
    ]
    workloads = report.group_by_workload(
        entry | {"op": "gcn_step", "direction": "step"} for entry in rows
    )
    eager, compiled = report.format_network_table(workloads).splitlines()[2:]
    assert eager.endswith(
        "| eager | 1.00 ms | 3.00 ms (einsum) | **3.0×** | 400 µs | 800 µs (gather) | **2.0×** |"
    )
    assert compiled.endswith(
        "| compiled | 420 µs | 630 µs (gather) | **1.5×** | 200 µs | 600 µs (gather) | **3.0×** |"
    )


def test_cached_table_is_reported_separately():
    assert report.format_cached_table_comparison(report.group_by_workload(ROWS)).endswith(
        "| 150 µs | 340 µs | 1.5× (cuda) | 2.0× (cuda) |\n"
    )


def test_a_page_is_rewritten_only_between_its_markers(tmp_path):
    source, page = tmp_path / "run.json", tmp_path / "page.md"
    results.write_results(source, machine=MACHINE, rows=ROWS)
    page.write_text("Above\n<!-- results -->\nstale\n<!-- end of results -->\nBelow\n")
    report.main([str(source), "--page", str(page)])
    text = page.read_text()
    assert text.startswith("Above\n<!-- results -->\nA card")
    assert text.endswith("<!-- end of results -->\nBelow\n")
    assert "stale" not in text
    assert results.read_results(tmp_path / "page.json")["rows"] == ROWS
    assert (tmp_path / "page.png").read_bytes().startswith(b"\x89PNG")


def test_json_without_format_version_raises(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(ValueError, match=r"other\.json has format_version None, expected 1"):
        results.read_results(tmp_path / "other.json")
