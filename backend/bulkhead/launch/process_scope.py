"""A private folder and a process group that do not outlive this process, however it ends."""

import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

# `read` returns when our end of the pipe closes, which the kernel does even after a SIGKILL.
_REAPER = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$1" /dev/shm/"$2"*; kill -s KILL 0'
_EXIT_TIMEOUT_S = 5.0


class ProcessScope:
    def __init__(self) -> None:
        # The stub cannot import from a path that is not ASCII.
        parent = tempfile.gettempdir()
        self.folder = Path(tempfile.mkdtemp(prefix="bulkhead-", dir=parent if parent.isascii() else "/tmp"))
        self.shm_prefix = f"{self.folder.name}-"
        """Regions in /dev/shm that start with this are removed too: a killed Triton leaves its own."""
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER, "bulkhead-reaper", self.folder, self.shm_prefix],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self.process_group = self._reaper.pid

    def members(self) -> list[psutil.Process]:
        """All that run in the group, also those whose parent has died."""
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if pid != self.process_group == os.getpgid(pid):
                    found.append(psutil.Process(pid))
        return found

    def remove_region(self, name: str) -> None:
        if name.startswith(self.shm_prefix):
            Path("/dev/shm", name).unlink(missing_ok=True)

    def close(self, processes: list[psutil.Process]) -> None:
        """Remove everything, and wait for these processes, of which some may have left the group."""
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._reaper.communicate(timeout=_EXIT_TIMEOUT_S)
        await_exit(processes)


def await_exit(processes: list[psutil.Process]) -> None:
    deadline = time.monotonic() + _EXIT_TIMEOUT_S
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def process_status(pid: int) -> str:
    try:
        return psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD
