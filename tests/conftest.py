import gc
import os
from pathlib import Path

# Several test processes may share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# On a CPU most tests spend their time tracing and compiling, which these shorten by a third.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")

import hypothesis
import jax
import jaxtyping
import pytest

from tests.support import HAS_GPU

MAPS = Path("/proc/self/maps")

gc.set_threshold(200_000, 50, 100)

hypothesis.settings.register_profile(
    "quick",
    max_examples=15,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
)
hypothesis.settings.load_profile("quick")

# Shape annotations are enforced below the layer that checks its own arguments.
jaxtyping.install_import_hook(
    ["jaxspec.core.verify_chain", "jaxspec.core.rng", "jaxspec.models.llama.model"],
    "beartype.beartype",
)

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


@pytest.fixture(params=["xla", "interpret", "triton"])
def implementation(request, monkeypatch):
    """Without a GPU, "triton" runs the emitted source in Triton's interpreter."""
    if request.param == "triton" and not HAS_GPU:
        pytest.importorskip("triton")
        from tests import triton_emulator

        monkeypatch.setattr("jaxspec.dispatch.triton_problem", lambda: None)
        monkeypatch.setattr(
            "jaxspec.pallas.lowering.launcher.run_program", triton_emulator.run_program
        )
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        # "triton" runs the same cases on the same kernels.
        is_repeat = parameters.get("implementation") == "interpret"
        is_repeat &= "every_implementation" not in item.name
        if item.get_closest_marker("slow_repeats"):
            is_repeat |= item.function in seen
            seen.add(item.function)
        if is_repeat or item.get_closest_marker("hub"):
            item.add_marker("slow")
    # Each file goes to one worker, so the longest start first.
    longest = "test_targets", "test_chain", "test_reference", "test_batching", "test_sharding"
    longest += "test_notebooks", "test_model"
    items.sort(key=lambda item: (*longest, item.path.stem).index(item.path.stem))


@pytest.fixture(autouse=True)
def free_compiled_code():
    # Each compiled kernel takes memory maps, of which Linux allows 65,530, and then XLA crashes.
    # One file of tests can take 40,000, so this looks before every test.
    if MAPS.exists() and MAPS.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()


def pytest_runtest_setup(item):
    tiny = not (HAS_GPU or item.get_closest_marker("hub") or item.get_closest_marker("optimised"))
    jax.config.update("jax_disable_most_optimizations", tiny)
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
