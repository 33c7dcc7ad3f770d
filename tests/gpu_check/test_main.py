import os
import re
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest

from bulkhead.gpu_check import packages, plan
from bulkhead.gpu_check.real_sizes import CASES
from bulkhead.gpu_check.variants import VARIANTS

ROOT = Path(__file__).parents[2]


def test_cuda_check_without_a_gpu_says_so_in_one_line():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "bulkhead.gpu_check"]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert (ended.returncode, ended.stdout, ended.stderr.count("\n")) == (2, "", 1)
    assert "without CUDA" in ended.stderr or "too few GPUs" in ended.stderr


@pytest.mark.parametrize(
    "missing",
    [["llguidance", "msgspec"], ["torch"], [*packages.REQUIRED, "transformers"]],
    ids=["two", "torch", "all"],
)
def test_cuda_check_names_every_missing_package_in_one_line(missing, tmp_path):
    for name in {*packages.REQUIRED, "transformers"} - set(missing):
        module = packages.MODULES.get(name, name)
        (tmp_path / module).symlink_to(Path(find_spec(module).origin).parent)
    (tmp_path / missing[0]).mkdir()  # What an uninstall leaves behind is not the package.
    path = os.pathsep.join(map(str, [ROOT / "backend", ROOT / "kernels", tmp_path]))
    command = [sys.executable, "-S", "-m", "bulkhead.gpu_check"]
    ended = subprocess.run(command, env={"PYTHONPATH": path}, capture_output=True, text=True, timeout=200)
    assert (ended.returncode, ended.stdout, ended.stderr.count("\n")) == (2, "", 1), ended.stderr
    assert ended.stderr.endswith(f"pip install {' '.join(missing)}\n")


def test_cuda_check_can_do_without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    line, fatal = packages.missing_packages()
    assert line.endswith("pip install transformers") and not fatal


def test_cuda_check_looks_for_every_declared_dependency():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {re.match(r"\w+", each)[0] for each in declared} | {"triton"} == set(packages.REQUIRED)


def test_cuda_check_has_a_job_for_every_variant_and_every_real_size():
    def arguments(function, index):
        return {job.arguments[index] for job in plan.checks(False) if job.function.endswith(function)}

    assert arguments("check_model", 0) == set(VARIANTS)
    assert arguments("check_real_sizes", 1) == set(CASES)
