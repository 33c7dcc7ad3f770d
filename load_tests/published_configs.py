"""Which of a folder of published configurations are served, and whether their tensors are as transformers'.

    python load_tests/published_configs.py FOLDER [NAME ...]

FOLDER has a subfolder with a `config.json` for each model. For each that a family reads, transformers builds
the model on the meta device. The real loader then lays the weights out from the names and shapes that
transformers would save, and so must find every tensor that it asks for and leave none over.
"""

import argparse
import fnmatch
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from bulkhead.errors import BulkheadError
from bulkhead.models.config_files import ConfigFiles
from bulkhead.models.loader.manifest import write_manifest
from bulkhead.models.loader.tensor_files import StoredTensor
from bulkhead.models.parallel import Shard
from bulkhead.models.registry import open_model
from bulkhead.settings import Settings
from bulkhead_kernels.reference import ReferenceKernels

# These checkpoints bring code of their own for what is the other architecture.
_SAME_AS = {"kimi_k2": "deepseek_v3", "mimo": "qwen2"}


@dataclass(frozen=True)
class _Unread(StoredTensor):
    def read(self, rows: range, columns: range) -> torch.Tensor:
        return torch.zeros(len(rows), len(columns), dtype=self.dtype)


def _without_quantization(entries: dict) -> dict:
    sections = {key: _without_quantization(entries[key]) for key in entries.keys() & {"text_config"}}
    return {key: value for key, value in entries.items() if key != "quantization_config"} | sections


def saved_tensors(entries: dict) -> dict[str, torch.Tensor]:
    kind = entries.pop("model_type")
    config = transformers.AutoConfig.for_model(_SAME_AS.get(kind, kind), **entries)
    whole = "text_config" in entries or "vision_config" in entries
    auto = transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(config)
    tensors = {
        name: value for name, value in model.state_dict().items() if name not in model.all_tied_weights_keys
    }
    return revert_weight_conversion(model, tensors)


def check_tensors(folder: Path, settings: Settings) -> int:
    """Raises if the two differ, and else gives their number."""
    plain = json.dumps(_without_quantization(json.loads((folder / "config.json").read_text())))
    tensors = saved_tensors(json.loads(plain))
    manifest = write_manifest(_Unread(name, folder, t.dtype, tuple(t.shape)) for name, t in tensors.items())
    definition = open_model(ConfigFiles(folder, {"config.json": plain}), settings)
    loader = definition.loader(Shard(0, 1), ReferenceKernels(), manifest)
    loader.lay_out(lambda shape, dtype: torch.empty(shape, dtype=dtype, device="meta"))
    for note in loader.notes:
        if note.startswith("only text is served"):
            raise ValueError(note)
    return len(tensors)


def judge(folder: Path) -> tuple[str, str]:
    settings = Settings(model=str(folder))
    try:
        implementation = open_model(ConfigFiles(folder), settings).implementation
    except BulkheadError as error:
        return "refused", error.reason.removeprefix(f"{folder}/")
    if implementation != "native":
        return implementation, ""
    try:
        return "native", f"{check_tensors(folder, settings):,} tensors agree"
    except Exception as error:
        return "WRONG", f"{type(error).__name__}: {error}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=["*"], metavar="NAME", help="a pattern for subfolders")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    verdicts: Counter[str] = Counter()
    for config in sorted(options.folder.glob("*/config.json")):
        if any(fnmatch.fnmatch(config.parent.name, pattern) for pattern in options.names):
            verdict, detail = judge(config.parent)
            verdicts[verdict] += 1
            print(f"| {config.parent.name} | {verdict} | {detail} |", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    return int(not verdicts or "WRONG" in verdicts)


if __name__ == "__main__":
    raise SystemExit(main())
