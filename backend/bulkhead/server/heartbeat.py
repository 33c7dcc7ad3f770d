"""A stub's signs of life. They are in a file, which its launcher can read when the stub cannot speak."""

import faulthandler
import mmap
import os
import threading

from bulkhead.server.launcher_channel import DUMP_SIGNAL, LauncherChannel, Vitals

_BEAT_S = 0.25
_BEAT, _BUSY, _STUCK = map(Vitals._fields.index, ("beat", "busy", "stuck"))


class Heartbeat:
    def __init__(self, launcher: LauncherChannel) -> None:
        self._launcher = launcher
        with launcher.vitals_path(os.getpid()).open("w+b", buffering=0) as file:
            file.write(bytes(Vitals()))
            self._vitals = mmap.mmap(file.fileno(), 0)
        # These handlers need no GIL, so they can show the thread that holds it.
        self._stacks = launcher.stacks_path(os.getpid()).open("ab")
        faulthandler.register(DUMP_SIGNAL, self._stacks)
        faulthandler.enable(self._stacks)
        self._closed = threading.Event()
        threading.Thread(target=self._beat, name="bulkhead-heartbeat", daemon=True).start()

    def set_busy(self, busy: bool) -> None:
        self._vitals[_BUSY] = busy

    def ask_for_reload(self) -> None:
        self._vitals[_STUCK] = True

    def close(self) -> None:
        self._closed.set()
        self._launcher.remove_files(os.getpid())

    def _beat(self) -> None:
        while not self._closed.wait(_BEAT_S):
            self._vitals[_BEAT] = (self._vitals[_BEAT] + 1) % 256
