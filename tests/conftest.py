import os
from pathlib import Path

import pytest

# Set before torch is imported. Its threads would only spin for each other, while other tests hold the cores.
os.environ["OMP_NUM_THREADS"] = "1"
GATEWAY = Path(__file__).with_name("gateway")
"""Its subfolders use its server too."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a server or an engine run in one process."""
    for item in items:
        shared = item.path.parent if (item.path.parent / "conftest.py").exists() else item.path
        if item.path.is_relative_to(GATEWAY):
            shared = GATEWAY
        item.add_marker(pytest.mark.xdist_group(f"{shared.parent.name}.{shared.stem}"))


@pytest.fixture(scope="session", autouse=True)
def _reports_stay_out_of_the_home_folder(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    from tests.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("tiny-gpt2"), "gpt2")
