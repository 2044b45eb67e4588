import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax.training.train_state import TrainState

import mcbn_jax as mcbn
from tests.helpers import close, problem, python, same
from tests.storage.conftest import NOISE


def test_stats_sit_in_an_orbax_checkpoint(tmp_path):
    net, params, stats, x, _ = problem()
    state = TrainState.create(apply_fn=None, params=params, tx=optax.adam(1e-3))
    tree = {"state": state, "stats": stats, "noise": NOISE}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", tree)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", jax.tree.map(jax.numpy.zeros_like, tree))
    prediction = mcbn.predict(
        net, restored["state"].params, restored["stats"], x, restored["noise"]
    )
    same(prediction, mcbn.predict(*problem().args, NOISE))


@pytest.mark.subprocess
def test_an_exported_predict_runs_without_this_package(tmp_path):
    net, params, stats, x, _ = problem()

    def serve(x):
        return mcbn.predict(net, params, stats, x, NOISE, tile=(4, 3)).std

    (tmp_path / "model").write_bytes(jax.export.export(jax.jit(serve))(x).serialize())
    np.save(tmp_path / "x.npy", x)
    program = (
        "import sys; sys.modules['mcbn_jax'] = sys.modules['flax'] = None\n"
        "import jax, numpy as np\n"
        "serve = jax.export.deserialize(bytearray(open('model', 'rb').read()))\n"
        "np.save('std.npy', serve.call(np.load('x.npy')))"
    )
    python("-c", program, cwd=tmp_path)
    close(np.load(tmp_path / "std.npy"), serve(x), 1e-6)
