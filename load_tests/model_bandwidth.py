"""One stream of a hybrid or a mixture on the CPU, as a share of this machine's memory bandwidth.

    python load_tests/model_bandwidth.py [MODEL ...] [--rounds N] [--prefill]

Each model has about 0.5 B random weights in bfloat16, and runs in a real engine. Only the weights that a
token reads are counted: its own experts, and no cache or state. Tokens are sampled, so that the whole head
is read. A shared machine drifts, so each answer alternates with a measurement of the limit.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from cpu_kernels import MachineLimits

from bulkhead import Engine, SamplingParams
from bulkhead.models.config_files import ConfigFiles
from bulkhead.models.parallel import Shard
from bulkhead.models.registry import open_model
from bulkhead.settings import Settings
from bulkhead_kernels.cpu import usable_cores
from bulkhead_kernels.operands import Allocate, Matrix, WeightSpec
from bulkhead_kernels.reference import ReferenceKernels

TARGET = 0.75
PROMPT, ANSWER, LONG_PROMPT = 16, 33, 512
_COMMON = {"hidden_size": 1024, "vocab_size": 65_536, "max_position_embeddings": 1024, "dtype": "bfloat16"}
_COMMON |= {"tie_word_embeddings": True, "num_attention_heads": 16, "num_key_value_heads": 4}
MODELS = {
    "lfm2": {
        "num_hidden_layers": 24,
        "intermediate_size": 4608,
        "block_auto_adjust_ff_dim": False,
        "layer_types": ["conv", "conv", "full_attention"] * 8,
    },
    "qwen3_5_text": {
        "num_hidden_layers": 21,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "layer_types": [*["linear_attention"] * 3, "full_attention"] * 5 + ["linear_attention"],
    },
    "nemotron_h": {
        "num_hidden_layers": 56,
        "hybrid_override_pattern": "M-M-M-M*-M-M-M" * 4,
        "intermediate_size": 4096,
        "head_dim": 64,
        "mamba_num_heads": 32,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "ssm_state_size": 128,
    },
    "qwen3_moe": {
        "num_hidden_layers": 8,
        "intermediate_size": 4096,
        "head_dim": 64,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 512,
    },
}


def count_weights(folder: Path, top_k: int) -> tuple[int, int]:
    """How many the matrices hold, and how many of them a token reads."""
    specs: list[WeightSpec] = []

    class Counting(ReferenceKernels):
        def matrix(self, spec: WeightSpec, allocate: Allocate) -> Matrix:
            specs.append(spec)
            return super().matrix(spec, allocate)

    definition = open_model(ConfigFiles(folder), Settings(model=str(folder), load_format="dummy"))
    loader = definition.loader(Shard(0, 1), Counting())
    loader.lay_out(lambda shape, dtype: torch.empty(shape, dtype=dtype, device="meta"))
    each = [(spec.outputs * spec.inputs, spec.stack) for spec in specs]
    return sum(size * stack for size, stack in each), sum(size * min(stack, top_k) for size, stack in each)


def seconds_for(engine: Engine, prompt: int, answer: int) -> float:
    started = time.perf_counter()
    params = SamplingParams(max_tokens=answer, ignore_eos=True)
    engine.generate([list(range(prompt))], params, progress=False)
    return time.perf_counter() - started


def measure(name: str, limits: MachineLimits, rounds: int, prefill: bool) -> float:
    config = _COMMON | MODELS[name] | {"model_type": name}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        held, read = count_weights(Path(folder), config.get("num_experts_per_tok", 1))
        # The default would pack the weights, and so read fewer bytes than are counted.
        settings = {"dtype": "bfloat16", "standby": False, "enable_prefix_caching": False}
        with Engine(folder, load_format="dummy", **settings) as engine:
            seconds_for(engine, PROMPT, 4)
            runs = []
            for _ in range(rounds):
                before = limits.bytes_per_second()
                step = (seconds_for(engine, PROMPT, ANSWER) - seconds_for(engine, PROMPT, 1)) / (ANSWER - 1)
                limit = statistics.median([before, limits.bytes_per_second(), limits.bytes_per_second()])
                runs.append((step, limit, 2 * read / step / limit))
            prompt_rate = f"{LONG_PROMPT / seconds_for(engine, LONG_PROMPT, 1):,.0f}" if prefill else ""
    step, limit, share = map(statistics.median, zip(*runs, strict=True))
    print(
        f"| {name} | {held / 1e9:.2f} B | {2 * read / 1e6:,.0f} MB | {1 / step:.1f} | {limit / 1e9:.1f} "
        f"| {share:.0%} | {prompt_rate} |",
        flush=True,
    )
    return share


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}; by default all")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--prefill", action="store_true", help=f"also time a prompt of {LONG_PROMPT} tokens")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"no model {unknown.pop()}; there are {', '.join(MODELS)}")
    torch.set_num_threads(1)
    limits = MachineLimits(usable_cores())
    print("| Model | Weights | Read for a token | Tokens/s | Limit, GB/s | Share | Prompt tokens/s |")
    print("|---" * 7 + "|")
    shares = [measure(name, limits, options.rounds, options.prefill) for name in options.models or MODELS]
    return int(min(shares) < TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
