"""Which of a checkpoint's files hold its weights."""

from pathlib import Path

from bulkhead import files, values
from bulkhead.errors import NotFound

MAX_HEADER_BYTES = 100 << 20
"""Of a safetensors file."""
_FILES: dict[str, tuple[str, ...]] = {"safetensors": ("model.safetensors",), "pt": ("pytorch_model.bin",)}
_FILES["auto"] = _FILES["safetensors"] + _FILES["pt"]


def find_weight_files(folder: Path, load_format: str) -> tuple[Path, list[Path]]:
    """The file that lists the weights, and those that hold them."""
    for name in _FILES[load_format]:
        single, index = folder / name, folder / f"{name}.index.json"
        if single.exists():
            return single, [single]
        if index.exists():
            return index, [folder / files.to_path(shard) for shard in _shards(index)]
        # Quantizers have named their one file after its settings.
        others = [path for path in folder.glob("*.safetensors") if path.name != "adapter_model.safetensors"]
        if single.suffix == ".safetensors" and len(others) == 1 and "-of-" not in others[0].name:
            return others[0], others
    raise NotFound(
        f"{files.path_text(folder)} has no {' or '.join(_FILES[load_format])}, nor an index of shards; "
        'add the weights, or set load_format to "dummy" for random ones'
    )


def _shards(index: Path) -> list[str]:
    label = f"{files.path_text(index)}: weight_map"
    shards = files.read_object(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise values.wrong(label, "an object that gives each weight's file", shards)
    for shard in shards.values():
        if not isinstance(shard, str) or "/" in shard or not shard.isprintable() or len(shard) > 255:
            raise values.wrong(f"{label}: each entry", "the name of a file in the same folder", shard)
    return sorted(set(shards.values()))
