import os

import jax
import pytest
from hypothesis import settings

os.environ["MPLBACKEND"] = "agg"
jax.config.update("jax_num_cpu_devices", 4)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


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
