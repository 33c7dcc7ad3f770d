"""The parser that subcommands share, with the settings of `model.json` as flags."""

import argparse
import contextlib
import difflib
from argparse import SUPPRESS
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import msgspec

from bulkhead.cli.main import COMMANDS
from bulkhead.cli.terminal import say
from bulkhead.errors import InvalidArgument
from bulkhead.limits import parse_json
from bulkhead.settings.parsing import KNOWN_KEYS, parse_settings
from bulkhead.settings.schema import ALIASES, DECLARED, READERS
from bulkhead.values import boolean, mapping


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, **options: Any) -> None:
        summary = COMMANDS[command]
        options.setdefault("description", f"{summary[0].upper()}{summary[1:]}.")
        super().__init__(prog=f"bulkhead {command}", allow_abbrev=False, **options)

    def add_settings(self) -> None:
        """Accept `--SETTING VALUE`. Those given are gathered in `settings`, by their keys."""
        self.set_defaults(settings={})
        group = self.add_argument_group("settings", "The keys of model.json.")
        for spelling in KNOWN_KEYS:
            flag, key = "--" + spelling.replace("_", "-"), ALIASES.get(spelling, spelling)
            if key == "model" or flag in self._option_string_actions:
                continue
            add = partial(group.add_argument, action=_StoreSetting, dest=key, default=SUPPRESS, help=SUPPRESS)
            is_bool = READERS.get(key) is boolean
            # The types of vLLM's other keys are not known, so each may be a switch.
            if is_bool or key not in DECLARED or DECLARED[key].switch:
                add(f"--no-{flag[2:]}", nargs=0, const="false")
                add = partial(add, nargs="?", const="true")
            line = DECLARED[key].help.replace("%", "%%") if spelling in DECLARED else SUPPRESS
            add(flag, metavar="BOOL" if is_bool else "VALUE", help=line)
            if "_" in spelling:
                add(f"--{spelling}")

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        self._add_dotted_flags(arguments)
        parsed, surplus = self.parse_known_args(arguments)
        if surplus:
            flag = next((word for word in surplus if word.startswith("--")), "").partition("=")[0]
            if not flag:
                self.error(f"surplus argument {surplus[0]!r}")
            known = [option for option in self._option_string_actions if "_" not in option]
            self.error(
                f"unknown flag {flag}; the nearest is {difflib.get_close_matches(flag, known, 1, 0)[0]}"
            )
        for path, text in getattr(parsed, "dotted", ()):
            parsed.settings = _with_key(parsed.settings, path, text)
        return parsed

    def _add_dotted_flags(self, arguments: Sequence[str]) -> None:
        """As in vLLM, `--SETTING.KEY VALUE` gives one key of a setting that is a JSON object."""
        for flag in {word.partition("=")[0] for word in arguments}:
            setting, *keys = flag.split(".")
            if keys and isinstance(action := self._option_string_actions.get(setting), _StoreSetting):
                read = partial(lambda path, text: (path, text), [action.dest, *keys])
                self.add_argument(flag, action="append", dest="dotted", default=[], type=read, help=SUPPRESS)

    def error(self, message: str) -> NoReturn:
        say(f"{self.prog}: {message} (see --help)")
        raise SystemExit(2)


class _StoreSetting(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        namespace.settings = {**namespace.settings, self.dest: self.const if value == [] else value}


def _with_key(outer: Mapping[str, object], path: list[str], text: str) -> dict[str, object]:
    key, *rest = path
    if rest:
        return {**outer, key: _with_key(mapping(key, outer.get(key, {})), rest, text)}
    with contextlib.suppress(InvalidArgument):
        return {**outer, key: parse_json(text, key)}
    return {**outer, key: text}


def normalize_settings(settings: Mapping[str, object], model: str = "none/yet") -> dict[str, Any]:
    """The same settings as proper JSON values, with paths made absolute, less those that have no effect."""
    parsed = msgspec.to_builtins(parse_settings({"model": model, **settings}))
    return {key: parsed[key] for key in settings if key in parsed}
