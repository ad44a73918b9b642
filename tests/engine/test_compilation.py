import sys

import jax
import pytest

from jaxspec.engine import compilation


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
@pytest.mark.parametrize(("share", "num_traces"), [(1, 1), (0, 2)])
def test_programs_are_dropped_only_when_memory_maps_run_short(monkeypatch, share, num_traces):
    monkeypatch.setattr(compilation, "_SHARE_OF_MAPS", share)
    traces = []
    function = jax.jit(lambda x: traces.append(x.shape) or x + 1)
    for _ in range(2):
        compiler = compilation.Compiler(jax.devices("cpu")[0])
        (program,) = compiler.start({function: lambda: function.trace(1)})
        assert compiler.finish(program)(1) == 2
    assert len(traces) == num_traces
