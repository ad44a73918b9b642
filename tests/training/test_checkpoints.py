import re
import shutil

import numpy as np
import pytest

from jaxspec.training.checkpoints import Checkpoints


@pytest.mark.parametrize(
    ("number", "files"), [(2, "_CHECKPOINT_METADATA"), (2, "*/_METADATA"), (1, "**/d/*")]
)
def test_a_truncated_checkpoint_is_named_and_the_others_are_kept(tmp_path, number, files):
    tree, settings = [np.arange(1000.0)], {"seed": 0}
    for each in 1, 2:
        Checkpoints(tmp_path, settings).save(each, tree)
    for path in (damaged := tmp_path / str(number)).glob(files):
        path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(ValueError, match=f"{re.escape(str(damaged))} is truncated.*remove that"):
        Checkpoints(tmp_path, settings).restore(number, tree)
    shutil.rmtree(damaged)
    np.testing.assert_array_equal(Checkpoints(tmp_path, settings).restore(3 - number, tree), tree)
