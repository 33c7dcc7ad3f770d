"""The package as a user installs it, away from the checkout."""

import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from bulkhead.client import Request
from tests.servers import Serve, run_bulkhead

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_wheel(folder):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def commit_sources(folder):
    """The work tree's sources and not its last commit, which is not what the other tests test."""
    for name in ("backend", "kernels"):
        shutil.copytree(ROOT / name, folder / name)
    for path in filter(Path.is_file, ROOT.glob("[!.]*")):
        shutil.copy(path, folder)
    shutil.copy(ROOT / ".gitignore", folder)
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "-m", "Sources")):
        run(*git, *step)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("package", [build_wheel, commit_sources], ids=["wheel", "git"])
def test_installed_package_serves_and_generates(package, tiny_llama, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    # Dependencies are borrowed by path. That runs none of their .pth files, so the checkout stays unseen.
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python, command = home / "bin" / "python", [home / "bin" / "bulkhead"]
    install = (
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--ignore-installed",
        "--no-compile",
    )
    run(python, "-m", "pip", *install, package(tmp_path / "source"), cwd=home)
    where = "import bulkhead, bulkhead_kernels as k; print(bulkhead.__file__, k.__file__)"
    assert run(python, "-c", where, cwd=home).count(str(packages)) == 2

    with Serve(tiny_llama, "--no-standby", "--threads=1", command=command, cwd=home) as serve:
        served = serve.client.generate(Request("Hello", {"temperature": 0, "max_tokens": 9})).text
    flags = ("--max-tokens", "9", "--temperature", "0", "--threads=1")
    done = run_bulkhead("generate", tiny_llama, "Hello", *flags, command=command, cwd=home)
    assert served and (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == f"{served}\n".splitlines()
