"""vLLM's engine arguments that have no counterpart here: ignored if that changes no result, else refused."""

import logging
from collections.abc import Mapping

from bulkhead import values
from bulkhead.errors import Unsupported

log = logging.getLogger("bulkhead")

_IGNORED_BECAUSE = {
    "requests are never logged one by one": """disable_log_requests enable_log_requests max_log_len
        use_tqdm_on_load aggregate_engine_logging enable_logging_iteration_details""",
    "Triton's flags control the log": "logging_config log_level log_config_file",
    "Triton's --exit-timeout-secs limits a shutdown": "shutdown_timeout",
    "the supervisor has deadlines of its own, such as hang_timeout_s": """distributed_timeout_seconds
        cpu_distributed_timeout_seconds enable_fault_tolerance fault_tolerance_config watchdog_config""",
    "the set of metrics is fixed": """kv_cache_metrics kv_cache_metrics_sample cudagraph_metrics
        enable_mfu_metrics custom_histogram_buckets per_request_spec_decode_metrics kv_events_config""",
    "no response carries what it asks for": """enable_return_routed_experts return_sampling_mask
        aux_output_config enable_trace_replay""",
    "a checkpoint's code is never run": "trust_remote_code code_revision",
    "Triton names the model": "served_model_name",
    "prompts are always chunked": """enable_chunked_prefill max_num_partial_prefills disable_chunked_mm_input
        max_long_partial_prefills long_prefill_token_threshold long_prefill_token_threshold_adaptive""",
    "max_num_seqs and max_num_batched_tokens size a step": """max_num_active_seqs max_num_scheduled_tokens
        prefill_schedule_interval scheduler_reserve_full_isl watermark""",
    "a preempted sequence is recomputed": """swap_space preemption_mode kv_offloading_size
        kv_offloading_backend""",
    "weights stay on the device": """cpu_offload_gb cpu_offload_params offload_backend offload_group_size
        offload_num_in_group offload_prefetch_step offload_params enable_sleep_mode sleep_mode_backend
        sleep_mode_offload_cudagraph sleep_preserve_parameter_names enable_cumem_allocator
        enable_nccl_comm_suspend checkpoint_prepare_on_startup""",
    "gpu_memory_utilization or num_kv_blocks sizes the KV cache": """kv_cache_memory_bytes
        enable_extensible_kv_cache""",
    "it is for a quantized KV cache": "calculate_kv_scales kv_cache_dtype_skip_layers",
    "priorities always apply, then the order of arrival": "scheduling_policy",
    "only inline images are taken": """allowed_local_media_path allowed_media_domains media_io_kwargs
        enable_prompt_embeds enable_mm_embeds video_pruning_rate video_pruning_method""",
    "images are processed, encoded and cached in Bulkhead's own way": """mm_processor_cache_gb
        disable_mm_preprocessor_cache skip_mm_profiling mm_encoder_tp_mode interleave_mm_strings
        mm_processor_cache_type mm_processor_device mm_hasher_algorithm mm_shm_cache_max_object_size_mb
        mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path
        mm_encoder_fp8_scale_save_margin mm_tensor_ipc mm_ipc_gpu_memory_gb mm_device_do_normalize
        enable_mm_processor_stats default_mm_loras enable_tower_connector_lora ec_manager_config
        enable_shm_tensor_arena shm_tensor_arena_slots shm_tensor_arena_slot_mb""",
    "recurrent states are float32, and are kept and cached in Bulkhead's own way": """mamba_config
        mamba_block_size mamba_cache_dtype mamba_ssm_cache_dtype mamba_cache_mode mamba_cache_philox_rounds
        enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint use_replayssm
        replayssm_buffer_len""",
    "it is for a kind of model that is not served": """kda_prefill_backend kda_decode_backend engram_config
        enable_hc_sp max_lora_cls_labels""",
    "Bulkhead has kernels of its own": """attention_backend attention_config disable_cascade_attn
        kernel_config moe_backend linear_backend enable_flashinfer_autotune ir_op_priority monokernel
        performance_mode jit_monitor_mode jit_monitor_verbose use_fp64_gumbel mamba_backend
        mamba_ssu_algorithm gdn_prefill_backend sparse_indexer_topk_backend""",
    "each rank holds a part of every expert": """enable_expert_parallel enable_ep_weight_filter enable_eplb
        eplb_config expert_placement_strategy all2all_backend enable_elastic_ep elastic_ep_max_dp_size""",
    "there is no data or context parallelism": """data_parallel_address data_parallel_rpc_port
        data_parallel_backend data_parallel_hybrid_lb data_parallel_external_lb
        data_parallel_multi_port_external_lb dp_sync_interval disable_nccl_for_dp_synchronization enable_dbo
        ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold dcp_comm_backend dcp_q_replicate
        dcp_kv_cache_interleave_size cp_kv_cache_interleave_size""",
    "the supervisor places and connects the ranks": """master_addr master_port numa_bind numa_bind_nodes
        numa_bind_cpus""",
    "structured output always uses llguidance": "guided_decoding_backend guided_decoding_disable_fallback",
    "it belongs to vLLM's own HTTP server": """enable_auto_tool_choice uvicorn_log_level
        response_role chat_template_content_format""",
    "the gateway and Triton do the tracing": """otlp_traces_endpoint collect_detailed_traces
        show_hidden_metrics_for_version enable_layerwise_nvtx_tracing profiler_config""",
    "it tunes a part of vLLM that Bulkhead does not have": """lora_dtype lora_extra_vocab_size
        fully_sharded_loras max_seq_len_to_capture max_context_len_to_capture compilation_config
        cuda_graph_sizes cudagraph_capture_sizes max_cudagraph_capture_size optimization_level
        num_scheduler_steps multi_step_stream_outputs scheduler_delay_factor async_scheduling stream_interval
        use_v2_block_manager num_lookahead_slots disable_async_output_proc max_parallel_loading_workers
        tokenizer_pool_size tokenizer_pool_type tokenizer_pool_extra_config prefix_caching_hash_algo
        prefix_cache_retention_interval prefix_match_unit ray_workers_use_nsight
        model_loader_extra_config safetensors_load_strategy safetensors_prefetch_num_threads
        safetensors_prefetch_block_size pt_load_map_location ignore_patterns allow_deprecated_quantization
        disable_hybrid_kv_cache_manager disable_frontend_multiprocessing engine_use_ray renderer_num_workers
        enable_batch_sharded_sampling specialize_active_lora enable_mixed_moe_lora_format
        enable_moe_shared_loras fail_on_environ_validation kv_sharing_fast_prefill swa_bounded_replay""",
}
IGNORED = {key: reason for reason, keys in _IGNORED_BECAUSE.items() for key in keys.split()}

_DONE_ANYWAY = "this value asks for what Bulkhead does anyway"
_MORE_INSTANCES = "raise the count of the instance group in config.pbtxt"
_SEVERAL_HOSTS = "for several hosts, set distributed_executor_backend to ray"
# The values with which each does what Bulkhead does anyway, and advice for any other.
REFUSED: dict[str, tuple[tuple[str, ...], str]] = {
    "worker_use_ray": ((), "set distributed_executor_backend to ray"),
    "data_parallel_size": (("1",), _MORE_INSTANCES),
    "data_parallel_size_local": (("1",), _MORE_INSTANCES),
    "data_parallel_rank": (("0",), _MORE_INSTANCES),
    "data_parallel_start_rank": (("0",), _MORE_INSTANCES),
    "decode_context_parallel_size": (("1",), "use tensor_parallel_size"),
    "prefill_context_parallel_size": (("1",), "use tensor_parallel_size"),
    "nnodes": (("1",), _SEVERAL_HOSTS),
    "node_rank": (("0",), _SEVERAL_HOSTS),
    "device_ids": ((), "list the GPUs in the parameter GPU_DEVICE_IDS of config.pbtxt"),
    "quantization_config": ((), "use quantization, or a checkpoint that is quantized already"),
    "model_weights": ((), "set model to the folder that holds the weights"),
    "quantization_param_path": ((), "use a checkpoint that holds the KV cache's scales"),
    "tokenizer_mode": (("auto", "slow", "hf"), "use a checkpoint with Hugging Face tokenizer files"),
    "config_format": (("auto", "hf"), "use a checkpoint with a config.json"),
    "skip_tokenizer_init": ((), "remove it; token ids are accepted as prompts anyway"),
    "tokens_only": ((), "remove it; token ids are accepted as prompts anyway"),
    "logprobs_mode": (("raw_logprobs",), "logprobs are always those of the model's own logits"),
    "hf_token": (("true",), "set HF_TOKEN in the server's environment"),
    "hf_config_path": ((), "use hf_overrides"),
    "speculative_model": ((), "use model in speculative_config"),
    "spec_method": ((), "use method in speculative_config"),
    "spec_model": ((), "use model in speculative_config"),
    "spec_tokens": ((), "use num_speculative_tokens in speculative_config"),
    "num_speculative_tokens": ((), "move it into speculative_config"),
    "ngram_prompt_lookup_max": ((), "use prompt_lookup_max in speculative_config"),
    "ngram_prompt_lookup_min": ((), "use prompt_lookup_min in speculative_config"),
    "lora_modules": ((), "list adapters in multi_lora.json"),
    "lora_target_modules": ((), "remove it; an adapter applies to every layer that it was trained on"),
    **dict.fromkeys(
        (
            "additional_config",
            "diffusion_config",
            "ec_transfer_config",
            "enable_lora_bias",
            "enable_prompt_adapter",
            "guided_decoding_disable_additional_properties",
            "guided_decoding_disable_any_whitespace",
            "io_processor_plugin",
            "kv_transfer_config",
            "logits_processors",
            "long_lora_scaling_factors",
            "mm_encoder_only",
            "model_class_overrides",
            "qlora_adapter_name_or_path",
            "reasoning_config",
            "reasoning_parser_plugin",
            "scheduler_cls",
            "structured_outputs_config",
            "watermark_config",
            "weight_transfer_config",
            "worker_extension_cls",
        ),
        ((), "remove it"),
    ),
}


# Ignored keys that would change results with an fp8 cache, and the advice then.
_REFUSED_WITH_FP8_CACHE = {
    "calculate_kv_scales": "remove it; scales come from the checkpoint, and are 1 if it has none",
    "kv_cache_dtype_skip_layers": "remove it; all layers' caches have one type",
}


def read_kv_cache_dtype(key: str, value: object) -> str:
    spelling = _spelling(value)
    if spelling in ("fp8", "fp8_e4m3"):
        return "fp8"
    if spelling in ("float16", "bfloat16"):
        log.info("The setting %s has no effect: a KV cache that is not fp8 follows dtype", key)
    elif spelling != "auto" and not is_off(value):
        raise Unsupported(f"{key} = {values.show(value)} is not supported; use auto, or fp8, which is e4m3")
    return "auto"


def read_model_impl(key: str, value: object) -> str:
    """Stored settings may hold any value, so an unknown one is not refused."""
    spelling = _spelling(value)
    if spelling in ("auto", "native", "transformers", "vllm"):
        return "native" if spelling == "vllm" else spelling
    log.warning("%s = %s is taken as auto; the others are native and transformers", key, values.show(value))
    return "auto"


def why_ignored(key: str, value: object, fp8_cache: bool) -> str:
    """The reason for the log. Raises if the key cannot be ignored with this value."""
    if fp8_cache and key in _REFUSED_WITH_FP8_CACHE:
        if not is_off(value) and _spelling(value) != "0":
            raise Unsupported(f"{key} is not supported with an fp8 KV cache; {_REFUSED_WITH_FP8_CACHE[key]}")
        return _DONE_ANYWAY
    if key in IGNORED:
        return IGNORED[key]
    harmless, advice = REFUSED[key]
    if key == "structured_outputs_config" and _only_picks_a_backend(key, value):
        return IGNORED["guided_decoding_backend"]
    if is_off(value) or _spelling(value) in harmless:
        return _DONE_ANYWAY
    # A token is a secret, a URL may hold one, and errors reach logs.
    shown = "" if key in ("hf_token", "model_weights") else f" = {values.show(value)}"
    raise Unsupported(f"{key}{shown} is not supported; {advice}")


def _only_picks_a_backend(key: str, value: object) -> bool:
    if is_off(value):
        return True
    options = values.mapping(key, value)
    return all(name in ("backend", "disable_fallback") or is_off(each) for name, each in options.items())


def is_off(value: object) -> bool:
    return values.is_null(value) or _spelling(value) in ("false", "{}", "[]")


def _spelling(value: object) -> str:
    if isinstance(value, str):
        return value.strip().lower()
    if isinstance(value, Mapping | list | tuple) and not value:
        return "{}"
    return values.show(value).removesuffix(".0")
