import os

import pytest

from bulkhead.errors import InvalidArgument
from bulkhead.server import config
from bulkhead.server.control import control_mode
from bulkhead.server.instance_group import assign_gpus
from bulkhead.settings import Settings

ONE, TWO = Settings(model="m"), Settings(model="m", tensor_parallel_size=2)


def gpu_ids(text):
    return {"parameters": {"GPU_DEVICE_IDS": {"string_value": text}}}


def test_kind_gpu_pins_one_rank_and_refuses_several():
    assert assign_gpus(ONE, {}, "GPU", 3).device == "cuda:3"
    with pytest.raises(InvalidArgument, match="KIND_MODEL"):
        assign_gpus(TWO, {}, "GPU", 0)


@pytest.mark.parametrize("kind", ["MODEL", "CPU"])
def test_other_kinds_leave_the_device_to_the_settings(kind):
    assert assign_gpus(TWO, {}, kind, 0) == TWO


def test_gpu_device_ids_name_one_gpu_for_each_rank(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assign_gpus(TWO, gpu_ids("2, 5"), "MODEL", 0)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "2,5"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    assign_gpus(TWO, gpu_ids("2,0"), "MODEL", 0)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "7,4"
    for text in ("0,2", "2", "2,2", "1,-1", "a,b"):
        with pytest.raises(InvalidArgument, match="GPU_DEVICE_IDS"):
            assign_gpus(TWO, gpu_ids(text), "MODEL", 0)


def test_spare_gpus_count_as_gpu_device_ids_do_and_stay_visible(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    settings = Settings(model="m", tensor_parallel_size=2, spare_gpus=(0, 3))
    assert assign_gpus(settings, gpu_ids("2,0"), "MODEL", 0).spare_gpus == (2,)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "6,4,7"


def test_model_that_is_not_decoupled_is_refused():
    with pytest.raises(InvalidArgument, match="decoupled: true"):
        config.check({"max_batch_size": 0})


@pytest.mark.parametrize(
    ("line", "mode"),
    [
        ("--model-repository=explicit", "none"),
        ("--model-control-mode=explicit", "explicit"),
        ("--model-control-mode EXPLICIT --load-model=*", "explicit"),
        ("--model-control explicit --model-config-name=x", "explicit"),
        ("--model-control-mode=explicit --model-control-mode=poll", "poll"),
    ],
)
def test_control_mode_is_read_as_triton_reads_it(line, mode):
    assert control_mode(["tritonserver", *line.split()]) == mode
