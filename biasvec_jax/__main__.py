"""Starts the command line, as `biasvec` or as `python -m biasvec_jax`."""

import os
import platform
import sys
from typing import NoReturn

# XLA's CPU backend maps its scratch memory anew for each training step. Where Linux gives huge pages only on request,
# faulting it in 4 kB at a time takes a fifth of the step. glibc reads this setting only as a process starts.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def start() -> NoReturn:
    """Runs the command, first restarting Python with `HUGE_PAGES` unless the user has set that variable."""
    launched_as = sys.orig_argv[-len(sys.argv) :]
    is_whole_program = launched_as in (sys.argv, ["biasvec_jax", *sys.argv[1:]]) and os.path.isfile(sys.argv[0])
    if is_whole_program and platform.libc_ver()[0] == "glibc" and not HUGE_PAGES.keys() & os.environ.keys():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | HUGE_PAGES)

    from biasvec_jax.cli import main

    main.main()


if __name__ == "__main__":
    start()
