"""The `worker_cls` that carries out what a `FaultInjector` asks for."""

import os
import runpy
import time
from itertools import accumulate
from pathlib import Path

from bulkhead.errors import Unavailable
from bulkhead.ipc.messages import Probe
from bulkhead.worker.command_loop import Channel
from bulkhead.worker.distributed.communicator import RankCommunicator
from bulkhead.worker.worker import Worker

# Triton's stub does not have the checkout on its path, and so neither do its ranks.
_injection = runpy.run_path(str(Path(__file__).with_name("fault_injection.py")))
POISON, SLOW, trigger = (_injection[name] for name in ("POISON", "SLOW", "trigger"))
is_held, is_host_broken, note_tokens, take_fault = (
    _injection[name] for name in ("is_held", "is_host_broken", "note_tokens", "take_fault")
)
_CRAMPED_BYTES = 100_000


class FaultyWorker(Worker):
    armed = None
    active = False
    batch = 0

    def load(self, command):
        if fault := take_fault(self.rank_info.rank, {"load"}):
            trigger(fault)
        all_reduce = RankCommunicator.all_reduce

        def all_reduce_unless_armed(communicator, x):
            # The third collective from now lies within a layer.
            if self.armed and communicator.digest == self.armed[1] + 2:
                fault, self.armed = self.armed[0], None
                return None if fault == "skip" else trigger(fault)
            return all_reduce(communicator, x)

        # As a host call, or a recorded program would bypass it.
        RankCommunicator.all_reduce = lambda communicator, x: communicator.kernels.call_host(
            lambda tokens: all_reduce_unless_armed(communicator, x[:tokens]), len(x)
        )
        loaded = super().load(command)
        self.active = not command.attach
        return loaded

    def launch(self, command):
        if (
            isinstance(command, Probe)
            and self.active
            and (fault := take_fault(self.rank_info.rank, {"idle"}))
        ):
            trigger(fault)
        return super().launch(command)

    def step(self, step):
        self.active = True
        while is_held() and step.rows != [self.settings.max_num_seqs]:
            self.board.tick()
            time.sleep(0.005)
        if POISON in step.tokens and self.rank_info.rank == self.rank_info.ranks - 1:
            os._exit(70)
        if is_host_broken() and step.rows != [self.settings.max_num_seqs]:
            os._exit(71)
        if SLOW in step.tokens:
            time.sleep(3)
        phases = self._phases(step)
        if self.rank_info.rank == 0 and "step" in phases:
            note_tokens(len(step.tokens))
        fault = take_fault(self.rank_info.rank, phases)
        if fault == "stop_reading":
            Channel.receive = lambda *_: trigger("sleep")
        elif fault == "wrong_digest":
            answer = super().step(step)()
            answer.digest ^= 1
            return lambda: answer
        elif fault and fault != "hold" and self.settings.tensor_parallel_size > 1:
            self.armed = (fault, self.communicator.digest)
        elif fault:
            trigger(fault)
        answer = self.compute(step)
        # The step has written all that it writes, and is lost all the same.
        if fault := take_fault(self.rank_info.rank, {f"after {phase}" for phase in phases}):
            trigger(fault)
        return answer

    def encode_tile(self, command):
        """Its fault comes once a part of a tile, or all of it, is encoded."""
        answer = super().encode_tile(command)
        note_tokens(0)
        if fault := take_fault(self.rank_info.rank, {"encode"}):
            trigger(fault)
        return answer

    def compute(self, step):
        return super().step(step)

    def _phases(self, step):
        before, self.batch = self.batch, len(step.rows)
        if step.rows == [self.settings.max_num_seqs]:
            return {"test_step"}
        if max(step.num_samples) > 1:
            return {"step", "drafts"}
        if max(step.num_scheduled_tokens) > 1:
            return {"step", "prefill"}
        phases = {"step", "decode"} if min(step.positions) > 45 else {"step"}
        # Where no sequence is near its end, a batch shrinks only by preemption.
        return phases | {"shrunk"} if self.batch < before else phases

    def spoils_memory(self, error):
        return isinstance(error, MemoryError)


class InPlaceWorker(FaultyWorker):
    """Leaves each sequence's new recurrent state in its old slot too, as an update in place would."""

    def compute(self, step):
        answer = super().compute(step)
        for source, end in zip(step.state_sources, accumulate(step.num_scheduled_tokens), strict=False):
            for states in self.runner.states if source else ():
                states[source] = states[step.state_targets[end - 1]]
        return answer


class CrampedWorker(FaultyWorker):
    """As the only rank it has no room for a vision tower, and without one for only a small cache."""

    def load(self, command):
        if self.rank_info.ranks == 1:
            if self.settings.takes_images:
                raise Unavailable("too little memory")
            self.device.kv_room = lambda profile_run: (_CRAMPED_BYTES, _CRAMPED_BYTES)
        return super().load(command)
