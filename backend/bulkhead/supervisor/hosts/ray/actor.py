"""The Ray actor. Ray places it, gives it its GPUs and ends it with the job; `Node` does the work."""

import asyncio
import contextlib
import os
import signal
from importlib.metadata import version

import ray

from bulkhead.supervisor.hosts.ray.node import Node

DISTRIBUTION = "triton-bulkhead"
_EXIT_S = 2


class BulkheadNode:
    def version(self) -> str:
        return version(DISTRIBUTION)

    def listen(self, secret: bytes, gpus: bool) -> tuple[str, int, list[str]]:
        # Ranks inherit this environment. Set here too, as Ray can be told not to.
        ids = ray.get_runtime_context().get_accelerator_ids()["GPU"] if gpus else []
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(ids)
        # Ray raises its workers' niceness. Lowering it again needs a privilege.
        with contextlib.suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, 0, min(os.nice(0), 0))
        self._node = Node(ray.util.get_node_ip_address(), secret)  # type: ignore[no-untyped-call]
        return self._node.address, self._node.port, ids

    def serve(self) -> None:
        """Runs on the main thread, since the ranks are killed when the thread that started them ends."""
        try:
            asyncio.run(self._node.serve())
        finally:
            # An orderly exit waits for the cluster, which may be out of reach.
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_EXIT_S)
        ray.actor.exit_actor()  # type: ignore[no-untyped-call]
