"""Fault injection. A test leaves files in a folder, and `FaultyWorker` reads them in its rank."""

import json
import os
import signal
import threading
import time
from pathlib import Path

VARIABLE = "BULKHEAD_TEST_FAULTS"
POISON = 300
"""The tiny models have a row for this id and their tokenizer has no token, so it is never sampled."""
SLOW = 299
"""Likewise. A step that holds it shows no progress for 3 s."""


class FaultInjector:
    """The test's side."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.env = {VARIABLE: str(folder)}
        self.settings = {"worker_cls": f"{Path(__file__).with_name('faulty_worker.py')}:FaultyWorker"}

    def inject(self, fault, when, rank=1, name="a"):
        """One rank has the fault once. Several faults happen in the order of their names."""
        draft = self.folder / f"draft-{name}"
        draft.write_text(json.dumps({"fault": fault, "when": when, "rank": rank}))
        draft.rename(self.folder / f"fault-{name}")

    def pending(self):
        return sorted(self.folder.glob("fault-*"))

    def hold(self):
        """Steps wait, and show progress meanwhile, until `release`."""
        (self.folder / "hold").touch()

    def release(self):
        (self.folder / "hold").unlink(missing_ok=True)

    def break_host(self):
        """Every step of a real sequence kills its rank, while warm-up and test steps pass."""
        (self.folder / "broken").touch()

    def count_tokens(self):
        """Gives a function that tells how many tokens of real sequences rank 0 has begun to compute since."""
        (log := self.folder / "tokens").write_text("")
        return lambda: sum(map(int, log.read_text().split()))

    def work_done(self):
        """Since `count_tokens`, the tokens of each step, and 0 for each slice of a vision tower's work."""
        return list(map(int, (self.folder / "tokens").read_text().split()))

    def clear(self):
        for path in self.folder.iterdir():
            path.unlink()


def take_fault(rank, phases):
    """The rank's side: the fault to trigger now, if any."""
    for path in sorted(Path(os.environ[VARIABLE]).glob("fault-*"))[:1]:
        try:
            entry = json.loads(path.read_text())
            if entry["rank"] == rank and entry["when"] in phases:
                path.unlink()
                return entry["fault"]
        except FileNotFoundError:
            pass
    return None


def is_held():
    return Path(os.environ[VARIABLE], "hold").exists()


def note_tokens(count):
    if (log := Path(os.environ[VARIABLE], "tokens")).exists():
        with log.open("a") as file:
            print(count, file=file)


def is_host_broken():
    return Path(os.environ[VARIABLE], "broken").exists()


def trigger(fault):
    if fault == "hold":
        return FaultInjector(os.environ[VARIABLE]).hold()
    if fault == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "raise":
        raise ArithmeticError("injected")
    elif fault == "device":
        raise MemoryError("injected")
    elif fault == "spin":
        threading.Thread(target=_stay_busy, daemon=True).start()
        _spin_forever()
    # A stopped rank is woken for its stack, and must not get on with the step.
    time.sleep(3600)


def _stay_busy():
    while True:
        time.sleep(0.01)


def _spin_forever():
    while True:
        pass
