"""Makes each system that a row names. A peer is another project's server or engine."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bulkhead.bench.http_targets import LlamaTarget, OpenAiTarget

from .processor import num_cores
from .rows import Workload
from .systems import BareEngine, BulkheadServer, LlamaServer, OpenVino, System, paced

LLAMA_FORMATS = {"peer": "f16", "peer-q8": "q8_0", "peer-larger": "f16", "peer-largest": "f16"}
OPENVINO_FORMATS = {"openvino": "fp16", "openvino-int8": "int8", "openvino-largest": "fp16"}
PEERS = LLAMA_FORMATS | OPENVINO_FORMATS
_CONTEXT_STEP = 256
"""llama-server rounds each slot's context up to this."""


@dataclass(frozen=True)
class SystemFactory:
    model: str
    larger_model: str
    settings: dict[str, Any]
    peer_command: str | None
    peer_flags: str
    peer_addresses: dict[str, str]
    largest_model: str = ""
    openvino_python: str | None = None
    openvino_model: str = ""
    openvino_options: dict[str, Any] = field(default_factory=dict)

    def has(self, name: str) -> bool:
        if name in OPENVINO_FORMATS:
            return self.openvino_python is not None
        return name not in PEERS or name in self.peer_addresses or self.peer_command is not None

    def model_of(self, name: str) -> str:
        sizes = {"larger": self.larger_model, "largest": self.largest_model}
        return sizes.get(name.rpartition("-")[2], self.model)

    def make(self, name: str, load: Workload) -> System:
        """Only a peer's settings depend on the load."""
        if name in PEERS:
            return self._llama(name, load) if name in LLAMA_FORMATS else self._openvino(name, load)
        threads = max(1, (self.settings.get("threads") or num_cores()) // 2)
        changes: dict[str, dict[str, Any]] = {
            "int16": {"quantization": "int16"},
            "int8": {"quantization": "int8"},
            "engine-int8": {"quantization": "int8"},
            "drafted-largest": {"speculative_config": {"method": "draft_model", "model": self.model}},
            "speculating": {
                "speculative_config": self.settings.get("speculative_config", {"method": "ngram"})
            },
            "two-ranks": {"tensor_parallel_size": 2, "threads": threads},
            "one-stage": {"threads": threads},
            "two-stages": {"pipeline_parallel_size": 2, "threads": threads},
            "paced": paced("TenMilliseconds"),
            "unwatched": {"standby": False},
        }
        settings = {"model": self.model_of(name), **self.settings, "speculative_config": None}
        settings |= changes.get(name, {})
        if name in ("engine", "engine-int8", "one-stage", "two-stages"):
            return BareEngine(settings)
        return BulkheadServer(settings, gateway=name == "gateway", watched=name != "unwatched")

    def _llama(self, name: str, load: Workload) -> System:
        if address := self.peer_addresses.get(name):
            return System(
                OpenAiTarget(address) if address.rstrip("/").endswith("/v1") else LlamaTarget(address)
            )
        assert self.peer_command
        command = [self._fill_in(word, name) for word in shlex.split(self.peer_command)]
        slot = ((load.prompt_tokens + load.answer_tokens) // _CONTEXT_STEP + 1) * _CONTEXT_STEP
        flags = (
            f"-t {num_cores()} -np {load.streams} -c {slot * load.streams} --cache-ram 0 --no-cache-prompt"
        )
        # On the CPU its flash attention is faster in a batch, and not for one stream.
        flags += " -fa on" if load.streams > 1 else " -fa off"
        return LlamaServer([*command, *flags.split(), *shlex.split(self.peer_flags)])

    def _openvino(self, name: str, load: Workload) -> System:
        assert self.openvino_python
        # Its default of 256 tokens a step slows a burst's prefill.
        options = {"cache_size": 1, "max_num_batched_tokens": 1024} | self.openvino_options
        return OpenVino(self.openvino_python, self._fill_in(self.openvino_model, name), options)

    def _fill_in(self, text: str, name: str) -> str:
        model = self.model_of(name)
        for mark, value in {"{model}": model, "{name}": Path(model).name, "{format}": PEERS[name]}.items():
            text = text.replace(mark, value)
        return text
