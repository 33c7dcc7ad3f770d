"""A model's settings: the keys of `model.json`, and how they are read."""

from bulkhead.settings.keys import SETTING_HELP
from bulkhead.settings.parsing import parse_settings, read_settings
from bulkhead.settings.records import Settings, Speculation

__all__ = ["SETTING_HELP", "Settings", "Speculation", "parse_settings", "read_settings"]
