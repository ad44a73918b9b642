from tests.support import python

SCRIPT = """
import os, pathlib, warnings
import jax
from jaxspec.commands.compilation_cache import keep_compiled_programs

jax.config.update("jax_compilation_cache_dir", None)
keep_compiled_programs()
def run():
    jax.clear_caches()
    assert jax.jit(lambda x: x + 1)(1) == 2

run()
(entry,) = pathlib.Path(os.environ["XDG_CACHE_HOME"], "jaxspec").glob("*lambda*-cache")
for size in 100, 100, 0:
    entry.write_bytes(entry.read_bytes()[:size])
    run()
    assert entry.stat().st_size > size
warnings.warn("another matter")
"""


def test_a_truncated_entry_is_replaced_in_silence(tmp_path):
    result = python("-c", SCRIPT, XDG_CACHE_HOME=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert ("compilation cache" in result.stderr, "another matter" in result.stderr) == (
        False,
        True,
    )
