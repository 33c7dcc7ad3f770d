"""Changes to a checkpoint's files."""

import json

from safetensors.torch import load_file, save_file

ABSENT = object()


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ABSENT}))
    return folder


def edit_weights(folder, change):
    """`change` takes the tensors by name and gives those to keep."""
    path = folder / "model.safetensors"
    tensors = change({name: tensor.clone() for name, tensor in load_file(path).items()})
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)
    return folder


def without(tensors, *names):
    assert set(names) <= set(tensors)
    return {name: tensor for name, tensor in tensors.items() if name not in names}
