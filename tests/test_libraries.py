"""A library of the wrong version is reported as that."""

import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import msgspec
import pytest
import tokenizers

from bulkhead import Engine, SamplingParams
from bulkhead.cli.doctor_checks import check_libraries
from bulkhead.errors import NotFound
from bulkhead.libraries import EXTRAS, find_mismatches
from tests.servers import FREE_PORTS, run_bulkhead

ROOT = Path(__file__).parents[1]
REPORT = r"tokenizers 1\.0\.1 is installed, but Bulkhead needs (>=[\d.]+,<[\d.]+)[;\s]+"
REPORT += r"(Remedy: )?run: pip install 'tokenizers\1'"
QUICK = {"standby": False, "threads": 1}
OTHER_API = f"""
import importlib.util, sys
spec = importlib.util.spec_from_file_location("tokenizers", {tokenizers.__file__!r})
real = sys.modules["tokenizers"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(real)
real.Tokenizer = type("tokenizers.Tokenizer", (), dict(from_str=classmethod(lambda kind, text: kind())))
"""
"""The installed library with a Tokenizer that lacks its methods, which is how 1.0.1 looks to us."""


def record(folder, name, version, *requirements):
    """What pip leaves to say that a package is installed."""
    info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    (info / "METADATA").write_text("\n".join([*lines, *(f"Requires-Dist: {each}" for each in requirements)]))


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The real wheel in an environment of its own, since Triton's stub ignores PYTHONPATH."""
    home = tmp_path_factory.mktemp("venv")
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (packages / "borrowed.pth").write_text(str(Path(msgspec.__file__).parents[1]))
    flags = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-compile")
    subprocess.run([home / "bin/python", "-m", "pip", "install", *flags, ROOT], check=True, timeout=240)
    record(packages, "tokenizers", "1.0.1")
    return home / "bin", packages


@pytest.fixture(params=[OTHER_API, ""], ids=["methods are gone", "names are gone"])
def programs(environment, request):
    programs, packages = environment
    (packages / "tokenizers.py").write_text(request.param)
    return programs


def test_engine_names_the_library_and_not_the_checkpoint(programs, tiny_llama):
    script = f"""
import bulkhead
try:
    bulkhead.Engine({str(tiny_llama)!r}, **{QUICK})
except bulkhead.errors.Unsupported as error:
    print(error)
"""
    done = subprocess.run([programs / "python", "-c", script], capture_output=True, text=True, timeout=240)
    assert re.match(f"UNSUPPORTED: {REPORT}", done.stdout), done.stderr
    assert "tokenizer.json" not in done.stdout


def test_load_under_triton_names_the_library(programs, tiny_llama):
    flags = (*FREE_PORTS, "--no-standby", "--threads=1")
    done = run_bulkhead("serve", tiny_llama, *flags, command=[programs / "bulkhead"])
    assert done.returncode == 1 and re.search(f"did not load: {REPORT}", done.stderr), done.stderr
    assert "tokenizer.json" not in done.stderr and "Traceback" not in done.stderr


def test_command_that_cannot_import_a_library_names_it_in_one_line(environment):
    programs, packages = environment
    record(packages, "uvicorn", "0.1.0")
    (packages / "uvicorn.py").write_text("")
    done = run_bulkhead("gateway", "--port=0", command=[programs / "bulkhead"])
    assert done.returncode == 1
    assert re.fullmatch(r"bulkhead gateway: uvicorn 0\.1\.0 is installed, .*pip install.*\n", done.stderr)


def test_doctor_names_the_library(environment):
    done = run_bulkhead("doctor", command=[environment[0] / "bulkhead"])
    assert done.returncode == 1 and re.search(f"FAIL +libraries +{REPORT}", done.stdout), done.stdout


@pytest.fixture
def declare(tmp_path, monkeypatch):
    """Puts these ranges, and these versions of libraries, before the installed ones."""

    def declare(ranges, **versions):
        record(tmp_path, "triton-bulkhead", "1", *ranges)
        for name, version in versions.items():
            record(tmp_path, name, version)
        monkeypatch.syspath_prepend(tmp_path)

    return declare


def test_untested_version_that_works_gets_only_a_warning(declare, tiny_llama, caplog):
    declare(["torch<2,>=1"])
    with Engine(tiny_llama, **QUICK) as engine:
        [output] = engine.generate("Hello", SamplingParams(max_tokens=3, ignore_eos=True), progress=False)
    assert len(output.outputs[0].token_ids) == 3
    assert "pip install 'torch>=1,<2'" in caplog.text


def test_failure_of_another_cause_keeps_its_kind_and_words(declare, tmp_path):
    declare(["torch<2,>=1"])
    with pytest.raises(NotFound, match=r"no-such-model.*This may be why: torch 2\..*'torch>=1,<2'$"):
        Engine(tmp_path / "no-such-model", **QUICK)


def test_only_what_is_installed_and_outside_its_range_counts(declare):
    ranges = ["vendored>=2.11", "absent>=1", "odd>=1", "old>=2", "web<1; extra == 'openai'"]
    versions = {"vendored": "2.11.0a0+nv26.10", "odd": "nightly", "old": "1.9", "web": "1.0", "tool": "1"}
    declare([*ranges, "tool<1; extra == 'dev'"], **versions)
    assert [each.name for each in find_mismatches()] == ["old"]
    assert [each.name for each in find_mismatches(EXTRAS)] == ["old", "web"]
    assert [bool(finding.remedy) for finding in check_libraries()] == [True, False]


def test_source_tree_that_is_not_installed_has_no_ranges():
    script = "from bulkhead.libraries import find_mismatches; print(find_mismatches())"
    # Without site-packages there is no metadata, and `bulkhead/__init__.py` needs only msgspec.
    paths = f"import sys, msgspec; sys.path[:] = [p for p in sys.path if 'site-packages' not in p]; {script}"
    done = subprocess.run(
        [sys.executable, "-c", paths], cwd=ROOT / "backend", capture_output=True, text=True, timeout=60
    )
    assert done.stdout == "[]\n", done.stderr
