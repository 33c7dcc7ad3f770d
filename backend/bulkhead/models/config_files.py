"""A checkpoint's configuration files, from its folder or as earlier ranks found them there."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bulkhead import files
from bulkhead.errors import NotFound
from bulkhead.models.config import Config
from bulkhead.settings import Settings
from bulkhead.settings.overrides import Entries, overridden


class ConfigFiles:
    def __init__(
        self, folder: Path, saved: dict[str, str] | None = None, draft: "ConfigFiles | None" = None
    ) -> None:
        """With `saved`, the folder need not exist any more. `draft` has the draft model's files."""
        self.draft = draft
        self.folder, self._reads = folder, not saved
        self.saved = dict(saved or {})
        """Each file that has been loaded, as JSON."""

    def __contains__(self, name: str) -> bool:
        return (self.folder / files.to_path(name)).is_file() if self._reads else name in self.saved

    def load(self, name: str) -> Config:
        return Config(self._entries(name), files.path_text(self.folder / name))

    def model_entries(self, settings: Settings) -> Entries:
        """What `config.json` holds once the settings have changed it."""
        return overridden(self._entries("config.json"), settings.config_changes)

    def model_config(self, settings: Settings) -> Config:
        label = files.path_text(self.folder / "config.json")
        return Config(
            self.model_entries(settings), label + " with its overrides" * bool(settings.config_changes)
        )

    def read(self, name: str) -> Any:
        """A file that may hold any JSON value."""
        return self._parsed(name, files.read_json)

    def _entries(self, name: str) -> Entries:
        entries: Entries = self._parsed(name, files.read_object)
        return entries

    def _parsed(self, name: str, read: Callable[[Path], Any]) -> Any:
        if self._reads:
            self.saved[name] = json.dumps(read(self.folder / files.to_path(name)))
        if name not in self.saved:
            raise NotFound(f"{name} could not be read when the model was loaded")
        return json.loads(self.saved[name])
