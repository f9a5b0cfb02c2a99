import gc
import os

import hypothesis
import jax
import pytest

import expfam_jax as ef

# Compilation is most of the suite's time, and disabling optimizations halves it.
# `XLA_FLAGS= pytest` keeps them enabled.
if "XLA_FLAGS" not in os.environ:
    emitter_flag = " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
    os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1" + emitter_flag
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # workers and subprocesses inherit this
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share any GPU
gc.set_threshold(200_000, 20, 100)  # tracing makes millions of objects, and few cycles
ef.enable_x64()
jax.config.update("jax_num_cpu_devices", 4)  # for the tests of sharding
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--as-accelerator", action="store_true", help="use the GPU code paths on any backend")


def pytest_configure(config):
    if config.getoption("--as-accelerator"):
        jax.default_backend = lambda: "gpu"


@pytest.fixture(scope="session", autouse=True)
def _enable_compilation_cache(tmp_path_factory):
    """Many modules use the same families, so the workers share one cache for this run."""
    directory = tmp_path_factory.getbasetemp()
    directory = directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # if set, that cache persists between runs
        jax.config.update("jax_compilation_cache_dir", str(directory / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)


@pytest.fixture(autouse=True)
def _set_optimization_level(request):
    is_unoptimized = "JAX_DISABLE_MOST_OPTIMIZATIONS" in os.environ
    jax.config.update(
        "jax_disable_most_optimizations", is_unoptimized and "long_running" not in request.keywords
    )
