"""The JSON that benchmarks write and reports read. Needs only the standard library."""

import json
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
NETWORKS = ("hourglass_gcn", "ctp", "gcn_step", "voxel_step")
# The values of a row's "op", in the order of the reports.
OPS = ("graph_conv", "unproject", "soft_argmax", "soft_argmax_2d", "render_heatmaps", *NETWORKS)
# The name of the default back end under torch.compile.
KERNELS_COMPILED = "auto+compile"
# A baseline that is reported separately: it needs a fixed rig and grid, and 160 bytes per voxel.
CACHED_TABLE = "cached table"

Row = dict[str, Any]


def write_results(path: Path, **fields: Any) -> None:
    """Replace `path` atomically. Each list element gets one line, so that diffs are readable."""

    def encode_value(value: Any) -> str:
        if isinstance(value, list):
            return "[\n" + ",\n".join(map(encode_value, value)) + "\n]"
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))

    fields = {"format_version": FORMAT_VERSION} | fields
    text = ",\n".join(f'"{name}": {encode_value(value)}' for name, value in fields.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".partial")
    temporary_path.write_text("{" + text + "}\n", encoding="utf-8")
    temporary_path.replace(path)


def read_results(path: Path) -> dict[str, Any]:
    results = json.loads(path.read_text(encoding="utf-8"))
    if (version := results.get("format_version")) != FORMAT_VERSION:
        raise ValueError(f"{path} has format_version {version}, expected {FORMAT_VERSION}")
    return results
