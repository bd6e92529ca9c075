"""As root: `as_user.py TOP COMMAND...` runs a command as an ordinary user, who is also in a second group.

Python or the checkout may be in root's home folder. A private mount then shows the user those parts of it, and no more.
"""

import ctypes
import os
import sys
from pathlib import Path

USER, SECOND_GROUP = 4321, 4322
NEW_MOUNTS, BIND, PRIVATE_TREE = 0x20000, 4096, (1 << 18) | 16384


def call(name, *args):
    if getattr(ctypes.CDLL(None), name)(*args):
        sys.exit(f"cannot become an ordinary user: {name} was refused")


def open_the_way_to(paths):
    closed = {each for path in paths for each in path.parents if not each.stat().st_mode & 1}
    if not closed:
        return
    call("unshare", NEW_MOUNTS)
    call("mount", b"", b"/", None, ctypes.c_long(PRIVATE_TREE), None)
    hidden = {path: os.open(path, os.O_PATH) for path in paths if not closed.isdisjoint(path.parents)}
    for folder in closed:
        call("mount", b"tmpfs", bytes(folder), b"tmpfs", ctypes.c_long(0), b"mode=755")
    for path, descriptor in sorted(hidden.items()):
        path.mkdir(parents=True, exist_ok=True)
        call("mount", b"/proc/self/fd/%d" % descriptor, bytes(path), None, ctypes.c_long(BIND), None)


if __name__ == "__main__":
    top, *command = sys.argv[1:]
    open_the_way_to({Path(each).resolve() for each in (sys.base_prefix, sys.prefix, Path(__file__).parents[2], top)})
    os.setgroups([SECOND_GROUP])
    os.setgid(USER)
    os.setuid(USER)
    os.execve(command[0], command, os.environ | {"USER": "someone", "LOGNAME": "someone"})
