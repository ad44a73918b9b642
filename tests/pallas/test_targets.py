"""Builds the kernels for GPUs that need not be present."""

import importlib.util
import json
import re
from pathlib import Path

import pytest

import jaxspec.pallas
from jaxspec.catalogue import programs
from tests.support import python

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def test_the_catalogue_reaches_every_kernel():
    sources = [path.read_text() for path in Path(jaxspec.pallas.__file__).parent.rglob("*.py")]
    kernels = {
        name
        for text in sources
        for name in re.findall(r"(?:launch|run|fill)\(\s*(?:functools.partial\(\s*)?_(\w+),", text)
    }
    assert kernels - {"add_one"} == {program.name for _, program in programs("sm_90")}


# One process serves every chip, so that the kernels that they share are traced once.
INSPECT = """
import gc, json, sys
from jaxspec.__main__ import main
from jaxspec.catalogue import programs

gc.set_threshold(200_000)
assert main(["doctor", "--compile", *sys.argv[1:]]) == 0
found = {}
for chip in sys.argv[1:]:
    kernels = {program: program.compile(chip) for _, program in programs(chip)}
    (scores,) = [kernel for program, kernel in kernels.items() if program.name == "score_keys"]
    shared = max(kernel.metadata.shared for kernel in kernels.values())
    found[chip] = shared, scores.asm.get("ptx") or scores.asm["amdgcn"]
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def compiled(request):
    calls = [item.callspec.params for item in request.session.items if hasattr(item, "callspec")]
    chips = [params["architecture"] for params in calls if "shared_kib" in params]
    result = python("-c", INSPECT, *chips, JAX_PLATFORMS="cpu")
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "shared_kib", "matrix_instruction"),
    [
        ("sm_75", 64, r"fma\.rn\.f32"),  # Triton has no matrix instructions for it
        ("sm_80", 163, r"mma\.sync.*f16"),
        ("sm_86", 99, r"mma\.sync.*f16"),
        ("sm_89", 99, r"mma\.sync.*e4m3"),
        ("sm_90", 227, r"wgmma.*e4m3"),
        ("sm_100", 227, r"tcgen05\.mma.*f8"),
        ("sm_120", 99, r"mma\.sync.*e4m3"),
        ("gfx90a", 64, r"v_mfma.*f16"),
        ("gfx942", 64, r"v_mfma.*fp8"),
        ("gfx950", 160, r"v_mfma.*(f8f6f4|fp8)"),
    ],
)
def test_every_kernel_compiles_and_fits(compiled, architecture, shared_kib, matrix_instruction):
    shared, assembly = compiled[architecture]
    assert shared <= 1024 * shared_kib
    assert re.search(matrix_instruction, assembly)


ATTENTION = """
import sys, jax, jax.numpy as jnp
from jaxspec import sparse_attention
from jaxspec.pallas.lowering import programs_in
from jaxspec.utils import devices

chip, dtype, width, value_dim = *sys.argv[1:3], *map(int, sys.argv[3:])
def attend():
    q, pool = jnp.zeros((256, 64, width), dtype), jnp.zeros((4096, width), dtype)
    options = {"scale": 1, "value_dim": value_dim, "implementation": "interpret"}
    return sparse_attention(q, pool, jnp.zeros((256, 640), int), **options)
with devices.assume(chip):
    (program,) = programs_in(jax.make_jaxpr(attend)().jaxpr)
print(program.compile(chip).metadata.shared)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "limit_kib", "shape"),
    [
        ("sm_75", 64, "float16 576 512"),
        ("sm_75", 64, "float32 512 512"),
        ("gfx942", 64, "float32 576 512"),
        ("sm_86", 99, "float32 1024 1024"),
        ("sm_90", 227, "bfloat16 2048 2048"),
        ("sm_103", 227, "bfloat16 576 512"),
    ],
)
def test_attention_fits_for_other_rows(architecture, limit_kib, shape):
    result = python("-c", ATTENTION, architecture, *shape.split(), JAX_PLATFORMS="cpu")
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) <= 1024 * limit_kib


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_the_compiler_accepts_what_the_lowering_emits(architecture):
    # Triton's interpreter, which runs these cases elsewhere, checks types less strictly.
    result = python("-m", "tests.pallas.compile_cases", architecture, JAX_PLATFORMS="cpu")
    assert result.returncode == 0, result.stderr


SUMS = """
import json, jax, jax.numpy as jnp
from jaxspec.pallas.lowering import launch, programs_in

def assembly(term):
    def kernel(x, y, out):
        out[...] = jnp.sum(term(x[...], y[...]))
    x = jnp.ones(128)  # a term for each thread
    call = jax.make_jaxpr(lambda x: launch(kernel, x, x, out=x[0], backend="interpret"))(x)
    return next(programs_in(call.jaxpr)).compile("sm_90").asm["sass"]

terms = jnp.multiply, jnp.divide, lambda x, _: x**2, lambda x, y: -(x * y).reshape(4, 32)
print(json.dumps([assembly(term) for term in terms]))
"""


@pytest.mark.slow
def test_every_thread_gets_the_same_sum_of_products():
    result = python("-c", SUMS, JAX_PLATFORMS="cpu")
    assert result.returncode == 0, result.stderr
    for assembly in json.loads(result.stdout):
        # A fused step would add a thread's unrounded term to its neighbour's rounded one.
        exchanges = assembly.partition("SHFL")[2]
        assert "FADD" in exchanges
        assert "FFMA" not in exchanges


@pytest.mark.skipif(not importlib.util.find_spec("jax_triton"), reason="needs jax-triton")
@pytest.mark.parametrize(("platform", "mark"), [("cuda", "sm_90"), ("rocm", "gfx942")])
@pytest.mark.slow
def test_jax_triton_lowers_every_operation_under_jit_and_vmap(platform, mark):
    result = python("-m", "tests.pallas.lower_for_gpu", platform, mark, JAX_PLATFORMS="cpu")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {
        "launches": {
            "sample": 3,
            "verify": 3,
            "verify_probs": 2,
            "fp8.quantize": 1,
            "write_index_keys": 1,
            "top_k_indices": 2,
            "index_top_k": 2,
            "sparse_attention": 2,
            "paged_attention": 2,
            "KV cache": 1,
            "linear": 2,
            "hyper-connections": 2,
            "compressor": 3,
            "gated delta rule": 1,
            "experts": 1,
        },
        "binaries_name_the_chip": True,
        "amd_compiler_is_patched": platform == "rocm",
        "updates_in_place": True,
    }
