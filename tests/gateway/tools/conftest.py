import functools

import pytest

from bulkhead.engine.inputs.sandbox import Sandbox
from tests.chat_shapes import SHAPES, ShapedModel


@pytest.fixture(scope="session")
def shaped(tmp_path_factory):
    """Gives the model for a shape's name, or for a template."""
    sandbox = Sandbox()

    @functools.cache
    def model(shape, special=True, **options):
        template = SHAPES[shape].template if shape in SHAPES else shape
        return ShapedModel(tmp_path_factory.mktemp("shape"), sandbox, template, special, **options)

    yield model
    sandbox.close()
