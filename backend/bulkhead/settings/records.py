"""A model's settings: the keys of `model.json`, once they are parsed and checked."""

from typing import Literal

from msgspec import Struct


class Speculation(Struct, frozen=True, kw_only=True):
    method: Literal["ngram"] = "ngram"
    num_speculative_tokens: int = 5
    prompt_lookup_max: int = 5
    prompt_lookup_min: int = 2


class Settings(Struct, frozen=True, kw_only=True):
    model: str
    tokenizer: str | None = None
    revision: str | None = None
    tokenizer_revision: str | None = None
    download_dir: str | None = None
    load_format: Literal["auto", "safetensors", "pt", "dummy"] = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    quantization: str | None = None
    seed: int | None = None

    device: str = "auto"
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    distributed_executor_backend: Literal["mp", "ray"] = "mp"
    threads: int | None = None
    gpu_memory_utilization: float = 0.9
    enforce_eager: bool = False
    disable_custom_all_reduce: bool = False
    worker_cls: str | None = None

    max_model_len: int | None = None
    disable_sliding_window: bool = False
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    block_size: int = 16
    num_kv_blocks: int | None = None
    enable_prefix_caching: bool = True
    speculative_config: Speculation | None = None

    enable_lora: bool = False
    max_loras: int = 4
    max_lora_rank: int = 16
    max_cpu_loras: int | None = None
    max_cpu_lora_bytes: int | None = None

    max_logprobs: int = 20
    max_queued_requests: int = 10_000
    max_queued_tokens: int = 20_000_000
    max_queued_bytes: int = 256 << 20
    disable_log_stats: bool = False

    hang_timeout_s: float = 2.0
    collective_timeout_s: float = 30.0
    startup_timeout_s: float = 120.0
    max_restarts: int = 3
    standby: bool = True
    incident_dir: str | None = None

    @property
    def ranks(self) -> int:
        """They are numbered stage by stage."""
        return self.pipeline_parallel_size * self.tensor_parallel_size

    @property
    def reporting_rank(self) -> int:
        """The first of the last stage."""
        return self.ranks - self.tensor_parallel_size
