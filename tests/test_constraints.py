"""The tested versions in constraints.txt, and the ranges in pyproject.toml."""

import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from bulkhead.libraries import EXTRAS

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LINES = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]


def requirements(*extras):
    groups = [PROJECT["dependencies"], *(PROJECT["optional-dependencies"][extra] for extra in extras)]
    return [Requirement(line) for group in groups for line in group if not line.startswith(PROJECT["name"])]


def pins(python):
    environment = {"python_full_version": f"{python}.0", "python_version": python}
    applying = [pin for pin in map(Requirement, LINES) if not pin.marker or pin.marker.evaluate(environment)]
    versions = {pin.name: Version(str(pin.specifier).removeprefix("==")) for pin in applying}
    assert len(versions) == len(applying)
    return versions


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_every_dependency_is_pinned_within_its_range(python):
    pinned = pins(python)
    for wanted in requirements(*PROJECT["optional-dependencies"]):
        assert pinned[canonicalize_name(wanted.name)] in wanted.specifier, wanted


def test_no_range_admits_an_untested_release_that_may_break():
    assert {*EXTRAS, "dev"} == PROJECT["optional-dependencies"].keys()
    # CI's install of the wheel takes numpy 2.
    tested = pins("3.11") | {"numpy": Version("2")}
    for wanted in requirements(*EXTRAS):
        version = tested[canonicalize_name(wanted.name)]
        breaking = f"{version.major + 1}" if version.major else f"0.{version.minor + 1}"
        assert breaking not in wanted.specifier or wanted.name == "packaging", wanted


def test_ranges_admit_torch_2_11_and_both_numpys():
    ranges = {wanted.name: wanted.specifier for wanted in requirements()}
    assert "2.11.0" in ranges["torch"] and "1.26.4" in ranges["numpy"] and "2.4.0" in ranges["numpy"]


def test_pins_name_no_place_and_no_build_of_torch():
    for line in LINES:
        assert re.fullmatch(r"[\w-]+==[\w.]+( ; [^/@]+)?", line)
        assert not re.match(r"cuda-|nvidia-(?!pytriton)", line)
