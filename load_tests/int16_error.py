"""How far the CPU's default arithmetic moves logprobs from float32, beside transformers in float16.

    python load_tests/int16_error.py [--models 135M 360M 1.7B] [--tokens 256] [--text FILE]

The reference is transformers in float32. The errors are those of the reference's 20 likeliest tokens at
each position of the text. Exits with 1 if the default errs more than float16 on any model.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from bulkhead import Engine, SamplingParams

TOP = 20
ENGINES: dict[str, dict[str, Any]] = {"default": {}, "dtype float32": {"dtype": "float32"}}


@torch.no_grad()
def transformers_logprobs(model: str, tokens: list[int], dtype: torch.dtype) -> Tensor:
    """[positions, vocabulary]. The softmax is in float32, as in `generate`."""
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    logits: Tensor = loaded(torch.tensor([tokens[:-1]])).logits[0]
    return logits.float().log_softmax(-1)


def engine_logprobs(model: str, tokens: list[int], wanted: Tensor, **settings: Any) -> Tensor:
    """Of the `wanted` tokens at each position. NaN for one that is not among the engine's likeliest."""
    params = SamplingParams(max_tokens=1, prompt_logprobs=TOP)
    with Engine(
        model, standby=False, hang_timeout_s=600, max_model_len=len(tokens) + 1, **settings
    ) as engine:
        (output,) = engine.generate([tokens], params, progress=False)
    rows = zip(filter(None, output.prompt_logprobs or []), wanted.tolist(), strict=True)
    return torch.tensor([[got[n].logprob if n in got else torch.nan for n in ids] for got, ids in rows])


def errors(model: str, tokens: list[int]) -> dict[str, Tensor]:
    exact, likeliest = transformers_logprobs(model, tokens, torch.float32).topk(TOP)
    found = {name: engine_logprobs(model, tokens, likeliest, **each) for name, each in ENGINES.items()}
    found["transformers float16"] = transformers_logprobs(model, tokens, torch.float16).gather(1, likeliest)
    # In a near tie for the last place, an engine may name another token.
    known = torch.stack([found[name] for name in ENGINES]).isfinite().all(0)
    return {name: (logprobs - exact)[known].abs() for name, logprobs in found.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--models", nargs="+", default=["135M", "360M", "1.7B"], help="SmolLM2's sizes, or ids"
    )
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("quantization_text.txt"))
    options, passed = parser.parse_args(), True
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    for name in options.models:
        model = name if "/" in name else f"HuggingFaceTB/SmolLM2-{name}-Instruct"
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
        tokens = tokenizer.encode(options.text.read_text("utf-8"))[: options.tokens]
        found = errors(model, tokens)
        typical = {side: float(each.square().mean().sqrt()) for side, each in found.items()}
        print(f"{model}: {len(found['default']):,} logprobs at {len(tokens) - 1} positions")
        for side, each in found.items():
            print(f"{side:>22}: {typical[side]:.5f} (root mean square), at most {each.max():.5f}", flush=True)
        passed &= typical["default"] < typical["transformers float16"]
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
