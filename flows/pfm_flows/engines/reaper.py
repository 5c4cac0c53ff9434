"""Leave no process behind, even after SIGKILL.

Engines are started with a mark in their environment. This file also runs as a process of its own, which
waits for its parent to close a pipe, by choice or by dying, and then ends whatever carries the mark.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

MARK = "PFM_ENGINE"


@contextmanager
def deaf_to_sigterm() -> Iterator[None]:
    """Processes started here block it. A scheduler signals all of a job's, and engines must outlast our saving."""
    usual = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, usual)


@contextmanager
def reaped() -> Iterator[str]:
    """A temporary folder. With the block, it ends, and so do processes whose `MARK` variable names it."""
    # A socket's path has room for about 100 characters, and Ray adds 70.
    folder = tempfile.mkdtemp(prefix="pfm-", dir=None if len(tempfile.gettempdir()) < 20 else "/tmp")
    with deaf_to_sigterm():
        reaper = subprocess.Popen(
            [sys.executable, "-P", __file__, folder], stdin=subprocess.PIPE, start_new_session=True
        )
    with reaper:
        yield folder


def _marked(folder: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARK) == folder:
                found += [process, *process.children(recursive=True)]
    return found


def _reap(folder: str) -> None:
    deadline = time.monotonic() + 10
    while (processes := _marked(folder)) and time.monotonic() < deadline:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    os.read(0, 1)
    _reap(sys.argv[1])
