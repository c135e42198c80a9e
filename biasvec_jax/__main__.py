"""Starts the command line, as `biasvec` or as `python -m biasvec_jax`."""

import os
import platform
import sys
from typing import NoReturn

_HUGE_PAGES = "glibc.malloc.hugetlb"


def with_huge_pages() -> dict[str, str]:
    """The environment, with glibc's allocator asking for huge pages unless the user has said otherwise.

    XLA's CPU backend maps its scratch memory anew for each training step. Where Linux gives huge pages only on
    request, faulting it in 4 kB at a time takes a large part of the step.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if _HUGE_PAGES in tunables or platform.libc_ver()[0] != "glibc":
        return dict(os.environ)
    return {**os.environ, "GLIBC_TUNABLES": f"{tunables}:{_HUGE_PAGES}=1".lstrip(":")}


def start() -> NoReturn:
    """Runs the command. glibc reads its settings only as a process starts, so Python is first restarted with ours."""
    program = os.path.basename(sys.orig_argv[max(0, len(sys.orig_argv) - len(sys.argv))])
    is_ours = program in ("biasvec", "biasvec_jax")  # Someone else's script that calls this must not run twice.
    environment = with_huge_pages()
    if is_ours and environment != dict(os.environ):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)

    from biasvec_jax.cli import main

    main.main()


if __name__ == "__main__":
    start()
