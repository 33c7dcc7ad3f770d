"""Finds what is not installed without importing any of it. A machine with no network gets one list."""

from importlib.util import find_spec

# A source tree that is not installed has no metadata to read these from.
REQUIRED = (
    "huggingface_hub", "jinja2", "llguidance", "llvmlite", "msgspec", "numpy", "packaging", "pillow",
    "psutil", "safetensors", "tokenizers", "torch", "tqdm", "triton",
)  # fmt: skip
MODULES = {"pillow": "PIL"}


def installed(name: str) -> bool:
    # Any folder of that name on the path is a namespace package, which has no origin.
    spec = find_spec(MODULES.get(name, name))
    return spec is not None and spec.origin is not None


def missing_packages() -> tuple[str, bool]:
    """One line that names them all, or none; and whether the check cannot run for want of them."""
    needed = [name for name in REQUIRED if not installed(name)]
    missing, optional = list(needed), ""
    if not installed("transformers"):
        missing.append("transformers")
        optional = " (without transformers, its comparisons are skipped)"
    names = " ".join(missing)
    return names and f"packages are missing{optional}; run: pip install {names}", bool(needed)
