import gc

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from jaxspec.utils.closures import convert


def test_converting_leaves_no_program_behind():
    def programs_after(count):
        for _ in range(count):
            convert(lambda x: x + 0.5, jnp.zeros(3))
        gc.collect()
        return sum(type(each) is Jaxpr for each in gc.get_objects())

    before = programs_after(1)
    assert programs_after(5) <= before


def test_functions_that_ignore_other_inputs_have_other_code():
    functions, x = (lambda x, _: -x, lambda _, y: -y), jnp.zeros(3)
    assert len({jax.tree.structure(convert(each, x, x)[0]) for each in functions}) == 2
