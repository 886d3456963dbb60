"""Which devices train, and the collectives that make a step independent of their number."""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from specpriv_jax.common.files import cache_dir
from specpriv_jax.engine.backend import compute
from specpriv_jax.engine.backend.slicing import dividing
from specpriv_jax.engine.trees import PyTree
from specpriv_jax.errors import SpecprivError

AXIS = "devices"
_MOST_JOBS = 4  # each holds its own working copy of the data
_thread = threading.local()


def configure_process() -> None:
    """Makes CPU cores devices, which beats one threaded device, and caches compiled steps.

    It must run before JAX's first computation, and leaves the user's own choices alone.
    """
    chosen = "JAX_NUM_CPU_DEVICES" in os.environ or "device_count" in os.getenv("XLA_FLAGS", "")
    if not chosen:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        with contextlib.suppress(RuntimeError):  # JAX has started, and keeps the devices it has
            power_of_two = 1 << ((cores or 1).bit_length() - 1)
            jax.config.update("jax_num_cpu_devices", min(8, power_of_two))
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        with contextlib.suppress(SpecprivError):  # without a private folder, nothing is cached
            jax.config.update("jax_compilation_cache_dir", str(cache_dir("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def describe() -> str:
    """The devices of all processes, in a few words."""
    devices, processes = jax.devices(), jax.process_count()
    names = f"in {processes} processes" if processes > 1 else f"({', '.join(map(str, devices))})"
    return f"{len(devices)} x {devices[0].device_kind} {names}"


def local() -> list[jax.Device]:
    """This process's devices, or inside `side_by_side` this job's one."""
    return getattr(_thread, "devices", None) or jax.local_devices()


def side_by_side(jobs: Sequence[Callable[[], object]]) -> None:
    """Runs independent jobs, each on one device, and raises the first one's error.

    Small networks gain little from sharing a batch, and one job can compile while another runs.
    """
    # A CPU's devices share its cores anyway, and on the same one the jobs share compiled code.
    free = [local()[0] if compute.on_cpu() else device for device in local()]

    def claim() -> None:
        _thread.devices = [free.pop()]

    pool = ThreadPoolExecutor(min(len(free), _MOST_JOBS), initializer=claim)
    try:
        for done in [pool.submit(job) for job in jobs]:
            done.result()
    finally:
        pool.shutdown(cancel_futures=True)


def for_batch(batch_size: int, shared: bool = False) -> tuple[jax.Device, ...]:
    """As many devices as divide the batch evenly: this process's, or if `shared` every one's."""
    groups = [jax.local_devices(p) for p in range(jax.process_count())] if shared else [local()]
    if batch_size % len(groups):
        raise SpecprivError(
            f"A batch_size of {batch_size} does not divide over {len(groups)} processes."
        )
    each = dividing(min(map(len, groups)), batch_size // len(groups))
    return tuple(device for group in groups for device in group[:each])


def replicate(tree: PyTree, used: tuple[jax.Device, ...]) -> PyTree:
    """A copy on each of this process's devices, as `pmap` takes it."""
    own = [device for device in used if device.process_index == jax.process_index()]
    sharding = NamedSharding(Mesh(np.array(own), (AXIS,)), PartitionSpec(AXIS))
    copies = jax.tree.map(lambda x: np.broadcast_to(x, (len(own), *np.shape(x))), tree)
    if own[0].platform == "cpu":  # it may adopt the host's memory, and each will donate its own
        copies = jax.tree.map(lambda x: np.array(x, order="C"), copies)
    return jax.device_put(copies, sharding)


def first_copy(tree: PyTree) -> PyTree:
    """The inverse of `replicate`. It waits for the devices."""
    return jax.tree.map(lambda leaf: np.array(leaf.addressable_data(0))[0], tree)


def count(axis_name: str | None) -> int:
    """How many devices share the batch."""
    return 1 if axis_name is None else lax.axis_size(axis_name)


def mean(tree: PyTree, axis_name: str | None) -> PyTree:
    """The mean over the devices."""
    return tree if axis_name is None else lax.pmean(tree, axis_name)


def gather(x: Array, axis_name: str | None) -> Array:
    """The whole batch, from each device's share."""
    return x if axis_name is None else lax.all_gather(x, axis_name, tiled=True)


def share(x: Array, axis_name: str | None) -> Array:
    """This device's share of the whole batch."""
    if axis_name is None:
        return x
    rows = len(x) // count(axis_name)
    return lax.dynamic_slice_in_dim(x, lax.axis_index(axis_name) * rows, rows)


def draw(
    sampler: Callable[..., Array], key: Array, shape: tuple[int, ...], axis_name: str | None
) -> Array:
    """Random values of local `shape` that depend only on each example's place in the batch."""
    whole = sampler(key, (shape[0] * count(axis_name), *shape[1:]))
    return share(whole, axis_name)
