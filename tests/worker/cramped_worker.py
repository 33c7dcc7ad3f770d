"""A `worker_cls` whose first rank has no room for a model with a vision tower."""

from bulkhead.worker.worker import Worker


class CrampedWorker(Worker):
    def load(self, command):
        if self.rank_info.rank == 0:
            self.device._room = lambda: 1000 if self._definition.sizes.vision else 1 << 26
        return super().load(command)
