"""Kernels at the sizes of real models, in bfloat16, compiled down to machine code."""

import ast
import itertools
import random
import re
from functools import cache, partial
from pathlib import Path

import pytest

import bulkhead_kernels
from tests.kernels.cuda.processes import selected, triton_processes
from tests.kernels.cuda.workloads import CAPABILITIES, WORK
from tests.kernels.cuda.workloads.attention import require_what_the_grids_assume
from tests.kernels.cuda.workloads.experts import experts
from tests.sampled import sample

# Those of 99 kB, as in an L4 or a GeForce card, have tiles of their own for the largest kernels.
BUILDS = [
    (capability, name)
    for capability in (80, 89, 90, 100)
    for name in WORK
    if capability in CAPABILITIES.get(name, (80, 90, 100))
]
BY_DEFAULT = [(90, name) for name in WORK]
BY_DEFAULT += [
    (80, "attention-128"),
    (80, "int8"),
    (80, "int4"),
    (89, "fp8"),
    (100, "fp8"),
    (100, "the-rest"),
]


def warm_up(name, kernels):
    for counts in kernels.warm_up_batches(1024, 256):
        WORK[name](kernels, counts)


def build(capability, name):
    from tests.kernels.cuda.absent_gpu import CHIPS, compile_variants

    return CHIPS[capability].shared_bytes, compile_variants(capability, partial(warm_up, name))


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("triton"))
    with triton_processes(2, TRITON_INTERPRET="0", TRITON_CACHE_DIR=cache) as pool:
        yield pool


@pytest.fixture(scope="module")
def builds(pool, request):
    """Gives a target's result. Those of the chosen tests start at once."""
    start = cache(lambda target: pool.submit(build, *target))
    for target in selected(request, "target"):
        start(target)
    return lambda *target: start(target).result()


def chained_products(ir):
    """The products that accumulate onto another's result, other than through a loop's variable."""
    makers, found = {}, []
    for result, operation, operands in re.findall(r"(%\w+) = ([\w.]+) ([^:\n]*)", ir):
        if operation == "tt.dot" and makers.get(re.findall(r"%[\w#]+", operands)[2]) == "tt.dot":
            found.append(result)
        makers[result] = operation
    return found


@pytest.mark.parametrize("target", sample(BUILDS, BY_DEFAULT), ids=lambda target: "sm_{}-{}".format(*target))
def test_cuda_variants_compile_within_the_limits_of_the_chip_and_avoid_compiler_bugs(builds, target):
    limit, variants = builds(*target)
    assert variants
    for variant in variants:
        assert re.search(rf"\.target sm_{target[0]}a?\b", variant.ptx)
        assert variant.shared_bytes <= limit, variant.name
        assert variant.stack_bytes <= 256, variant.name
        assert not variant.hazards, (variant.name, variant.constants)
        # Blackwell can get such a pair wrong: triton-lang/triton#10821.
        assert not chained_products(variant.ir), (variant.name, variant.constants)
        if "tt.dot" in variant.ir:
            assert re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", variant.ptx), variant.name
        if variant.name == "_fp8_gemm":
            assert re.search(r"e4m3\.e4m3|kind::f8f6f4", variant.ptx)
            # Each step's sum must leave Hopper's short accumulator.
            assert target[0] != 90 or variant.main_loop["FFMA"] >= variant.constants["height"] // 2
        if variant.name in ("_norm", "_quantize"):
            assert "cvt.rz" not in variant.ptx, "it truncates on the way to fp8"
        if target[0] >= 90:
            # It may start before the kernel ahead of it has ended.
            first = re.search(r"griddepcontrol\.wait|ld\.global|st\.global|cp\.async", variant.ptx)
            assert first.group() == "griddepcontrol.wait", variant.name


@pytest.mark.parametrize("target", [(80, "int8"), (80, "int4"), (90, "int8"), (90, "int4")], ids=str)
def test_cuda_packed_weights_reach_the_matrix_instructions_by_wide_loads_alone(builds, target):
    products = [variant for variant in builds(*target)[1] if variant.name == "_gemm"]
    assert len(products) == 3
    for variant in products:
        loop = variant.ptx[variant.ptx.index("cp.async.wait_group") : variant.ptx.rindex("mma")]
        assert "ld.shared.v4.b32" in loop
        assert not re.search(r"st\.shared|stmatrix|shfl", loop), variant.constants
        # Of a thread's 32 registers, the compiler builds from two halves those that hold a word's top field.
        assert variant.main_loop["PRMT"] <= 16


@pytest.mark.parametrize("target", [(80, "attention-128"), (90, "attention-128")], ids=str)
def test_cuda_attention_programs_fit_as_its_grids_assume(builds, target):
    require_what_the_grids_assume(target[0], builds(*target)[1])


def source_nodes(kind):
    for path in Path(bulkhead_kernels.__file__).with_name("cuda").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, kind):
                yield path.name, node


def calls_of_dot():
    for file, node in source_nodes(ast.Call):
        if ast.unparse(node.func) in ("tl.dot", "tl.dot_scaled"):
            yield file, range(node.lineno, node.end_lineno + 1)


def launched_names():
    from tests.kernels.cuda.absent_gpu import kernels_for, variant_keys

    with variant_keys() as keys:
        for name in WORK:
            warm_up(name, kernels_for(90))
    return {name for name, _ in keys}


def test_cuda_workloads_launch_every_kernel_in_the_source():
    # Every launch passes `chained`, which tells a kernel from the functions that it calls.
    kernels = {f.name for _, f in source_nodes(ast.FunctionDef) if "chained" in [a.arg for a in f.args.args]}
    # A process that has compiled a variant would not report its launch.
    with triton_processes(1, TRITON_INTERPRET="0") as pool:
        assert kernels == pool.submit(launched_names).result()


def test_cuda_scan_reaches_every_product_in_the_source(builds):
    ir = "".join(variant.ir for name in WORK for variant in builds(90, name)[1])
    compiled = {
        (file, int(line)) for file, line in re.findall(r'/bulkhead_kernels/cuda/\S*?(\w+\.py)":(\d+)', ir)
    }
    calls = list(calls_of_dot())
    assert len(calls) >= 5
    missed = [
        (file, lines[0]) for file, lines in calls if not any((file, line) in compiled for line in lines)
    ]
    assert not missed, "no workload compiles these for sm_90"


def build_flawed():
    from tests.kernels.cuda import flawed
    from tests.kernels.cuda.absent_gpu import compile_variants

    return compile_variants(90, flawed.launch)


def test_cuda_scan_flags_kernels_that_invite_the_compiler_bugs(pool):
    racing, chained = pool.submit(build_flawed).result()
    assert racing.hazards
    assert not chained_products(racing.ir)
    assert chained_products(chained.ir)


def variants_before_and_after(max_tokens, max_sequences):
    from tests.kernels.cuda.absent_gpu import kernels_for, variant_keys

    def run(batches):
        with variant_keys() as keys:
            for counts in batches:
                for work in (*WORK.values(), partial(experts, encoding="int4", group=128)):
                    work(kernels, counts)
        return keys

    kernels, rng = kernels_for(120), random.Random(0)
    served = [[1] * count for count in range(1, max_sequences + 1, 1 + max_sequences // 20)]
    for tokens in (2, 3, 16, 17, 33, 48, 65, 129, 300, max_tokens):
        cuts = rng.sample(range(1, tokens), rng.randrange(min(tokens, max_sequences)))
        edges = [0, *sorted(cuts), tokens]
        served += [[tokens], [b - a for a, b in itertools.pairwise(edges)]]
    return run(kernels.warm_up_batches(max_tokens, max_sequences)), run(served)


@pytest.mark.parametrize(("max_tokens", "max_sequences"), [(2048, 256), (300, 3)])
def test_cuda_warm_up_leaves_nothing_to_compile(pool, max_tokens, max_sequences):
    warmed, needed = pool.submit(variants_before_and_after, max_tokens, max_sequences).result()
    assert len(needed) > 40
    assert needed <= warmed
