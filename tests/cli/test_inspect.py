import json
import shutil

import pytest
import torch

from bulkhead.cli.main import main
from bulkhead.models.footprint import matrix_bytes
from bulkhead_kernels.operands import WeightSpec

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
    "torch_dtype": "bfloat16",
}


@pytest.fixture
def inspect(tmp_path, capsys):
    def run(*flags, **changes):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | changes))
        status, printed = main(["inspect", str(tmp_path), *flags]), capsys.readouterr()
        return status, json.loads(printed.out) if "--json" in flags else printed.out + printed.err

    return run


def test_sizes_follow_from_the_configuration_alone(inspect):
    status, report = inspect("--json")
    assert (status, report["implementation"], report["state_bytes_per_sequence"]) == (0, "native", 0)
    # The published number of parameters. Norms are kept in float32.
    assert report["weight_bytes"] == 2 * (70_553_706_496 + 161 * 8192)
    assert report["cache_bytes_per_token"] == 80 * 2 * 8 * 128 * 2


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ([], (4, 1)),
        (["--gpu-size", "192GB"], (1, 1)),
        (["--gpu-size", "192GB", "--max-model-len", "128K"], (2, 1)),
        (["--gpu-size", "141", "--quantization", "fp8"], (1, 1)),
        (["--gpu-size", "16"], (8, 2)),
        (["--gpu-size", "2"], (None, None)),
    ],
)
def test_the_fewest_gpus_follow_their_size_and_the_settings(inspect, flags, sizes):
    _, report = inspect("--json", *flags)
    assert (report["tensor_parallel_size"], report["pipeline_parallel_size"]) == sizes


def test_a_draft_model_counts_toward_the_sizes_and_rules_out_a_pipeline(inspect, tmp_path):
    itself = ("--speculative-config", json.dumps({"method": "draft_model", "model": str(tmp_path)}))
    alone, drafted = inspect("--json")[1], inspect("--json", "--gpu-size", "24", *itself)[1]
    for key in ("weight_bytes", "cache_bytes_per_token"):
        assert drafted[key] == 2 * alone[key]
    assert drafted["gpus"] is None
    assert "does not work in a pipeline" in inspect("--pipeline-parallel-size", "2", *itself)[1]


def test_a_draft_model_with_other_token_ids_is_refused(tiny_llama, tmp_path, capsys):
    draft = shutil.copytree(tiny_llama, tmp_path / "draft")
    command = ["inspect", str(tiny_llama), "--speculative-config", json.dumps({"model": str(draft)})]
    assert main(command) == 0
    path = draft / "tokenizer.json"
    path.write_text(path.read_text().replace('"a":', '"aa":'))
    assert main(command) == 1
    assert "has other token ids: 64 is 'aa' there" in capsys.readouterr().err


def test_a_window_bounds_a_sequences_cache(inspect):
    _, report = inspect("--json", "--kv-cache-dtype", "fp8", model_type="mistral", sliding_window=4096)
    assert report["cache_bytes_per_sequence"] == 4096 * report["cache_bytes_per_token"] == 4096 * 80 * 2048


def test_windows_count_toward_the_fewest_gpus(inspect):
    flags = ["--json", "--gpu-size", "192GB", "--max-model-len", "128K"]
    assert inspect(*flags, model_type="mistral", sliding_window=4096)[1]["gpus"] == 1


def test_a_quantized_checkpoint_that_names_no_type_is_not_computed_in_float32(inspect):
    assert inspect("--json", torch_dtype=None)[1]["dtype"] == "float32"
    _, report = inspect("--json", torch_dtype=None, quantization_config={"quant_method": "fp8"})
    assert report["dtype"] == "bfloat16"


def test_the_text_gives_the_flags_to_serve_with(inspect):
    assert "4 for the model and a sequence of 32,768 tokens: --tensor-parallel-size 4\n" in inspect()[1]


def test_a_model_of_the_fallback_is_sized_for_its_one_rank(inspect):
    helium = {"model_type": "helium", "num_hidden_layers": 2}
    status, report = inspect("--json", **helium)
    assert (status, report["implementation"], report["gpus"]) == (0, "transformers", 1)
    native = inspect("--json", num_hidden_layers=2)[1]
    assert report["weight_bytes"] == pytest.approx(native["weight_bytes"], rel=1e-4)
    assert report["cache_bytes_per_token"] == native["cache_bytes_per_token"]
    assert "the fallback cannot use several" in inspect("--gpu-size", "8", **helium)[1]


def test_a_model_that_is_not_served_gets_status_1_and_the_reason(inspect):
    status, report = inspect("--json", model_type="unheard_of")
    assert (status, report["implementation"]) == (1, None)
    assert "unheard_of" in report["reason"]
    assert inspect(model_type="unheard_of") == (1, f"bulkhead inspect: {report['reason']}\n")


@pytest.mark.parametrize(
    ("encoding", "group"),
    [("bfloat16", 0), ("int8", 0), ("fp8", 128), ("int4", 32), ("mxfp4", 32), ("nvfp4", 16)],
)
def test_a_matrix_is_counted_as_the_cuda_kernels_lay_it_out(encoding, group):
    from bulkhead_kernels.cuda.weights import lay_out

    spec, tensors = WeightSpec(1024, 4096, encoding, group, 3), []

    def allocate(shape, dtype):
        tensors.append(torch.empty(shape, dtype=dtype, device="meta"))
        return tensors[-1]

    lay_out(spec, allocate)
    assert matrix_bytes(spec) == pytest.approx(sum(tensor.nbytes for tensor in tensors), rel=0.005)
