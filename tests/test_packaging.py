"""The wheel route: sdist, then wheel, then the README's example and the tour with only the run-time requirements."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import PathDistribution, distribution
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent


def link_requirements(package, folder):
    """Make what `package` requires, and nothing else, importable from `folder`."""
    for requirement in map(Requirement, package.requires or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            needed = distribution(requirement.name)
            new = {file.parts[0] for file in needed.files} - {"..", *os.listdir(folder)}
            for name in new:
                (folder / name).symlink_to(needed.locate_file(name))
            if new:
                link_requirements(needed, folder)


def example(page):
    cells = json.loads((ROOT / "nbs" / page).read_text(encoding="utf-8"))["cells"]
    shown = [cell for cell in cells if cell["cell_type"] == "code" and not cell["source"][0].startswith("#|")]
    printed = "".join(text for cell in shown for output in cell["outputs"] for text in output.get("text", ()))
    return "\n".join("".join(cell["source"]) for cell in shown), printed.strip()


def test_each_link_in_the_readme_leads_to_a_file():
    targets = re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert targets and [target for target in targets if not (ROOT / target).exists()] == []


def test_a_wheel_from_the_sdist_runs_the_readme_example_the_tour_and_the_command(wheel_site, tmp_path, run_python):
    site = shutil.copytree(wheel_site, tmp_path / "my site")
    link_requirements(PathDistribution(next(site.glob("tensorkit-*.dist-info"))), site)

    assert (site / "tensorkit/py.typed").exists() and (site / "tensorkit/__main__.py").exists()
    assert not (site / "nbdev").exists()
    code, printed = example("index.ipynb")
    code += f"\nimport tensorkit\nassert tensorkit.__file__.startswith({str(site)!r})"
    env = {**os.environ, "PYTHONPATH": str(site)}
    assert run_python(code, "-S", env=env) == printed
    assert "labels of the model: ['train']" in run_python(example("tutorials/tour.ipynb")[0], "-S", env=env)

    script = shutil.copy(ROOT / "tests/cli/scripts/plain.py", tmp_path / "my script.py")
    line = [sys.executable, "-S", site / "bin/tensorkit", "syncs", script]
    done = subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 1 and "my script.py:58  item  4" in done.stdout, done.stderr
