import functools
import shutil

import pytest

from tests.checkpoints import write_checkpoint
from tests.models.variants import VARIANTS


@pytest.fixture(scope="session")
def variant(tmp_path_factory):
    """Gives the folder of a variant's checkpoint, which tests share and must not change."""

    @functools.cache
    def folder(name):
        family, config = VARIANTS[name]
        return write_checkpoint(tmp_path_factory.mktemp(name), family, **config)

    return folder


@pytest.fixture
def copy_of(variant, tmp_path):
    return lambda name: shutil.copytree(variant(name), tmp_path / name)
