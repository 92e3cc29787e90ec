"""The same scan on Ray Data. The driver lists the files and keeps the results; workers read and scan."""

import logging
import os
import pickle
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from pixelwall.bulk.scanning import Job, Result, scan_jobs
from pixelwall.core.errors import PixelwallError, UsageError

if TYPE_CHECKING:
    from pixelwall.detectors.detector import Detector

_TASK_BYTES = 64 * 2**20
_WAVE_FILES = 500_000  # A Dataset is listed up front, so a longer scan runs as several.
_RETRIES = 3  # Ray's default is no limit, so a file that kills its worker would hold the scan for ever.


def scan_on_ray(
    jobs: Iterable[Job],
    *,
    detector: Detector,
    address: str | None = None,
    workers: int | None = None,
    device: str | None = None,
    task_files: int = 256,
) -> Iterator[Result]:
    """The results of `scan_jobs`, with files in the order that workers finish them.

    Every node must see the files at the same paths. A task's results count only once it is whole, so one
    that Ray runs again after losing a worker adds nothing twice.
    """
    with _connected(address) as ray:
        resources = ray.cluster_resources()
        on_gpu = device != "cpu" and resources.get("GPU", 0) >= 1
        workers = workers or max(1, int(resources.get("GPU" if on_gpu else "CPU", 1)))
        jobs = iter(jobs)
        for first in jobs:
            wave = chain([first], islice(jobs, _WAVE_FILES))
            # Pickled, because Arrow cannot hold a file name that is not UTF-8.
            tasks = [{"jobs": pickle.dumps(task)} for task in _tasks(wave, task_files)]
            dataset = ray.data.from_items(tasks, override_num_blocks=len(tasks)).map_batches(
                _Worker,
                fn_constructor_args=(detector, device, Path.cwd()),
                batch_size=None,
                compute=ray.data.ActorPoolStrategy(min_size=1, max_size=min(workers, len(tasks))),
                num_cpus=1,
                num_gpus=int(on_gpu),
                max_task_retries=_RETRIES,
            )
            for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for done in map(pickle.loads, batch["results"].to_pylist()):
                    if isinstance(done, PixelwallError):
                        raise done
                    yield from done


def _tasks(jobs: Iterable[Job], most_files: int) -> Iterator[list[Job]]:
    """Many small files to a task, or one large shard."""
    task: list[Job] = []
    size = 0
    for job in jobs:
        task.append(job)
        with suppress(OSError, ValueError):  # The worker will report it.
            size += Path(job.found.path).stat().st_size
        if len(task) >= most_files or size >= _TASK_BYTES:
            yield task
            task, size = [], 0
    if task:
        yield task


class _Worker:
    def __init__(self, detector: Detector, device: str | None, folder: Path) -> None:
        self._detector, self._device = detector, device
        self._firewall: Any = None
        with suppress(OSError):  # Only relative paths need it.
            os.chdir(folder)

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[bytes]]:
        from pixelwall.firewall.standalone import Firewall

        done: list[Result] | PixelwallError
        try:
            # Loaded here, so that a missing model reaches the user as its own one-line error.
            self._firewall = self._firewall or Firewall.load(self._detector, device=self._device)
            done = list(scan_jobs(chain.from_iterable(map(pickle.loads, batch["jobs"])), self._firewall))
        except PixelwallError as error:
            done = error
        return {"results": [pickle.dumps(done)]}


@contextmanager
def _connected(address: str | None) -> Iterator[Any]:
    """The Ray that this process has joined already, else the one at `address`, else a new local one."""
    try:
        import ray.data
    except ImportError as error:
        raise UsageError("scanning on Ray needs an extra: pip install 'pixelwall[ray]'") from error
    if ray.is_initialized():
        yield ray
        return
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address:
            ray.init(address, **quiet)
        else:
            with _keeping_to_this_machine():
                ray.init("local", include_dashboard=False, **quiet)
    except ConnectionError as error:
        raise UsageError(f"cannot reach Ray at {address or 'this machine'}: {error}") from error
    try:
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        ray.data.DataContext.get_current().enable_progress_bars = False
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # Nothing else bounds retries.
        yield ray
    finally:
        ray.shutdown()


@contextmanager
def _keeping_to_this_machine() -> Iterator[None]:
    """Start Ray on loopback, and without its API server.

    By default it takes work from the whole network, and that server queries cloud metadata addresses even
    with usage statistics off. Ray has no public switch for either.
    """
    with (
        patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield
