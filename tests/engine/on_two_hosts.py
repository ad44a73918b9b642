"""Run by `test_sharding.py` in two processes, each with two CPU devices. Prints the texts."""

import json
import sys
from unittest import mock

import jax

import jaxspec
from jaxspec import models


def texts(folder, mesh, **options):
    target = models.load(folder, fp8=False, mesh=mesh)
    drafter = models.load_drafter(folder, target, num_drafts=2)
    options |= {"max_new_tokens": [30, 9, 20], "stop_tokens": [], "batch_size": 2}
    results = jaxspec.generate(
        jax.random.key(0), target, drafter, [[1, 3] * 35, [4], [5]], **options
    )
    return [result.tokens for result in results]


def episodes(folder, mesh):
    """Requests arrive late, one is aborted, and the weights change on the way."""
    target = models.load(folder, fp8=False, mesh=mesh)
    engine = jaxspec.Engine(target, batch_size=2, capacity=96, cache_bytes=2**18)

    def add(seed, prompt):
        return engine.add(jax.random.key(seed), prompt, max_new_tokens=9, stop_tokens=[])

    requests = [add(0, [1, 3] * 35), add(1, [4]), add(2, [5])]
    engine.step(0)
    engine.abort(requests.pop(1))
    requests.append(add(3, [1, 3] * 36))
    engine.step(0)
    engine.set_weights(jax.tree.map(lambda x: x + 0, target))
    while engine.busy:
        engine.step()
    return [request.output for request in requests]


if __name__ == "__main__":
    folder, address, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    # Both axes cross the processes.
    devices = [jax.devices()[i] for i in (0, 2, 3, 1)]
    mesh = jax.sharding.Mesh([devices[:2], devices[2:]], ("batch", "model"))
    # Left alone, the hosts would differ on when to look in, and on how many pages there are.
    options = {"stream": lambda *_: None} if rank else {}
    with mock.patch(
        "psutil.virtual_memory",
        return_value=mock.Mock(total=2**34, available=2**33 if rank else 2**18),
    ):
        print(json.dumps([texts(folder, mesh, **options), episodes(folder, mesh)]))
