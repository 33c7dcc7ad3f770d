"""Where a checkpoint's files are: in a folder, or in the hub's cache once the needed ones are fetched."""

import errno
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path

from bulkhead.errors import BulkheadError, InvalidArgument, NotFound, Unavailable
from bulkhead.files import path_text, read_object, to_path
from bulkhead.settings import Settings

log = logging.getLogger("bulkhead")

_ANSWER_TIMEOUT_S = 15
_PARALLEL_DOWNLOADS = 8
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_METADATA = (
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "quant_config.json",
    "hf_quant_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
# Each group is enough by itself, and the first that is complete is used.
_VOCABULARIES = (
    ("tokenizer.json",),
    ("tokenizer.model",),
    ("vocab.json", "merges.txt"),
    ("tiktoken.model",),
    ("vocab.txt",),
)
_TOKENIZER_EXTRAS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
_WEIGHTS = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}
_TOKEN_ADVICE = "set HF_TOKEN in the server's environment to a token that has access"


@dataclass
class _Source:
    """One folder, or one commit of a hub repository."""

    name: str
    files: frozenset[str]
    folder: Path
    cache: Path | None = None
    online: bool = False

    def fetch(self, names: Iterable[str], progress: bool = False) -> None:
        """Fetch those of `names` that exist. A snapshot's folder is named after its commit."""
        if self.online:
            _download(
                self.name, sorted(self.files.intersection(names)), self.folder.name, self.cache, progress
            )


# A branch may move between the calls of one load, and all its files must come from one commit.
_pinned: dict[tuple[str, str | None, str | None], _Source] = {}


def fetch_metadata(settings: Settings) -> Path:
    """The model's folder, with its configuration and no weights yet. A load starts with this call."""
    _pinned.pop((settings.model, settings.revision, settings.download_dir), None)
    source = _open_source(settings.model, settings.revision, settings.download_dir)
    if "config.json" not in source.files:
        advice = "name a checkpoint in the format of transformers"
        if "adapter_config.json" in source.files:
            advice = "it is a LoRA adapter: name its base model, and list the adapter in multi_lora.json"
        raise NotFound(f"{source.name} has no config.json; {advice}")
    modules = ("_Pooling/config.json", "_Dense/config.json")
    source.fetch([*_METADATA, *(name for name in source.files if name.endswith(modules))])
    return source.folder


def fetch_tokenizer(settings: Settings) -> Path | None:
    """The tokenizer's folder, or None for dummy weights that come with no tokenizer."""
    name = settings.tokenizer or settings.model
    revision = settings.tokenizer_revision or (settings.revision if name == settings.model else None)
    source = _open_source(name, revision, settings.download_dir)
    for vocabulary in _VOCABULARIES:
        if source.files.issuperset(vocabulary):
            source.fetch([*vocabulary, *_TOKENIZER_EXTRAS])
            return source.folder
    if settings.load_format == "dummy" and not settings.tokenizer:
        return None
    raise NotFound(
        f"{name} has no tokenizer.json, tokenizer.model, vocab.txt, or vocab.json with merges.txt; "
        "set tokenizer to a hub id or a folder that has one"
    )


def fetch_weights(settings: Settings, progress: bool = False) -> None:
    """Fetch one set of weights, safetensors if there are any, into the model's folder."""
    if names := missing_weights(settings):
        _open_source(settings.model, settings.revision, settings.download_dir).fetch(names, progress)


def missing_weights(settings: Settings) -> list[str]:
    """The files that `fetch_weights` would have to download."""
    if settings.load_format == "dummy" or os.path.isdir(to_path(settings.model)):
        return []
    source = _open_source(settings.model, settings.revision, settings.download_dir)
    kinds = [name for kind, name in _WEIGHTS.items() if settings.load_format in ("auto", kind)]
    names = next(filter(None, (_weight_files(source, single_file) for single_file in kinds)), kinds[:1])
    if missing := [name for name in names if name not in source.files]:
        if source.online:
            raise NotFound(f"{source.name} has no {missing[0]!r}; check load_format and revision")
        raise Unavailable(f"the cached copy of {source.name} lacks {missing[0]!r}; load it once while online")
    names += _dense_files(source)
    return [name for name in names if not os.path.exists(source.folder / to_path(name))]


def _dense_files(source: _Source) -> list[str]:
    """sentence-transformers keeps the weights of each Dense module in a folder of its own."""
    folders = [
        name.removesuffix("config.json") for name in source.files if name.endswith("_Dense/config.json")
    ]
    found = (
        [path for name in _WEIGHTS.values() if (path := folder + name) in source.files] for folder in folders
    )
    return [paths[0] for paths in found if paths]


def _weight_files(source: _Source, single_file: str) -> list[str]:
    if (index := f"{single_file}.index.json") in source.files:
        source.fetch([index])
        shards = read_object(source.folder / index).get("weight_map")
        if not isinstance(shards, dict):
            raise InvalidArgument(f"{index} of {source.name} has no weight_map")
        return sorted(set(map(str, shards.values())))
    if single_file in source.files:
        return [single_file]
    # Quantizers have named their single file after their options.
    others = [name for name in source.files if "/" not in name and name.endswith(".safetensors")]
    return others if single_file.endswith(".safetensors") and len(others) == 1 else []


def _open_source(name: str, revision: str | None, download_dir: str | None) -> _Source:
    folder = to_path(name)
    if os.path.isdir(folder):
        return _on_disk(name, folder.absolute())
    if os.path.isabs(folder):
        problem = "is a file" if os.path.exists(folder) else "does not exist"
        raise NotFound(f"{name} {problem}; name a checkpoint's folder, or a hub id such as owner/name")
    key = (name, revision, download_dir)
    if key not in _pinned:
        _pinned[key] = _on_hub(name, revision, to_path(download_dir) if download_dir else None)
    return _pinned[key]


def _on_disk(name: str, folder: Path) -> _Source:
    try:
        return _Source(name, frozenset(entry.name for entry in folder.iterdir() if entry.exists()), folder)
    except OSError as error:
        raise InvalidArgument(f"{path_text(folder)} cannot be read: {error.strerror}") from None


def _on_hub(name: str, revision: str | None, cache: Path | None) -> _Source:
    # The client is slow to import, and a model in a folder has no use for it.
    from huggingface_hub import HfApi, constants, try_to_load_from_cache

    # No usage reports. The client has read its own variable by now, and an older one does not tell hf_xet.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    os.environ.setdefault("HF_XET_TELEMETRY_ENABLED", "0")

    key_files = ["config.json", *(group[0] for group in _VOCABULARIES), "adapter_config.json"]
    try:
        with _explained(name, revision):
            listing = HfApi().model_info(name, revision=revision, timeout=_ANSWER_TIMEOUT_S)
        files = frozenset(file.rfilename for file in listing.siblings or ())
        first = next((file for file in key_files if file in files), None)
        if first is None:
            raise NotFound(f"{name} has no config.json; name a checkpoint in the format of transformers")
        # Asking by the revision's own name records it in the cache, for a later load with no hub.
        (path,) = _download(name, [first], revision, cache)
        return _Source(name, files, path.parent, cache, online=True)
    except InvalidArgument:
        raise
    except BulkheadError:
        for file in key_files:
            if isinstance(cached := try_to_load_from_cache(name, file, cache, revision), str):
                log.info("The hub does not offer %s now; using the cached copy", name)
                return _on_disk(name, Path(cached).parent)
        raise


def _download(
    name: str, files: Iterable[str], revision: str | None, cache: Path | None, progress: bool = False
) -> list[Path]:
    """Several files at a time. The first error is raised at once, and the files that still wait are dropped.

    Not by `snapshot_download`: it lists files with no deadline, and the interpreter waits for its threads
    at exit, so a process could not stop until every shard was in. This pool's threads are daemons.
    """
    from huggingface_hub import hf_hub_download

    def download(file: str) -> Path:
        try:
            return Path(hf_hub_download(name, file, revision=revision, cache_dir=cache))
        except Exception:
            raise
        except BaseException as error:
            # Such as a panic in hf_xet. The pool would lose it, and wait for ever.
            raise RuntimeError(f"{type(error).__name__}: {error}") from error

    with _progress_bars(progress), ThreadPool(_PARALLEL_DOWNLOADS) as pool, _explained(name, revision):
        return list(pool.imap_unordered(download, files))


@contextmanager
def _progress_bars(shown: bool) -> Iterator[None]:
    """The client has one switch for the whole process, and the user's own choice of it stands."""
    from huggingface_hub import constants
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    if shown or are_progress_bars_disabled() or constants.HF_HUB_DISABLE_PROGRESS_BARS is not None:
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    """Turn the client's errors, which run to many lines, into one that says what to do."""
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError:
        raise InvalidArgument(f"{name!r} is neither a folder nor a hub id such as owner/name") from None
    except errors.GatedRepoError:
        raise NotFound(f"{name} is gated; accept its terms on the hub, and {_TOKEN_ADVICE}") from None
    except errors.RevisionNotFoundError:
        raise NotFound(f"{name} has no revision {revision!r}; name a branch, a tag or a commit") from None
    except errors.OfflineModeIsEnabled:
        raise Unavailable(f"{name} is not cached, and HF_HUB_OFFLINE is set; unset it for one load") from None
    except Exception as error:  # The client's HTTP library, and so its errors, differ by version.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if getattr(getattr(cause, "response", None), "status_code", None) in (401, 403, 404):
            raise NotFound(
                f"{name} is neither a folder nor a model that the hub offers; check the spelling, "
                f"or if it is private, {_TOKEN_ADVICE}"
            ) from None
        if isinstance(cause, OSError) and (cause.filename or cause.errno in _DISK_FULL):
            raise Unavailable(
                f"{name} cannot be stored: {cause.strerror}; set download_dir to a writable place with room"
            ) from None
        detail = str(cause or error).strip().partition("\n")[0][:200] or type(cause).__name__
        raise Unavailable(
            f"{name} cannot be fetched from the hub ({detail}); check the network, or name a folder"
        ) from None
