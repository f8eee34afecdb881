"""The suite runs on JAX's default device: a GPU where there is one, and otherwise the CPU."""

import gc
import os
from pathlib import Path

import exhaustive
import jax
import pytest

os.environ["MPLBACKEND"] = "agg"
# Child processes and notebooks test this checkout too, whether or not it is installed.
paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
# Several processes share one GPU, so none may take most of its memory at the start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Tracing makes many objects, and at the default threshold their collection takes 5% of the time.
gc.set_threshold(50_000)

jax.config.update("jax_num_cpu_devices", 4)
if jax.config.jax_platforms and "cpu" not in jax.config.jax_platforms:
    jax.config.update("jax_platforms", jax.config.jax_platforms + ",cpu")
if jax.default_backend() != "cpu":
    # The tests' own losses would otherwise multiply matrices with ten bits of mantissa.
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    jax.config.update("jax_default_matmul_precision", "highest")


def pytest_report_header():
    return f"jax {jax.__version__} on {jax.devices()[0].device_kind}"


@pytest.hookimpl(tryfirst=True)  # The marks have to be there before `-m` selects by them.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow") and exhaustive.PATTERN.search(item.nodeid):
            item.add_marker(pytest.mark.exhaustive)


@pytest.fixture
def cpu_devices():
    """Four CPU devices, of which the first is the default during this test."""
    devices = jax.devices("cpu")
    with jax.default_device(devices[0]):
        yield devices


@pytest.fixture
def configure():
    """Set JAX options for one test."""
    before = {}

    def set_options(**options):
        for name, value in options.items():
            before.setdefault(name, jax.config.values[name])
            jax.config.update(name, value)

    yield set_options
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.fixture
def x64(configure):
    configure(jax_enable_x64=True)


@pytest.fixture
def optimized(configure):
    """For a test in a `QUICK_COMPILE` module that runs for longer than it compiles."""
    configure(jax_disable_most_optimizations=False)


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles."""
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.clear_event_listeners()


@pytest.fixture(autouse=True, scope="module")
def _compiler(request):
    """Modules that test plumbing, not arithmetic, set `QUICK_COMPILE` to skip LLVM's optimizer."""
    jax.config.update("jax_disable_most_optimizations", hasattr(request.module, "QUICK_COMPILE"))
    yield
    # Thousands of live executables would exhaust the process's memory maps.
    jax.clear_caches()
