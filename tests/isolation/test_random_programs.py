"""Whatever a program does to files, the real ones stay, and it sees what it would have seen."""

import json
import shutil

import pytest
import random_program


def seen(done):
    return [json.loads(line[5:]) for line in done.stdout.splitlines() if line.startswith("seen ")]


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(25), range(25, 400)], ids=len)
@pytest.mark.parametrize("who", ["root", "user"])
@pytest.mark.parametrize("mechanism", ["overlay", "copy"])
def test_the_real_tree_is_unchanged_and_the_view_is_a_plain_runs(machine_with, mechanism, who, seeds):
    machine = machine_with(mechanism, who)
    outside = [machine.top / "elsewhere"] if mechanism == "overlay" else []
    for seed in seeds:
        for folder in (machine.project, *outside):
            random_program.plant(folder / f"case{seed}")
    shutil.copy(random_program.__file__, machine.project)
    machine.hand_over()
    line, before = ["random_program.py", seeds.start, seeds.stop, *outside], machine.files()

    isolated = machine.check("syncs", *line)
    plain = machine.python(*line)

    assert len(seen(plain)) == len(seeds) and machine.files() != before, plain.stderr
    assert len(seen(isolated)) == len(seeds), isolated.stderr
    for seed, ours, theirs in zip(seeds, seen(isolated), seen(plain), strict=True):
        assert ours == theirs, seed
