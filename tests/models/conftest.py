import functools
import shutil

import pytest

from tests.checkpoints import write_checkpoint
from tests.models.editing import edit_config
from tests.models.quantized import write_quantized
from tests.models.ranks import describe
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


@pytest.fixture(scope="session")
def quantized(tmp_path_factory):
    """Gives the folders of a checkpoint in a quantized format, and of its plain twin."""
    return functools.cache(lambda name: write_quantized(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def config_of(variant, tmp_path):
    """Describes a variant from its config.json alone, with these changes."""

    def described(name, settings=None, /, **changes):
        shutil.copy(variant(name) / "config.json", tmp_path)
        return describe(edit_config(tmp_path, **changes), **settings or {})

    return described
