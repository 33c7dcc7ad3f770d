"""vLLM's engine arguments that have no counterpart here: ignored if that changes no result, else refused."""

from collections.abc import Mapping

from bulkhead import values
from bulkhead.errors import Unsupported

_IGNORED_BECAUSE = {
    "requests are never logged one by one": """disable_log_requests enable_log_requests max_log_len
        use_tqdm_on_load aggregate_engine_logging""",
    "a checkpoint's code is never run": "trust_remote_code code_revision",
    "Triton names the model": "served_model_name",
    "prompts are always chunked": """enable_chunked_prefill max_num_partial_prefills disable_chunked_mm_input
        max_long_partial_prefills long_prefill_token_threshold""",
    "a preempted sequence is recomputed": """swap_space preemption_mode kv_offloading_size
        kv_offloading_backend""",
    "weights stay on the device": "cpu_offload_gb enable_sleep_mode",
    "gpu_memory_utilization or num_kv_blocks sizes the KV cache": "kv_cache_memory_bytes",
    "priorities always apply, then the order of arrival": "scheduling_policy",
    "only text is served": """limit_mm_per_prompt mm_processor_kwargs mm_processor_cache_gb media_io_kwargs
        disable_mm_preprocessor_cache allowed_local_media_path allowed_media_domains skip_mm_profiling
        mm_encoder_tp_mode interleave_mm_strings language_model_only enable_prompt_embeds""",
    "every model both generates and embeds": "task runner convert",
    "structured output always uses llguidance": "guided_decoding_backend guided_decoding_disable_fallback",
    "a request's defaults never come from the checkpoint, as under the vLLM backend": "generation_config",
    "it belongs to vLLM's own HTTP server": """enable_auto_tool_choice tool_call_parser uvicorn_log_level
        response_role chat_template_content_format""",
    "Triton does the tracing": "otlp_traces_endpoint collect_detailed_traces show_hidden_metrics_for_version",
    "it tunes a part of vLLM that Bulkhead does not have": """max_cpu_loras lora_dtype lora_extra_vocab_size
        fully_sharded_loras max_seq_len_to_capture max_context_len_to_capture compilation_config
        cuda_graph_sizes cudagraph_capture_sizes max_cudagraph_capture_size optimization_level
        num_scheduler_steps multi_step_stream_outputs scheduler_delay_factor async_scheduling stream_interval
        use_v2_block_manager num_lookahead_slots disable_async_output_proc max_parallel_loading_workers
        tokenizer_pool_size tokenizer_pool_type tokenizer_pool_extra_config prefix_caching_hash_algo
        disable_cascade_attn attention_backend enable_expert_parallel ray_workers_use_nsight model_impl
        model_loader_extra_config safetensors_load_strategy ignore_patterns calculate_kv_scales
        disable_hybrid_kv_cache_manager disable_frontend_multiprocessing engine_use_ray""",
}
IGNORED = {key: reason for reason, keys in _IGNORED_BECAUSE.items() for key in keys.split()}

_EDIT_CONFIG = "edit config.json in a local copy of the model"
_MORE_INSTANCES = "raise the count of the instance group in config.pbtxt"
# The values with which each does what Bulkhead does anyway, and advice for any other.
REFUSED: dict[str, tuple[tuple[str, ...], str]] = {
    "worker_use_ray": ((), "set distributed_executor_backend to ray"),
    "data_parallel_size": (("1",), _MORE_INSTANCES),
    "decode_context_parallel_size": (("1",), "use tensor_parallel_size"),
    "kv_cache_dtype": (("auto",), "the KV cache follows dtype"),
    "quantization_param_path": ((), "the KV cache follows dtype"),
    "tokenizer_mode": (("auto", "slow", "hf"), "use a checkpoint with Hugging Face tokenizer files"),
    "config_format": (("auto", "hf"), "use a checkpoint with a config.json"),
    "skip_tokenizer_init": ((), "remove it; token ids are accepted as prompts anyway"),
    "logprobs_mode": (("raw_logprobs",), "logprobs are always those of the model's own logits"),
    "hf_token": (("true",), "set HF_TOKEN in the server's environment"),
    "hf_overrides": ((), _EDIT_CONFIG),
    "hf_config_path": ((), _EDIT_CONFIG),
    "rope_scaling": ((), _EDIT_CONFIG),
    "rope_theta": ((), _EDIT_CONFIG),
    "override_generation_config": ((), "send the sampling parameters with each request"),
    "pooler_config": ((), "pooling follows the checkpoint's sentence-transformers files"),
    "override_pooler_config": ((), "pooling follows the checkpoint's sentence-transformers files"),
    "chat_template": ((), "put it in chat_template.jinja, in the folder that tokenizer names"),
    "speculative_model": ((), 'use speculative_config with "method": "ngram"'),
    "num_speculative_tokens": ((), "move it into speculative_config"),
    "ngram_prompt_lookup_max": ((), "use prompt_lookup_max in speculative_config"),
    "ngram_prompt_lookup_min": ((), "use prompt_lookup_min in speculative_config"),
    "lora_modules": ((), "list adapters in multi_lora.json"),
    **dict.fromkeys(
        (
            "additional_config",
            "enable_lora_bias",
            "enable_prompt_adapter",
            "guided_decoding_disable_additional_properties",
            "guided_decoding_disable_any_whitespace",
            "kv_transfer_config",
            "logits_processors",
            "long_lora_scaling_factors",
            "qlora_adapter_name_or_path",
            "reasoning_parser",
            "scheduler_cls",
            "structured_outputs_config",
            "worker_extension_cls",
        ),
        ((), "remove it"),
    ),
}
RENAMED = {"num_gpu_blocks_override": "num_kv_blocks"}


def why_ignored(key: str, value: object) -> str:
    """The reason for the log. Raises if the key cannot be ignored with this value."""
    if key in IGNORED:
        return IGNORED[key]
    harmless, advice = REFUSED[key]
    if key == "structured_outputs_config" and isinstance(value, Mapping) and set(value) <= {"backend"}:
        return IGNORED["guided_decoding_backend"]
    if values.is_null(value) or _spelling(value) in (*harmless, "false", "{}", "[]"):
        return "this value asks for what Bulkhead does anyway"
    # A token is a secret, and errors reach logs.
    shown = "" if key == "hf_token" else f" = {values.show(value)}"
    raise Unsupported(f"{key}{shown} is not supported; {advice}")


def _spelling(value: object) -> str:
    if isinstance(value, str):
        return value.strip().lower()
    if isinstance(value, Mapping | list | tuple) and not value:
        return "{}"
    return values.show(value).removesuffix(".0")
