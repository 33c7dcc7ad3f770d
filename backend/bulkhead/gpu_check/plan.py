"""The jobs, in the order in which they start."""

from bulkhead.gpu_check.jobs import Job

PARTS = ("kernels", "model", "drill", "nccl", "speed", "baseline")
ODD_KINDS = ("attention", "linear", "experts", "latent", "delta", "mamba", "others")
_HERE = "bulkhead.gpu_check"


def checks(interpreted: bool) -> list[Job]:
    """They run side by side. Those that matter most start first, and among them the longest."""
    usual, other = ("float16", "float32") if interpreted else ("bfloat16", "float16")

    def model(variant: str, dtype: str = usual) -> Job:
        return Job("model", f"{_HERE}.model:check_model", (variant, dtype))

    def real_sizes(kinds: str) -> Job:
        return Job("kernels", f"{_HERE}.kernels:check_real_sizes", (usual, kinds))

    def odd_sizes(dtype: str) -> list[Job]:
        return [Job("kernels", f"{_HERE}.kernels:check_odd_sizes", (dtype, kind)) for kind in ODD_KINDS]

    return [
        # These two also compile the kernels of the timings, which would otherwise do so on one core.
        *(Job("model", f"{_HERE}.model:check_real_width", (weights,)) for weights in ("plain", "fp8")),
        Job("drill", f"{_HERE}.drills:one_rank"),
        *map(model, ("plain", "lora", "fp8", "experts")),
        *map(real_sizes, ("attention", "int8", "int4", "fp8", "fp8-arithmetic", "experts")),
        *map(model, ("qwen3_5", "nemotron_h", "gemma4", "gpt_oss", "deepseek_v32")),
        Job("drill", f"{_HERE}.drills:hybrid"),
        *map(real_sizes, ("recurrent", "latent", "other-heads", "float4", "float4-experts")),
        *map(real_sizes, ("others", "fp8-experts")),
        *map(model, ("int8", "int4", "fp8-cache", "speculation", "draft-model")),
        Job("nccl", f"{_HERE}.drills:two_ranks"),
        Job("nccl", f"{_HERE}.drills:collective_timeout"),
        *odd_sizes(usual),
        model("plain", other),
        *odd_sizes(other),
    ]


def timings() -> list[Job]:
    """Each needs the GPU alone."""
    return [
        Job("speed", f"{_HERE}.speed:time_engine"),
        Job("speed", f"{_HERE}.kernels:time_attention"),
        Job("baseline", f"{_HERE}.baseline:time_transformers"),
    ]
