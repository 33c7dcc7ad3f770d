"""What quantizing at load costs in perplexity, and gains in one stream's decode speed.

    python load_tests/quantization.py [--model ID] [--quantization int8] [--gguf FILE] [--chunks 64]

The text is cut into chunks of 512 tokens, and the second half of each is scored, as llama.cpp does. With
--gguf, that file is scored too, by the llama-tokenize and llama-perplexity on the PATH. For the speed both
engines are up at once and take turns, so that a machine's drift falls on both alike. Exits with 1 if int8
costs 1% or more, or if the perplexity is above the GGUF file's.
"""

import argparse
import itertools
import json
import math
import queue
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoTokenizer

from bulkhead import Engine, SamplingParams
from bulkhead.errors import BulkheadError
from bulkhead.outputs import RequestOutput

MAX_PERPLEXITY_RATIO = 1.01
CHUNK, PROMPT_TOKENS, ANSWER_TOKENS, DEADLINE_S = 512, 32, 48, 300
SCORED = CHUNK // 2 - 1


def language_reference() -> str:
    """The manual that comes with Python, as running text. Its topics share many paragraphs."""
    paragraphs = (" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(each for each in paragraphs if len(each) > 200))


def score(engine: Engine, chunk: list[int]) -> list[float]:
    """The logprob of each scored token."""
    (output,) = engine.generate([chunk], SamplingParams(max_tokens=1, prompt_logprobs=0), progress=False)
    pairs = zip(chunk, output.prompt_logprobs or [], strict=True)
    return [found[token].logprob for token, found in pairs if found][-SCORED:]


def score_gguf(model: Path, text: str, chunks: list[list[int]]) -> list[float]:
    """Each chunk's mean logprob."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()

        def run(program: str, *flags: str) -> str:
            command = [program, "-m", str(model), "-f", file.name, "--no-escape", *flags]
            return subprocess.check_output(command, text=True, timeout=DEADLINE_S * len(chunks))

        tokens = json.loads(run("llama-tokenize", "--ids", "--log-disable"))
        if tokens[: len(chunks) * CHUNK] != list(itertools.chain(*chunks)):
            sys.exit(f"{model} splits the text into other tokens, so the perplexities cannot be compared")
        table = run(
            "llama-perplexity", "-c", str(CHUNK), "--chunks", str(len(chunks)), "--ppl-output-type", "1"
        )
    # A line has a position, the perplexity so far, its logarithm, and that one's error.
    means = re.findall(r"(?m)\d+ +[\d.]+ +([\d.]+) +[\d.]+$", table)
    sums = [count * float(mean) for count, mean in enumerate(means, 1)]
    return [before - after for before, after in itertools.pairwise([0.0, *sums])]


def compare(label: str, after: list[float], before: list[float]) -> float:
    """Print and give the ratio of two perplexities, from each chunk's mean logprobs."""
    losses = [old - new for new, old in zip(after, before, strict=True)]
    ratio, error = math.exp(statistics.fmean(losses)), statistics.stdev(losses) / math.sqrt(len(losses))
    print(f"{label}: perplexity {ratio - 1:+.2%} (standard error {error:.2%})")
    return ratio


def decode_speed(engine: Engine, prompt: list[int]) -> float:
    """Tokens a second from the first to the last, which leaves the prompt out."""
    arrivals: queue.SimpleQueue[tuple[float, RequestOutput | BulkheadError]] = queue.SimpleQueue()
    params = SamplingParams(max_tokens=ANSWER_TOKENS, temperature=0, ignore_eos=True)
    engine.submit(prompt, params, lambda output: arrivals.put((time.perf_counter(), output)))
    times: list[float] = []
    while len(times) < ANSWER_TOKENS:
        at, output = arrivals.get(timeout=DEADLINE_S)
        if isinstance(output, BulkheadError):
            raise output
        times += [at] * len(output.outputs[0].token_ids)
    return (ANSWER_TOKENS - times.count(times[0])) / (times[-1] - times[0])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--gguf", type=Path, help="the same model, quantized by llama.cpp")
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--chunks", type=int, default=64, help="at most so many are scored")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    name, text = (
        options.quantization,
        options.text.read_text("utf-8") if options.text else language_reference(),
    )
    tokens = AutoTokenizer.from_pretrained(options.model).encode(text, verbose=False)
    chunks = [tokens[end - CHUNK : end] for end in range(CHUNK, len(tokens) + 1, CHUNK)][: options.chunks]
    if len(chunks) < 2:
        parser.error(f"a standard error needs two chunks of {CHUNK} tokens, and there are {len(chunks)}")
    theirs = {options.gguf.name: score_gguf(options.gguf, text, chunks)} if options.gguf else {}

    settings = {"standby": False, "max_model_len": 2 * CHUNK, "num_kv_blocks": 256}
    with (
        Engine(options.model, **settings) as plain,
        Engine(options.model, quantization=name, **settings) as quantized,
    ):
        engines = {"default": plain, name: quantized}
        scores = {label: [score(engine, chunk) for chunk in chunks] for label, engine in engines.items()}
        prompt = tokens[:PROMPT_TOKENS]
        rounds = [
            [decode_speed(engine, prompt) for engine in engines.values()] for _ in range(options.rounds)
        ]

    print(f"{options.model}, {len(chunks) * SCORED:,} tokens scored, median of {options.rounds} rounds")
    means = {label: list(map(statistics.fmean, logprobs)) for label, logprobs in scores.items()} | theirs
    for label, each in means.items():
        print(f"{label}: perplexity {math.exp(-statistics.fmean(each)):.4f}")
    rise = compare(f"{name} against the default", means[name], means["default"])
    is_worse = any(
        compare(f"{name} against {label}", means[name], each) > 1 for label, each in theirs.items()
    )
    moved = math.dist(*(list(itertools.chain(*each)) for each in scores.values())) / math.sqrt(
        len(chunks) * SCORED
    )
    print(f"logprobs moved by {moved:.4f} (root mean square)")
    gains = sorted(after / before for before, after in rounds)
    gain, (slow, fast) = statistics.median(gains), map(statistics.median, zip(*rounds, strict=True))
    print(f"one stream: {slow:.1f} and {fast:.1f} tokens/s, {gain:.2f}x ({gains[0]:.2f} to {gains[-1]:.2f})")
    print(f"int8's target: perplexity under {MAX_PERPLEXITY_RATIO - 1:+.0%}")
    return int(is_worse or (name == "int8" and not rise < MAX_PERPLEXITY_RATIO))


if __name__ == "__main__":
    sys.exit(main())
