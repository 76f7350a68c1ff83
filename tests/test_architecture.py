"""The layout rules of docs/development.md, checked on the syntax trees of the source files."""

import ast
import importlib.util
import itertools
import re
from collections import defaultdict
from pathlib import Path

import pytest

from tests.doc_examples import REPOSITORY_ROOT

MODELS = "pose_kernels.models"
# Each layer may import only from itself and from earlier ones.
LAYERS = [
    ["geometry"],
    ["ops", "_cpu", "_cuda", "_runtime"],
    ["nn"],
    ["__init__"],  # `import pose_kernels` re-exports the layers above
    ["voxelpose", "learnable_triangulation"],
    ["io"],
    ["view"],
    ["models.devices", "models.distributed", "models.trained_rig"],
    ["models.network", "models.hourglass_gcn", "models.ctp"],
    ["models.__init__"],  # re-exports the networks
    ["models.data", "models.datasets"],
    ["models.pipeline"],
    ["models.rig"],
    ["models.training", "models.evaluation"],
    ["models.cli"],
]
LAYER_INDICES = {name: index for index, names in enumerate(LAYERS) for name in names}
# Names may repeat across the subdirectories of these directories, and across these files.
PARALLEL_DIRECTORIES = {"pose_kernels/ops", "bench"}
PARALLEL_FILES = {"json_formats.py", "paper.py"}
PRIVATE_API_FILES = {
    "torch": {
        "pose_kernels/ops/torch_internals.py",
        "bench/measure.py",
        # geometry is the first layer, so it cannot import torch_internals.
        "pose_kernels/geometry/collation.py",
        "pose_kernels/geometry/tensor_record.py",
        "pose_kernels/geometry/value_checks.py",
    },
    "triton": {"pose_kernels/ops/triton_launch.py", "bench/ops/stub_gpu.py"},
}
PRIVATE_API_PATTERNS = {
    "torch": re.compile(r"torch(\.\w+)*\._(?!_)"),
    "triton": re.compile(r"triton((\.\w+)*\._(?!_)|\.(runtime|compiler|backends)\b)"),
}


class SourceFile:
    def __init__(self, path, text):
        self.path, self.nodes = Path(path), list(ast.walk(ast.parse(text)))
        package = ".".join(self.path.parent.parts)
        self.package = re.sub(r"^models\b", MODELS, package)
        self.module = f"{self.package}.{self.path.stem}"

    def list_imports(self):
        """Yield each import's node, absolute dotted name and local name, at any nesting depth."""
        for node in self.nodes:
            if isinstance(node, ast.Import):
                yield from ((node, alias.name, alias.asname) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = "." * node.level + (node.module or "")
                base = importlib.util.resolve_name(base, self.package)
                for alias in node.names:
                    yield node, f"{base}.{alias.name}", alias.asname or alias.name

    def format_violation(self, node, message):
        return f"{self.path}:{node.lineno}: {message}"


def read_sources(*directories):
    paths = sorted(path for name in directories for path in (REPOSITORY_ROOT / name).rglob("*.py"))
    return [SourceFile(path.relative_to(REPOSITORY_ROOT), path.read_text()) for path in paths]


def get_layer_index(name):
    """Return the layer of a dotted name in the package. Unlisted names belong to an __init__."""
    prefix = "models." if f"{name}.".startswith(f"{MODELS}.") else ""
    component = f"{name}.".removeprefix(f"pose_kernels.{prefix}").partition(".")[0]
    directory = REPOSITORY_ROOT / ("models" if prefix else "pose_kernels")
    is_module = component and any(directory.glob(f"{component}.py"))
    if is_module or (component and (directory / component / "__init__.py").exists()):
        assert prefix + component in LAYER_INDICES, f"{prefix}{component} is missing from LAYERS"
    return LAYER_INDICES.get(prefix + component, LAYER_INDICES[f"{prefix}__init__"])


def find_layer_violations(source):
    # `python -m` of a module may call its command, since no importer runs that block.
    entry_point_imports = [
        child
        for node in source.nodes
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
        for child in node.body
    ]
    for node, name, _ in source.list_imports():
        root = name.partition(".")[0]
        if node in entry_point_imports and name.startswith(f"{MODELS}.cli."):
            continue
        if root in ("bench", "models", "tests", "tools") or (
            root == "pose_kernels" and get_layer_index(name) > get_layer_index(source.module)
        ):
            yield source.format_violation(node, f"imports {name}")


def find_relative_library_imports(source):
    for node, name, _ in source.list_imports():
        if getattr(node, "level", 0) and not name.startswith(f"{MODELS}."):
            yield source.format_violation(node, f"imports {name} by a relative name")


def find_command_line_code(source):
    if source.package.startswith(f"{MODELS}.cli"):
        return
    for node, name, _ in source.list_imports():
        if name.partition(".")[0] == "argparse":
            yield source.format_violation(node, "imports argparse")
    for node in source.nodes:
        if isinstance(node, ast.Name) and node.id == "print":
            yield source.format_violation(node, "uses print")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            for flag in re.findall(r"(?<![\w-])--[a-z][\w-]*", node.value):
                yield source.format_violation(node, f"mentions {flag}")


def find_test_module_imports(source):
    for node, name, _ in source.list_imports():
        if re.match(r"tests(\.\w+)*\.test_", name):
            yield source.format_violation(node, f"imports {name}")


def find_private_api_uses(source):
    imports = list(source.list_imports())
    aliases = {local_name: name for _, name, local_name in imports}
    references = [(node, name) for node, name, _ in imports]
    for node in source.nodes:
        if isinstance(node, ast.Attribute):
            root, _, attributes = ast.unparse(node).partition(".")
            references.append((node, f"{aliases.get(root, root)}.{attributes}"))
    for (node, name), library in itertools.product(references, PRIVATE_API_FILES):
        match = PRIVATE_API_PATTERNS[library].match(name)
        if match and str(source.path) not in PRIVATE_API_FILES[library]:
            yield source.format_violation(node, f"uses {name}")


@pytest.mark.parametrize(
    ("find_violations", "directories"),
    [
        (find_layer_violations, ["pose_kernels", "models"]),
        (find_relative_library_imports, ["models"]),
        (find_command_line_code, ["pose_kernels", "models"]),
        (find_test_module_imports, ["tests"]),
        (find_private_api_uses, ["pose_kernels", "models", "bench", "tools"]),
    ],
)
def test_sources_follow_rule(find_violations, directories):
    sources = read_sources(*directories)
    violations = [line for source in sources for line in find_violations(source)]
    assert sources
    assert not violations, "\n".join(violations)


@pytest.mark.parametrize(
    ("find_violations", "path", "text"),
    [
        (find_layer_violations, "pose_kernels/geometry/a.py", "def f():\n from ..ops import b"),
        (find_layer_violations, "pose_kernels/ops/a.py", "import pose_kernels as pk"),
        (find_layer_violations, "pose_kernels/io/a.py", "from pose_kernels import models"),
        (find_layer_violations, "models/pipeline/a.py", "from .. import rig"),
        (find_layer_violations, "models/data/a.py", "if a:\n from ..cli import b"),
        (find_layer_violations, "models/cli/a.py", "import bench"),
        (find_relative_library_imports, "models/rig/a.py", "from ...io import b"),
        (find_command_line_code, "models/rig/a.py", "from argparse import Namespace"),
        (find_command_line_code, "models/rig/a.py", "def f(log=print): pass"),
        (find_command_line_code, "pose_kernels/io/a.py", "raise ValueError(f'{a}: pass --unit')"),
        (find_test_module_imports, "tests/ops/test_a.py", "from .test_b import c"),
        (find_private_api_uses, "models/a.py", "import torch\ntorch._C.b()"),
        (find_private_api_uses, "models/a.py", "from torch import utils as u\nu._pytree"),
        (find_private_api_uses, "models/a.py", "from triton.runtime import driver"),
    ],
)
def test_rule_detects_violation(find_violations, path, text):
    assert list(find_violations(SourceFile(path, text)))


def have_same_role(paths):
    """Whether `paths` are in distinct sibling directories, and known to have the same role."""
    (grandparent, *others) = {path.parent.parent for path in paths}
    is_parallel = str(grandparent) in PARALLEL_DIRECTORIES or paths[0].name in PARALLEL_FILES
    return is_parallel and not others and len({path.parent for path in paths}) == len(paths)


def list_file_names(source):
    return [] if source.path.stem.startswith("__") else [source.path.name]


def list_class_names(source):
    return [node.name for node in source.nodes if isinstance(node, ast.ClassDef)]


@pytest.mark.parametrize("list_names", [list_file_names, list_class_names])
def test_names_are_unique(list_names):
    paths_by_name = defaultdict(list)
    for source in read_sources("pose_kernels", "models", "bench", "tools"):
        for name in list_names(source):
            paths_by_name[name].append(source.path)
    duplicates = [
        f"{name}: {', '.join(map(str, paths))}"
        for name, paths in paths_by_name.items()
        if len(paths) > 1 and not have_same_role(paths)
    ]
    assert not duplicates, "\n".join(duplicates)
