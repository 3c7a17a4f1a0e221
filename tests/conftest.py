import gc
import os
import signal

import hypothesis
import jax
import pytest

# The suite is nearly all compilation, which these flags make three times as quick.
QUICK_COMPILE = " --xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 10):
    QUICK_COMPILE += " --xla_cpu_use_fusion_emitters=false"
if not os.environ.get("BLOCKEM_TEST_OPTIMISED"):
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + QUICK_COMPILE

os.environ["BLOCKEM_JAX_CACHE"] = "off"  # tests patch the library, which no key could show
os.environ["MPLBACKEND"] = "agg"
# A shell's background jobs ignore Ctrl-C, and its tests would then never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Tracing makes millions of objects, and lowering walks the stack for each operation.
gc.set_threshold(200_000, 20, 20)
jax.config.update("jax_traceback_in_locations_limit", 1)

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    # Compiling is most of the suite's time, and many files need the same programs.
    jax.config.update("jax_compilation_cache_dir", str(config.rootpath / "build" / "jax-cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Each holds memory mappings, and a whole run's worth would exceed the system's limit."""
    yield
    jax.clear_caches()
