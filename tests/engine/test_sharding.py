import json
import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from jaxspec import NGramDrafter, Sampling, generate, models
from tests.checkpoints import FIXTURES, with_mtp
from tests.engine.on_two_hosts import episodes, texts
from tests.support import python


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["triton"], indirect=True)
def test_the_kernels_lower_to_triton_on_a_mesh(implementation):
    def run(mesh, implementation):
        target = models.load(FIXTURES / "llama2", mesh=mesh, implementation=implementation)
        options = {"max_new_tokens": 4, "sampling": Sampling(0.0), "implementation": implementation}
        return generate(jax.random.key(0), target, NGramDrafter(2), [1, 3, 1], **options)

    assert run(jax.make_mesh((1,), ("model",)), implementation) == run(None, "xla")


@pytest.mark.slow
def test_on_four_cpu_devices():
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    result = python("-m", "pytest", "--tb=short", "tests/engine/on_four_devices.py", **devices)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
def test_published_widths_compile_for_eight_devices_and_gather_no_weight():
    # Four layers have every kind that these models have. The whole depth takes five minutes.
    result = python("-m", "benchmarks.eight_devices", "--layers", "4")
    assert result.returncode == 0, result.stderr
    for found, hidden in zip(
        map(json.loads, result.stdout.splitlines()), (6144, 4096), strict=True
    ):
        assert found["argument_bytes"] <= 1.2 * found["checkpoint_bytes"] / 8
        assert found["scratch_bytes"] < found["argument_bytes"] / 2  # so no stack is widened
        # The residual stream of four tokens.
        assert (found["collectives"], found["largest_exchange"]) == (["all-reduce"], 4 * hidden)


@pytest.mark.slow
def test_two_processes_generate_what_one_does(tmp_path):
    folder = with_mtp("deepseek_v32", tmp_path / "model")
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        address = f"127.0.0.1:{vacant.getsockname()[1]}"

    def host(rank):
        devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
        return python("-m", "tests.engine.on_two_hosts", str(folder), address, rank, **devices)

    with ThreadPoolExecutor(2) as pool:
        results, expected = pool.map(host, "01"), [texts(folder, None), episodes(folder, None)]
    for result in results:
        assert result.returncode == 0, result.stderr
        assert json.loads(result.stdout.splitlines()[-1]) == expected
