"""Build this checkout a second time, with other options, without changing the first build.

    python tools/side_build.py DIRECTORY [-Ccmake.define.NAME=VALUE ...]

DIRECTORY/bin/python then imports that build, and every other package from the calling Python.
Nothing is downloaded, and nothing is written outside DIRECTORY.
"""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]


def main(directory: Path, *options: str) -> int:
    venv.create(directory, symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": directory, "platbase": directory})
    # Directories named in a .pth file are searched, but their own .pth files are not run, so the
    # caller's editable install is not visible.
    inherited = [path for path in sys.path[1:] if path.endswith("-packages")]
    Path(packages, "inherited.pth").write_text("\n".join(inherited))
    pip = [str(directory / "bin" / "python"), "-m", "pip", "install", "--quiet", "--no-index"]
    install_options = ["--no-build-isolation", "--no-deps", "--ignore-installed"]
    # GPU machines have an older Python than the package requires, which the source still runs on.
    install_options.append("--ignore-requires-python")
    build = ["--editable", str(REPOSITORY_ROOT), f"-Cbuild-dir={directory / 'cmake'}", *options]
    return subprocess.run([*pip, *install_options, *build]).returncode


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), *sys.argv[2:]))
