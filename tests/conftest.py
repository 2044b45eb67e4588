import gc
import os
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"
os.environ["MPLBACKEND"] = "Agg"

# The tests run on JAX's default device. These settings are in the environment, so that the
# processes which tests start have them too.
# Each process would otherwise take three quarters of a GPU's memory as it starts.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The oracles need full float32 products. tests/adapters/test_precision.py is about the others.
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
# The tests of meshes need four devices, and take the CPU's even beside an accelerator.
if (platforms := os.environ.get("JAX_PLATFORMS")) and "cpu" not in platforms.split(","):
    os.environ["JAX_PLATFORMS"] = f"{platforms},cpu"

import jax
import pytest
from hypothesis import settings

from tests import quick_code

# The tests compile thousands of small programs and run most of them once, so they ask XLA for code
# that is quick to generate and slow to run. Tests that depend on the code itself are marked
# `optimized`, and `make test` runs them apart. Any XLA_FLAGS, even an empty one, turns this off.
os.environ.setdefault("XLA_FLAGS", " ".join(quick_code.FLAGS))

# Test files, workers and later runs share many programs, which they then compile only once.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent.parent / ".jax_cache"))
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_traceback_in_locations_limit", 0)  # Lowering pytest's deep stacks is slow.
gc.set_threshold(200_000)  # Tracing makes many short-lived objects, so collect less often.

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")  # A plugin may import JAX earlier.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=12)
settings.load_profile("seeded")

# PyTorch is large, so its tests run apart: `--torch` runs them alone, and nothing else runs them.
# They are those with the mark `torch`, and all of these files, which may import it at the top.
NEED_TORCH = [
    Path(__file__).parent / name for name in ("adapters/pytorch", "benchmarks/test_downloaded.py")
]


def pytest_addoption(parser):
    parser.addoption("--torch", action="store_true", help="run only the tests that need PyTorch")


def pytest_ignore_collect(collection_path, config):
    return True if collection_path in NEED_TORCH and not config.getoption("--torch") else None


def pytest_collection_finish():
    gc.freeze()  # What was imported stays, so no collection has to walk it again.


def pytest_collection_modifyitems(config, items):
    def needs_torch(item):
        is_marked = item.get_closest_marker("torch") is not None
        return is_marked or any(map(item.path.is_relative_to, NEED_TORCH))

    wanted = config.getoption("--torch")
    config.hook.pytest_deselected(items=[item for item in items if needs_torch(item) != wanted])
    items[:] = [item for item in items if needs_torch(item) == wanted]


@pytest.fixture
def compiles():
    """A list that grows by one for every XLA compilation."""
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def rank_promotion():
    """For code that is not ours and relies on it."""
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def pretend_platform(monkeypatch):
    """Makes the library plan for another platform. Its networks must be `tracing.untraced`."""

    def pretend(platform):
        monkeypatch.setattr("mcbn_jax._engine.devices.platform_of", lambda mesh: platform)

    return pretend
