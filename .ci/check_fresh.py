"""Fail unless the notebooks are clean and the package is exactly what they export."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

BY_HAND = {"__init__.py", "provenance/__init__.py", "py.typed"}


def contents(root: Path) -> dict[Path, bytes]:
    files = [*root.glob("nbs/**/*.ipynb"), *root.glob("tensorkit/**/*.py")]
    return {file.relative_to(root): file.read_bytes() for file in files if ".ipynb_checkpoints" not in file.parts}


def regenerate(root: Path, copy: Path) -> None:
    """Clean and export in a copy that starts with no modules, so that an orphan shows as a difference."""
    shutil.copy(root / "settings.ini", copy)
    shutil.copytree(root / "nbs", copy / "nbs")
    for path in (Path("tensorkit", name) for name in BY_HAND if (root / "tensorkit" / name).exists()):
        (copy / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(root / path, copy / path)
    for command in ("nbdev_clean", "nbdev_export"):
        subprocess.run([Path(sys.executable).with_name(command)], cwd=copy, check=True)


def problems(root: Path) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        regenerate(root, Path(folder))
        expected = contents(Path(folder))
    found = contents(root)
    orphans = [f"{path}: no notebook exports it" for path in found if path not in expected]
    stale = [
        f"{path}: run {'nbdev_clean' if path.suffix == '.ipynb' else 'nbdev_export'}"
        for path in expected
        if found.get(path) != expected[path]
    ]
    return sorted(orphans + stale)


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path.cwd())) or 0)
