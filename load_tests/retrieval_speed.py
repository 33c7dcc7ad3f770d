"""An embedder against sentence-transformers, and a vision model's first token against transformers.

    python load_tests/retrieval_speed.py [embed] [image] [--rounds N]

Both sides stay loaded and take turns, since a shared machine drifts. Every round has new texts or a new
picture, so that no cache helps. Times include tokenizing, and decoding and resizing the picture.

On a processor with bfloat16 arithmetic, transformers is faster with `--peer-dtype bfloat16`. Without it, that
takes minutes for each picture.
"""

import argparse
import base64
import io
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from bulkhead import Chat, Engine, SamplingParams

TARGETS = {"embed": 1.5, "image": 1.2}
TEXTS, FEWEST_WORDS, MOST_WORDS = 512, 4, 190
PEER_BATCHES = (8, 32, 128)
"""32 is sentence-transformers' default. The fastest counts."""
QUESTION = "Describe this picture."
WORDS = (Path(__file__).parent / "quantization_text.txt").read_text().split()


def mixed_texts(seed: int, count: int) -> list[str]:
    """From queries to passages: the logarithm of the length is uniform."""
    draw, texts = random.Random(seed), []
    for _ in range(count):
        length = round(FEWEST_WORDS * (MOST_WORDS / FEWEST_WORDS) ** draw.random())
        first = draw.randrange(len(WORDS) - length)
        texts.append(" ".join(WORDS[first : first + length]))
    return texts


def jpeg(seed: int) -> bytes:
    draw, picture, file = random.Random(seed), Image.new("RGB", (1024, 768), "white"), io.BytesIO()
    for _ in range(12):
        x, y, size = draw.randrange(900), draw.randrange(650), draw.randrange(40, 300)
        ImageDraw.Draw(picture).ellipse((x, y, x + size, y + size), f"#{draw.randrange(1 << 24):06x}")
    picture.save(file, "JPEG")
    return file.getvalue()


def compare(sides: dict[str, Callable[[Any], Any]], given: Callable[[int], Any], rounds: int) -> float:
    """Prints a table, and gives the first side's lead over the fastest other. Round 0 only warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(rounds + 1):
        work = given(number)
        for name in list(sides)[:: -1 if number % 2 else 1]:
            started = time.perf_counter()
            sides[name](work)
            seconds[name] += [time.perf_counter() - started] * bool(number)
    ours, leads = next(iter(seconds.values())), []
    print("| System | Seconds | Bulkhead's lead | In single rounds |\n|---|---|---|---|")
    for name, times in seconds.items():
        ratios = [theirs / own for theirs, own in zip(times, ours, strict=True)]
        leads.append(statistics.median(ratios))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {name} | {statistics.median(times):.2f} | {leads[-1]:.2f} | {spread} |", flush=True)
    return min(leads[1:])


def embed(options: argparse.Namespace) -> float:
    from sentence_transformers import SentenceTransformer

    peer = SentenceTransformer(options.embedder, device="cpu")
    with Engine(options.embedder, device="cpu") as engine:
        sides: dict[str, Callable[[Any], Any]] = {"Bulkhead": engine.embed}
        for batch in PEER_BATCHES:
            sides[f"sentence-transformers, batches of {batch}"] = partial(peer.encode, batch_size=batch)
        texts = mixed_texts(0, options.texts)
        cosines = (np.array(engine.embed(texts)) * peer.encode(texts, normalize_embeddings=True)).sum(1)
        print(f"\n{options.embedder}, {options.texts} texts. The lowest cosine: {cosines.min():.7f}\n")
        return compare(sides, lambda seed: mixed_texts(seed, options.texts), options.rounds)


def image(options: argparse.Namespace) -> float:
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(options.vision_model)
    peer = AutoModelForImageTextToText.from_pretrained(options.vision_model, dtype=options.peer_dtype)

    def asking(part: dict[str, Any]) -> list[dict[str, Any]]:
        return [{"role": "user", "content": [part, {"type": "text", "text": QUESTION}]}]

    def theirs(file: bytes) -> None:
        text = processor.apply_chat_template(asking({"type": "image"}), add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(io.BytesIO(file))], return_tensors="pt")
        peer.generate(**inputs, max_new_tokens=1, do_sample=False)

    def ours(file: bytes) -> None:
        url = f"data:image/jpeg;base64,{base64.b64encode(file).decode()}"
        chat = Chat(asking({"type": "image_url", "image_url": {"url": url}}))
        engine.generate([chat], SamplingParams(temperature=0, max_tokens=1), progress=False)

    with Engine(options.vision_model, device="cpu") as engine:
        print(f"\n{options.vision_model}, the first token after a JPEG of 1024 by 768\n")
        return compare({"Bulkhead": ours, f"transformers, {peer.dtype}": theirs}, jpeg, options.rounds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", default=list(TARGETS), metavar="embed|image")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--texts", type=int, default=TEXTS)
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--vision-model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--peer-dtype", default="float32", help="of transformers' vision model")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(TARGETS):
        parser.error(f"there is no case named {unknown.pop()}")
    leads = {case: {"embed": embed, "image": image}[case](options) for case in options.cases}
    return int(any(lead < TARGETS[case] for case, lead in leads.items()))


if __name__ == "__main__":
    raise SystemExit(main())
