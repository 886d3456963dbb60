import importlib.metadata
import os
import shutil
import tempfile

_SCRATCH = tempfile.mkdtemp(prefix="specpriv-tests-")
# Set before JAX starts, and inherited by the commands that tests run.
os.environ.update(
    JAX_DEFAULT_MATMUL_PRECISION="highest",  # tolerances assume true float32
    XLA_PYTHON_CLIENT_PREALLOCATE="false",  # workers and their commands share a GPU
    JAX_NUM_CPU_DEVICES="1",  # tests of several devices start their own processes
    JAX_DISABLE_MOST_OPTIMIZATIONS="1",  # compiling takes longer than running these small models
    JAX_NUMPY_RANK_PROMOTION="raise",
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.1",
    SPECPRIV_TOKEN="",
    SPECPRIV_CACHE=f"{_SCRATCH}/cache",
    SPECPRIV_MIRROR=f"file://{_SCRATCH}/no-mirror",
    XDG_STATE_HOME=f"{_SCRATCH}/state",
    TFDS_DATA_DIR=f"{_SCRATCH}/tfds",
)
if os.environ.setdefault("JAX_PLATFORMS", "cpu") != "cpu":
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")  # for exact resuming
elif importlib.metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on an unknown flag
    # XLA's older code generator compiles in half the time.
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{_SCRATCH}/compiled")
if (worker := os.getenv("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    # JAX processes that share cores slow each other badly.
    cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: workers] or cores)

import hypothesis  # noqa: E402
import pytest  # noqa: E402
from support import TINY, shorten_attackers  # noqa: E402

import specpriv_jax  # noqa: E402

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_unconfigure():
    shutil.rmtree(_SCRATCH, ignore_errors=True)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A small finished run. Tests that change a run take `run_copy` instead."""
    return specpriv_jax.train(TINY, tmp_path_factory.mktemp("trained") / "run").path


@pytest.fixture
def run_copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture(scope="module")
def brief_attackers():
    with pytest.MonkeyPatch.context() as patch:
        shorten_attackers(patch)
        yield
