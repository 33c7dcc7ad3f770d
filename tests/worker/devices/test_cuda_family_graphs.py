"""Each kind of layer in graphs on the simulated device, where a value that a capture froze would show."""

import numpy as np
import pytest

from tests.kernels.cuda.processes import triton_processes
from tests.models.families import MODELS
from tests.sampled import sample
from tests.worker.devices.replayed import steps_of

# The delta rule has test_cuda_recurrent_engine.py.
FAMILIES = [
    "lfm2",
    "nemotron_h-latent-experts",
    "gemma4-edge",
    "gpt_oss",
    "llama4",
    "minimax_m2",
    "glm_moe_dsa",
]


@pytest.fixture(scope="module")
def pool():
    with triton_processes(1, TRITON_INTERPRET="1", PYTHONWARNINGS="ignore::RuntimeWarning") as pool:
        yield pool


@pytest.mark.parametrize("name", sample(FAMILIES, ["lfm2", "gemma4-edge", "gpt_oss", "glm_moe_dsa"]))
def test_cuda_graphs_give_what_the_reference_kernels_give_eagerly(pool, tmp_path, name):
    MODELS[name].write(tmp_path)
    replayed = pool.submit(steps_of, tmp_path, simulated=True)
    eager_kinds, expected = zip(*steps_of(tmp_path, simulated=False), strict=True)
    kinds, found = zip(*replayed.result(), strict=True)
    assert kinds == ("mixed", "mixed", "decode") and not any(eager_kinds)
    np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), 1e-4, 1e-4, equal_nan=False)
