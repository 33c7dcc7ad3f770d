"""What a rank does for each command. `worker_cls` names a subclass to run in its place."""

import socket
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.files import to_path
from bulkhead.ipc.messages import (
    Command,
    Done,
    Inspect,
    Inspected,
    Load,
    LoadAdapter,
    Loaded,
    RankInfo,
    Reply,
    Step,
    StepOutput,
)
from bulkhead.ipc.progress_board import ProgressBoard
from bulkhead.ipc.vision import EncodeTile
from bulkhead.models.config_files import ConfigFiles
from bulkhead.models.parallel import Shard
from bulkhead.models.registry import open_model
from bulkhead.worker.devices import open_device
from bulkhead.worker.devices.base import Device
from bulkhead.worker.distributed.communicator import RankCommunicator
from bulkhead.worker.distributed.rendezvous import Rendezvous, listen
from bulkhead.worker.loading import RankLoader
from bulkhead.worker.speculation.ngram import NgramProposer
from bulkhead.worker.speculation.speculator import Speculator


class Launched(NamedTuple):
    """Work that the device may not have finished."""

    done: Callable[[], bool]
    answer: Callable[[], Reply]


class Worker:
    def __init__(self, rank_info: RankInfo, board: ProgressBoard, memory_channel: socket.socket) -> None:
        self.rank_info = rank_info
        self.board = board
        self._memory_channel = memory_channel
        self._device: Device | None = None
        # The kernels have threads of their own, and two pools would spin against each other.
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)

    @property
    def device(self) -> Device:
        assert self._device, "Inspect comes first"
        return self._device

    def launch(self, command: Command) -> Launched:
        if isinstance(command, Step):
            result = self.step(command)
            return Launched(self.device.mark(), result)
        answer: Reply = Done()
        if isinstance(command, Inspect):
            answer = self.inspect(command)
            return Launched(lambda: True, lambda: answer)
        if isinstance(command, Load):
            answer = self.load(command)
        elif isinstance(command, LoadAdapter):
            self.runner.model.load_adapter(command.slot, command.modules)
        elif isinstance(command, EncodeTile):
            answer = self.encode_tile(command)
        return Launched(self.device.mark(), lambda: answer)

    def inspect(self, command: Inspect) -> Inspected:
        self.settings = settings = command.settings
        draft = ConfigFiles(to_path(command.draft_folder), command.draft_configs)
        configs = ConfigFiles(to_path(command.folder), command.configs, draft if settings.draft else None)
        self._definition = open_model(configs, settings, self.board.tick)
        sizes = self._definition.sizes
        if (settings.max_model_len or 0) > sizes.max_model_len:
            raise InvalidArgument(
                f"max_model_len is {settings.max_model_len:,} and the model's configuration allows "
                f"{sizes.max_model_len:,}; lower it, or leave it out"
            )
        self._device = open_device(settings, self.rank_info)
        if settings.quantization == "int16" and self.device.name != "cpu":
            raise Unsupported("quantization = 'int16' is only for the CPU; remove it, or set device to cpu")
        self._step_tokens = settings.max_num_batched_tokens or self.device.step_tokens
        self._listener, address = listen(self.rank_info)
        return Inspected(sizes, self.device.name, self._step_tokens, address, configs.saved, draft.saved)

    def load(self, command: Load) -> Loaded:
        rendezvous = Rendezvous(self.rank_info, command.rendezvous, self._listener, self.settings, self.board)
        kernels = self.device.kernels(self._definition.dtype)
        self.communicator = RankCommunicator(rendezvous, self.device, kernels, self.board)
        stage, index = divmod(self.rank_info.rank, self.settings.tensor_parallel_size)
        shard = Shard(index, self.settings.tensor_parallel_size, stage, self.settings.pipeline_parallel_size)
        manifest = command.earlier.manifest if command.attach and command.earlier else b""
        model_loader = self._definition.loader(shard, kernels, manifest)
        sizes = self._definition.sizes
        loader = RankLoader(
            model_loader, sizes, self.communicator, self._memory_channel, self._step_tokens, command
        )
        (self.runner, self.proposer), loaded = loader.load()
        self._run: Callable[[Step], Callable[[], StepOutput]] = self.runner.run
        if (speculation := self.settings.speculative_config) and loaded.generates:
            proposer = self.proposer or NgramProposer(speculation, waits_are_free=self.device.name == "cpu")
            self._run = Speculator(proposer, self.runner.run, self.device.synchronize, self.board.tick).run
        self.communicator.tighten_timeout()
        return loaded

    def step(self, step: Step) -> Callable[[], StepOutput]:
        """Start a step. The result gives the answer once the device is done."""
        return self._run(step)

    def encode_tile(self, command: EncodeTile) -> StepOutput:
        assert self.runner.tiles, "the model takes no images"
        self.runner.tiles.encode(command)
        return StepOutput(self.communicator.digest)

    def recent_collectives(self) -> list[dict[str, Any]]:
        return self.communicator.recent() if hasattr(self, "communicator") else []

    def spoils_memory(self, error: Exception) -> bool:
        return self._device is not None and self._device.spoils_memory(error)
