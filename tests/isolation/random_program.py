"""`random_program.py FIRST LAST [outside]`: seeded file operations, in a folder for each seed. Prints what it saw."""

import ctypes
import hashlib
import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np

FILES = ["a.txt", "b.txt", "old/c.txt", "old/deep/d.txt", "new/e.txt", "other/c.txt", "link", "absolute", "locked.txt"]
FOLDERS = ["old", "old/deep", "new", "other", "empty"]
libc = ctypes.CDLL(None, use_errno=True)


def plant(folder):
    """The files that are there before the program runs."""
    for name in ("old/deep", "empty"):
        (folder / name).mkdir(parents=True)
    for name in ("a.txt", "old/c.txt", "old/deep/d.txt", "locked.txt"):
        (folder / name).write_text(f"the real {name}")
    (folder / "locked.txt").chmod(0o444)
    (folder / "link").symlink_to("old/c.txt")
    (folder / "absolute").symlink_to(folder / "a.txt")
    with closing(sqlite3.connect(folder / "rows.db")) as database:
        database.executescript("pragma journal_mode=wal; create table rows (n); insert into rows values (1)")


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


def write_in_c(path, text):
    descriptor = libc.open(bytes(path), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    return descriptor >= 0 and (libc.write(descriptor, text.encode(), len(text)), libc.close(descriptor))


def write_through_memory(path):
    np.memmap(path, np.uint8, "r+")[:1] = 33


def insert(path):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("insert into rows values (2)")
        return database.execute("select count(*) from rows").fetchone()


def run(*command):
    return subprocess.run(list(map(str, command)), stderr=subprocess.DEVNULL).returncode


def operation(rng, roots):
    def file():
        return rng.choice(roots) / rng.choice(FILES)

    def folder():
        return rng.choice(roots) / rng.choice(FOLDERS)

    def tidy(path):  # a link that leads out of its case would make the cases depend on each other
        return os.path.basename(path)

    text = f"{rng.random():.3f}"
    return rng.choice(
        [
            lambda: file().write_text(text),
            lambda: append(file(), text),
            lambda: file().read_text(),
            lambda: os.truncate(file(), 2),
            lambda: file().unlink(),
            lambda: file().chmod(rng.choice([0o444, 0o600, 0o755])),
            lambda: os.replace(file(), file()),
            lambda: file().symlink_to(tidy(file())),
            lambda: tidy(shutil.copy2(file(), file())),
            lambda: folder().mkdir(parents=True),
            lambda: folder().rmdir(),
            lambda: shutil.rmtree(folder()),
            lambda: os.rename(folder(), folder()),
            lambda: tidy(folder().replace(folder())),
            lambda: tidy(shutil.copytree(roots[0] / "old", roots[0] / "other", symlinks=True)),
            lambda: write_in_c(file(), text),
            lambda: libc.rename(bytes(file()), bytes(file())),
            lambda: libc.unlink(bytes(file())),
            lambda: write_through_memory(file()),
            lambda: insert(rng.choice(roots) / "rows.db"),
            lambda: run("sh", "-c", 'echo "$1" >> "$2"', "sh", text, file()),
            lambda: run("cp", file(), file()),
            lambda: run("rm", "-rf", folder()),
            lambda: run("mv", roots[0] / "old", roots[0] / f"moved{text}"),
            lambda: run(sys.executable, "-c", "import os, sys; os.rename(*sys.argv[1:])", folder(), folder()),
        ]
    )


def view(root):
    for path in sorted(root.rglob("*")):
        content = path.read_bytes() if path.is_file() else b""
        yield [str(path.relative_to(root)), oct(path.lstat().st_mode), hashlib.sha1(content).hexdigest()]


def seen(seed, roots):
    rng, results = random.Random(seed), []
    for _ in range(40):
        try:
            results.append(operation(rng, roots)())
        except (OSError, ValueError) as error:
            results.append([type(error).__name__, getattr(error, "errno", None)])
    return results + [row for root in roots for row in view(root)]


if __name__ == "__main__":
    first, last, *outside = sys.argv[1:]
    for seed in range(int(first), int(last)):
        roots = [Path(f"case{seed}"), Path.cwd() / f"case{seed}", *(Path(each, f"case{seed}") for each in outside)]
        print("seen", json.dumps(seen(seed, roots)), flush=True)
