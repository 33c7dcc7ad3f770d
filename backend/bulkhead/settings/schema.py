"""Every setting, declared once. To add one, add a field to `Settings` and a row to docs/settings.md."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from msgspec import Struct, structs

from bulkhead.limits import DEFAULT_MAX_IMAGES
from bulkhead.settings import chat, generation, images, paths, readers
from bulkhead.settings.overrides import read_overrides, read_rope_theta
from bulkhead.settings.pooling import PoolerConfig, choice_or_auto, read_pooler_config
from bulkhead.settings.speculation import Speculation, read_speculation, resolve_draft_model
from bulkhead.settings.vllm_keys import read_kv_cache_dtype, read_model_impl
from bulkhead.values import INT64_MAX, Reader, boolean, integer, number, one_of


@dataclass(frozen=True, eq=False)
class Setting:
    """What a field of `Settings` declares besides its type and default."""

    help: str
    read: Reader | None = None
    """Checks and converts a user's value. A `bool` or a `Literal` needs none."""
    switch: bool = False
    """Its flag may stand alone or be negated, like that of a `bool`."""
    synonyms: Mapping[str, str] = field(default_factory=dict)
    """Other spellings of a `Literal`'s values."""
    aliases: tuple[str, ...] = ()
    """vLLM's other names for the key."""
    resolve: Callable[[str, Any, Path | None], Any] | None = None
    """Makes a path absolute, given the key, its value and the folder of `model.json`."""


class Settings(Struct, frozen=True, kw_only=True):
    # The model
    model: Annotated[
        str, Setting("hub id or folder of the checkpoint", readers.name, resolve=paths.folder_or_hub_id)
    ]
    tokenizer: Annotated[
        str | None,
        Setting(
            "hub id or folder of the tokenizer, if not the model's",
            readers.name,
            resolve=paths.folder_or_hub_id,
        ),
    ] = None
    chat_template: Annotated[
        str | None,
        Setting(
            "a Jinja chat template or its file, in place of the tokenizer's",
            chat.read_template,
            switch=True,
            resolve=chat.find_template,
        ),
    ] = None
    tool_call_parser: Annotated[
        str | None,
        Setting("the format of tool calls, if not the template's", chat.read_tool_call_parser, switch=True),
    ] = None
    reasoning_parser: Annotated[
        str | None,
        Setting(
            "the format of reasoning, which then always comes apart", chat.read_reasoning_parser, switch=True
        ),
    ] = None
    revision: Annotated[
        str | None, Setting("branch, tag or commit of the model on the hub", readers.name)
    ] = None
    tokenizer_revision: Annotated[
        str | None, Setting("branch, tag or commit of the tokenizer on the hub", readers.name)
    ] = None
    download_dir: Annotated[
        str | None, Setting("where hub downloads are cached", readers.name, resolve=paths.folder)
    ] = None
    load_format: Annotated[
        Literal["auto", "safetensors", "pt", "dummy"],
        Setting(
            "auto, safetensors, pt, or dummy for random weights",
            synonyms={
                "hf": "auto",
                "npcache": "pt",
                "fastsafetensors": "safetensors",
                "instanttensor": "safetensors",
                "runai_streamer": "safetensors",
            },
        ),
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "float16", "bfloat16"],
        Setting(
            "float32, which is exact, float16, bfloat16, or auto, which on an x86 CPU with AVX2 multiplies "
            "in 16-bit integers",
            synonyms={
                "float": "float32",
                "fp32": "float32",
                "half": "float16",
                "fp16": "float16",
                "bf16": "bfloat16",
            },
        ),
    ] = "auto"
    quantization: Annotated[
        str | None,
        Setting(
            "int16 (on the CPU), int8, int4 or fp8 to quantize at load; a quantized checkpoint needs none",
            readers.lowercase_name,
        ),
    ] = None
    model_impl: Annotated[
        Literal["auto", "native", "transformers"],
        Setting(
            "native, transformers for that library's code, or auto for the first that serves the model",
            read_model_impl,
            switch=True,
        ),
    ] = "auto"
    hf_overrides: Annotated[
        dict[str, Any] | None, Setting("changes to config.json, as JSON", read_overrides, switch=True)
    ] = None
    rope_scaling: Annotated[
        dict[str, Any] | None,
        Setting("RoPE's scaling for a longer context, as JSON", read_overrides, switch=True),
    ] = None
    rope_theta: Annotated[float | None, Setting("RoPE's base frequency", read_rope_theta, switch=True)] = None
    seed: Annotated[
        int | None, Setting("seeds the requests that bring no seed", integer(-INT64_MAX - 1, INT64_MAX))
    ] = None

    # Tasks
    task: Annotated[
        Literal["auto", "generate", "embed", "classify", "score"],
        Setting(
            "generate, embed, classify or score, if the checkpoint should not decide",
            choice_or_auto("generate", "embed", "classify", "score", embedding="embed"),
            switch=True,
        ),
    ] = "auto"
    runner: Annotated[
        Literal["auto", "generate", "pooling"],
        Setting(
            "generate, or pooling for any other task", choice_or_auto("generate", "pooling"), switch=True
        ),
    ] = "auto"
    convert: Annotated[
        Literal["auto", "embed", "classify"],
        Setting(
            "embed or classify, as for task", choice_or_auto("embed", "classify", none="auto"), switch=True
        ),
    ] = "auto"
    pooler_config: Annotated[
        PoolerConfig | None,
        Setting(
            "changes to the checkpoint's pooling, as JSON",
            read_pooler_config,
            switch=True,
            aliases=("override_pooler_config",),
        ),
    ] = None

    # Devices
    device: Annotated[str, Setting("auto, cpu, cuda, or cuda:N for the first GPU to use", readers.device)] = (
        "auto"
    )
    tensor_parallel_size: Annotated[int, Setting("number of ranks that share each layer", integer(1, 64))] = 1
    pipeline_parallel_size: Annotated[
        int, Setting("number of stages, each with a part of the layers", integer(1, 64))
    ] = 1
    distributed_executor_backend: Annotated[
        Literal["mp", "ray"], Setting("mp for this host, or ray for a cluster", synonyms={"uni": "mp"})
    ] = "mp"
    threads: Annotated[int | None, Setting("CPU threads of each rank", integer(1, 4096))] = None
    gpu_memory_utilization: Annotated[
        float, Setting("share of each GPU's memory that the model may use", number(0, 1, above=True))
    ] = 0.9
    enforce_eager: Annotated[bool, Setting("do not use CUDA graphs")] = False
    disable_custom_all_reduce: Annotated[bool, Setting("use only NCCL or gloo between ranks")] = False
    worker_cls: Annotated[
        str | None,
        Setting(
            "a worker subclass, as module:Class or path/to/file.py:Class",
            readers.worker_class,
            resolve=paths.class_in_file,
        ),
    ] = None

    # Lengths, batches and the KV cache
    max_model_len: Annotated[
        int | None, Setting("most tokens in a prompt and its answer together", readers.model_length)
    ] = None
    disable_sliding_window: Annotated[bool, Setting("limit the length to the model's sliding window")] = False
    max_num_seqs: Annotated[int, Setting("most sequences that run at once", integer(1, 65_536))] = 256
    max_num_batched_tokens: Annotated[int | None, Setting("most tokens in one step", readers.token_count)] = (
        None
    )
    block_size: Annotated[int, Setting("tokens in a block of the KV cache", readers.block_size(16, 256))] = 16
    num_kv_blocks: Annotated[
        int | None,
        Setting(
            "blocks in the KV cache, in place of sizing it from memory",
            integer(2),
            aliases=("num_gpu_blocks_override",),
        ),
    ] = None
    num_state_slots: Annotated[
        int | None, Setting("slots of recurrent state, in place of sizing them from memory", integer(2))
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"],
        Setting("auto, or fp8 for a KV cache of one byte a number", read_kv_cache_dtype, switch=True),
    ] = "auto"
    enable_prefix_caching: Annotated[bool, Setting("reuse the KV cache of prompts that start alike")] = True
    speculative_config: Annotated[
        Speculation | None,
        Setting(
            'speculative decoding, as JSON with a "method" of ngram, mtp, or draft_model and its "model"',
            read_speculation,
            resolve=resolve_draft_model,
        ),
    ] = None

    # LoRA
    enable_lora: Annotated[bool, Setting("serve LoRA adapters")] = False
    max_loras: Annotated[int, Setting("most adapters in one step", integer(1, 1024))] = 4
    max_lora_rank: Annotated[int, Setting("highest rank that an adapter may have", integer(1, 1024))] = 16
    max_cpu_loras: Annotated[
        int | None,
        Setting("adapters of the highest rank that max_cpu_lora_bytes has room for by default", integer(0)),
    ] = None
    max_cpu_lora_bytes: Annotated[
        int | None,
        Setting("most memory for adapters' weights; others are read again when needed", readers.byte_count),
    ] = None

    # Images
    limit_mm_per_prompt: Annotated[
        dict[str, int] | None,
        Setting('most images in a request, as {"image": N}', images.read_image_limit, switch=True),
    ] = None
    mm_processor_kwargs: Annotated[
        dict[str, Any] | None,
        Setting("changes to how images are resized, as JSON", images.read_processor_kwargs, switch=True),
    ] = None
    language_model_only: Annotated[
        bool,
        Setting("take no images, and leave the vision tower on disk", images.read_text_only, switch=True),
    ] = False

    # Requests and logs
    max_logprobs: Annotated[
        int, Setting("most logprobs that a request may ask for at each position", readers.logprob_count)
    ] = 20
    max_queued_requests: Annotated[
        int,
        Setting(
            "most requests that may wait; more are refused", integer(1), aliases=("max_num_queued_reqs",)
        ),
    ] = 10_000
    max_queued_tokens: Annotated[
        int,
        Setting(
            "most prompt tokens that may wait; more are refused",
            readers.token_count,
            aliases=("max_num_queued_tokens",),
        ),
    ] = 20_000_000
    max_queued_bytes: Annotated[
        int, Setting("most memory that waiting requests may take; more are refused", readers.byte_count)
    ] = 256 * 2**20
    generation_config: Annotated[
        str | None,
        Setting(
            "auto, or a folder: the gateway takes its sampling defaults from that generation_config.json",
            generation.read_source,
            switch=True,
            resolve=generation.resolve_source,
        ),
    ] = None
    override_generation_config: Annotated[
        dict[str, Any] | None,
        Setting("changes to the gateway's sampling defaults, as JSON", generation.read_override, switch=True),
    ] = None
    disable_log_stats: Annotated[bool, Setting("do not log the periodic statistics line")] = False

    # Recovery
    hang_timeout_s: Annotated[
        float, Setting("seconds without progress after which the ranks are replaced", readers.seconds)
    ] = 2.0
    collective_timeout_s: Annotated[
        float, Setting("seconds after which a collective fails by itself", readers.seconds)
    ] = 30.0
    startup_timeout_s: Annotated[
        float, Setting("seconds that a starting rank may go without progress", readers.seconds)
    ] = 120.0
    max_restarts: Annotated[
        int, Setting("restarts within ten minutes before the model is unloaded", integer(0))
    ] = 3
    min_tensor_parallel_size: Annotated[
        int | None,
        Setting("after losing a device, go on with a tensor_parallel_size as low as this", integer(1, 64)),
    ] = None
    spare_gpus: Annotated[
        tuple[int, ...] | None,
        Setting("idle GPUs that may take the place of a lost one, such as 6,7", readers.gpu_numbers),
    ] = None
    standby: Annotated[bool, Setting("keep warm standby ranks, for a shorter pause after a fault")] = True
    incident_dir: Annotated[
        str | None, Setting("where incident reports are written", readers.name, resolve=paths.folder)
    ] = None

    @property
    def ranks(self) -> int:
        """They are numbered stage by stage."""
        return self.pipeline_parallel_size * self.tensor_parallel_size

    @property
    def first_gpu(self) -> int:
        return int(self.device.partition(":")[2] or 0)

    @property
    def max_images(self) -> int:
        limits = self.limit_mm_per_prompt or {}
        return 0 if self.language_model_only else limits.get("image", DEFAULT_MAX_IMAGES)

    @property
    def takes_images(self) -> bool:
        return self.max_images > 0

    @property
    def asked_task(self) -> Literal["auto", "pooling", "generate", "embed", "classify", "score"]:
        """What vLLM's three keys for it come to."""
        return self.task if self.task != "auto" else self.convert if self.convert != "auto" else self.runner

    @property
    def config_changes(self) -> dict[str, Any]:
        """For `overrides.overridden`."""
        older = {"rope_scaling": self.rope_scaling, "rope_theta": self.rope_theta}
        return (self.hf_overrides or {}) | {key: value for key, value in older.items() if value}

    @property
    def draft(self) -> "Settings | None":
        """Those of the draft model, if there is one. It is split over the same ranks."""
        speculation = self.speculative_config
        if not speculation or not speculation.model:
            return None
        return Settings(
            model=speculation.model,
            revision=speculation.revision,
            quantization=speculation.quantization,
            max_model_len=speculation.max_model_len,
            download_dir=self.download_dir,
            load_format="dummy" if self.load_format == "dummy" else "auto",
            dtype=self.dtype,
            kv_cache_dtype=self.kv_cache_dtype,
            tensor_parallel_size=self.tensor_parallel_size,
            language_model_only=True,
        )

    @property
    def reporting_rank(self) -> int:
        """The first of the last stage."""
        return self.ranks - self.tensor_parallel_size


def _reader(kind: object, setting: Setting) -> Reader:
    if kind is bool:
        return setting.read or boolean
    if get_origin(kind) is Literal and not setting.read:
        return one_of(*get_args(kind), **setting.synonyms)
    assert setting.read, f"a setting of type {kind} needs a reader"
    return setting.read


_ANNOTATIONS = {each.name: get_args(each.type) for each in structs.fields(Settings)}
DECLARED: dict[str, Setting] = {key: setting for key, (_, setting) in _ANNOTATIONS.items()}
READERS: dict[str, Reader] = {key: _reader(kind, setting) for key, (kind, setting) in _ANNOTATIONS.items()}
ALIASES = {alias: key for key, setting in DECLARED.items() for alias in setting.aliases}
