"""The device's decisions, on a made-up GPU."""

import os
import re

import pytest
import torch

from bulkhead.errors import Unavailable, Unsupported
from bulkhead.ipc.messages import RankInfo
from bulkhead.settings import Settings
from bulkhead.worker.cache_sizing import RankRoom, size_caches
from bulkhead.worker.devices import open_device
from bulkhead.worker.devices.base import Region
from bulkhead.worker.devices.cuda import CudaDevice
from bulkhead.worker.devices.cuda_driver import DriverError
from bulkhead.worker.devices.cuda_placement import check_spares, choose_gpu, configure_nccl

GIB = 1 << 30
CONTEXT, LIBRARIES, PEAK = GIB // 2, GIB // 4, 2 * GIB


class MadeUpGpu:
    device = torch.device("meta")
    label = "GPU 0 (made up)"

    def __init__(self, others=0, refusal=None, exclusive=False):
        self.used, self.refusal, self.faulted = others, refusal, False
        self.exclusive = lambda: exclusive

    def open(self, dtype):
        self.used += CONTEXT
        return dtype, lambda tokens, sequences: [[tokens, sequences]]

    def capacity(self):
        return 80 * GIB

    def free(self):
        return self.capacity() - self.used

    def peak(self, work):
        work()
        self.used += LIBRARIES
        return PEAK

    def create(self, size):
        if self.refusal:
            raise self.refusal
        self.used += size
        return Region(torch.empty(size, dtype=torch.uint8, device=self.device), 9)

    def broken(self):
        return self.faulted


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    ours = ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(
        os, "environ", {name: value for name, value in os.environ.items() if name not in ours}
    )


def device_on(gpu, **settings):
    return CudaDevice(Settings(model="m", **settings), RankInfo(0, 1, 0, 1), gpu)


def load(gpu, weights=16 * GIB, profile_run=lambda: None, **settings):
    device = device_on(gpu, **settings)
    device.kernels("bfloat16")
    device.check_room(weights)
    region = device.create(weights, "weights")
    gpu.used += weights if region.descriptor is None else 0
    return device, region, device.kv_room(profile_run)[1]


def test_cuda_cache_leaves_the_standby_as_much_room_as_the_rank_within_the_share():
    alone, protected = load(MadeUpGpu(), standby=False)[2], load(MadeUpGpu())[2]
    each = alone - protected
    assert CONTEXT + LIBRARIES + PEAK < each < CONTEXT + LIBRARIES + PEAK + GIB
    assert 16 * GIB + 2 * each + protected == 72 * GIB
    assert load(MadeUpGpu(), max_restarts=0)[2] == alone


def test_cuda_two_models_with_under_half_each_get_nearly_the_same_cache():
    gpu = MadeUpGpu()
    first = load(gpu, gpu_memory_utilization=0.45)[2]
    gpu.used = 36 * GIB
    device, _, second = load(gpu, gpu_memory_utilization=0.45)
    assert first - GIB <= second <= first
    assert not device.notes


def test_cuda_cache_shrinks_to_what_is_free_and_says_so():
    gpu = MadeUpGpu(others=40 * GIB)
    device, _, room = load(gpu)
    assert 0 < room < gpu.free() - 2 * PEAK - CONTEXT - LIBRARIES
    assert ["KV cache is smaller" in note for note in device.notes] == [True]


def test_cuda_number_of_blocks_overrides_the_share():
    assert load(MadeUpGpu(), gpu_memory_utilization=0.25, num_kv_blocks=9)[2] > 50 * GIB


def test_cuda_recurrent_states_keep_to_the_share_beside_a_chosen_number_of_blocks():
    device = device_on(MadeUpGpu(), gpu_memory_utilization=0.45, num_kv_blocks=9)
    device.kernels("bfloat16")
    device.create(16 * GIB, "weights")
    room = RankRoom(*device.kv_room(lambda: None), device.usual_state_bytes, 1 << 20, 150 << 20)
    slots = size_caches(device.settings, [room], 4096, lambda length: length // 16, "").slots
    assert GIB < slots * room.slot_bytes < load(MadeUpGpu(), gpu_memory_utilization=0.45)[2]


def run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("gpu", "arguments", "words"),
    [
        ({}, {"weights": 75 * GIB}, "take 75.0 GiB.*72.0 GiB \\(0.9 of 80.0 GiB\\); raise gpu_memory_util"),
        ({"others": 70 * GIB}, {}, "take 16.0 GiB.*has 9.5 GiB for it; free some"),
        ({}, {"gpu_memory_utilization": 0.25}, "and its standby.*20.0 GiB.*set standby to false"),
        ({}, {"profile_run": run_out_of_memory}, "largest step.*lower max_num_batched_tokens"),
        ({"refusal": DriverError("full", out_of_memory=True)}, {}, "16.0 GiB is needed for the weights"),
    ],
)
def test_cuda_load_with_too_little_memory_is_refused_with_the_numbers(gpu, arguments, words):
    with pytest.raises(Unavailable, match=f"too little GPU memory: .*{words}"):
        load(MadeUpGpu(**gpu), **arguments)


@pytest.mark.parametrize("gpu", [{"refusal": DriverError("cuMemCreate gave 801")}, {"exclusive": True}])
def test_cuda_memory_that_cannot_be_shared_is_private_and_takes_one_line(gpu):
    device, weights, room = load(MadeUpGpu(**gpu))
    assert weights.descriptor is device.create(GIB, "kv").descriptor is None
    assert len(device.notes) == 1
    assert re.search("cannot share memory.*no standbys", device.notes[0])
    assert room == load(MadeUpGpu(), standby=False)[2]


def test_cuda_float32_checkpoint_runs_in_bfloat16_unless_asked():
    assert device_on(MadeUpGpu()).kernels("float32") == torch.bfloat16
    assert device_on(MadeUpGpu()).kernels("float16") == torch.float16
    assert device_on(MadeUpGpu(), dtype="float32").kernels("float32") == torch.float32


def test_cuda_warm_up_fills_a_step_even_if_no_one_sequence_can():
    device = load(MadeUpGpu())[0]
    assert device.warm_up_batches(512, 256) == [[8192, 256]]
    assert device.warm_up_batches(512, 3) == [[1536, 3]]


@pytest.mark.parametrize("sequences", [1, 3, 100, 256, 512, 4096])
def test_cuda_graphs_cover_every_batch_with_little_padding(sequences):
    sizes = device_on(MadeUpGpu()).graph_sizes(sequences)
    assert sizes[-1] == min(sequences, 512)
    for batch in range(1, sizes[-1] + 1):
        assert next(size for size in sizes if size >= batch) <= max(batch + 7, 1.25 * batch)
    assert device_on(MadeUpGpu(), enforce_eager=True).graph_sizes(sequences) == []


@pytest.mark.parametrize("tokens", [2, 7, 100, 512, 1000, 8192])
def test_cuda_mixed_graphs_cover_every_step_of_up_to_1024_tokens_with_little_padding(tokens):
    sizes = device_on(MadeUpGpu()).mixed_graph_sizes(tokens)
    assert sizes[-1] == min(tokens, 1024) and len(sizes) < 32
    for step in range(2, sizes[-1] + 1):
        assert next(size for size in sizes if size >= step) <= max(step + 31, 1.125 * step)
    assert device_on(MadeUpGpu(), enforce_eager=True).mixed_graph_sizes(tokens) == []


def test_cuda_cache_leaves_rank_and_standby_room_for_their_graphs():
    def room(sizes, **settings):
        device = device_on(MadeUpGpu(), **settings)
        device.kernels("bfloat16")
        return device.kv_room(lambda: sizes and device.reserve_for_graphs(sizes, 32, lambda: None))[0]

    assert room(0) - 2 * PEAK > room(1) > room(50) > room(50, enable_lora=True)


@pytest.mark.parametrize(
    ("message", "spoils"),
    [
        ("CUDA error: an illegal memory access was encountered", True),
        ("Triton Error [CUDA]: device-side assert triggered", True),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling cublasGemmEx", True),
        ("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling cublasLtMatmulAlgoGetHeuristic", False),
        ("CUDA error: CUBLAS_STATUS_INVALID_VALUE when calling cublasLtMatmul", False),
        ("CUDA error: out of memory", False),
        ("CUDA out of memory. Tried to allocate 2.00 GiB", False),
        ("NCCL error: remote process exited or there was a network error", False),
    ],
)
def test_cuda_device_errors_are_told_from_others(message, spoils):
    gpu = MadeUpGpu()
    assert device_on(gpu).spoils_memory(RuntimeError(message)) == spoils
    gpu.faulted = True
    assert device_on(gpu).spoils_memory(RuntimeError(message))


def test_cuda_ranks_of_a_host_take_consecutive_gpus():
    assert [choose_gpu("cuda:2", RankInfo(4 + local, 8, local, 2), 4) for local in (0, 1)] == [2, 3]
    assert choose_gpu("auto", RankInfo(0, 1, 0, 1), 1) == 0
    assert choose_gpu("cuda:2", RankInfo(1, 2, 1, 2, gpus=("2", "4")), 2) == 1


def test_cuda_spare_that_does_not_exist_is_refused():
    check_spares((3,), 4)
    with pytest.raises(Unavailable, match="spare_gpus has 4, and this host shows 4 GPUs"):
        check_spares((3, 4), 4)


@pytest.mark.parametrize(
    ("device", "ranks", "visible", "words"),
    [
        (
            "cuda",
            1,
            0,
            "needs a GPU, and this host shows 0 under CUDA_VISIBLE_DEVICES='5,6'; check the driver",
        ),
        ("auto", 4, 2, "needs 4 GPUs, and this host shows 2 .*lower tensor_parallel_size"),
        ("cuda:1", 2, 2, "needs 2 GPUs from cuda:1 on.*set device to cuda:0"),
    ],
)
def test_cuda_too_few_gpus_are_refused_with_the_numbers(device, ranks, visible, words):
    os.environ["CUDA_VISIBLE_DEVICES"] = "5,6"
    with pytest.raises(Unavailable, match=words):
        choose_gpu(device, RankInfo(0, ranks, 0, ranks), visible)


def test_cuda_is_refused_by_a_torch_built_without_it(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(Unsupported, match="built without CUDA"):
        open_device(Settings(model="m", device="cuda"), RankInfo(0, 1, 0, 1))


def test_cuda_nccl_keeps_the_users_settings_but_those_that_blind_its_watchdog():
    environment = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_DUMP_ON_TIMEOUT": "1"}
    configure_nccl(environment)
    assert environment["TORCH_NCCL_BLOCKING_WAIT"] == "0"
    assert environment["TORCH_NCCL_DUMP_ON_TIMEOUT"] == "1"
    assert 4 * int(environment["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"]) < 1000
