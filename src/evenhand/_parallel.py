"""Independent jobs on this machine's cores or on a Dask cluster, and their progress bar."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from evenhand._errors import InputError

Shared = TypeVar("Shared")
Item = TypeVar("Item")
Output = TypeVar("Output")
# Dask is optional, and its clients and futures are mostly untyped.
_DaskObject = Any

# In a row, with no job finished between them. More means that the jobs kill the workers.
_MAX_RETRIES = 3
T = TypeVar("T")

_DELAY_SECONDS = 1.0
_is_tracking = ContextVar("tracking", default=False)


def _create_pool() -> ThreadPoolExecutor:
    from joblib import effective_n_jobs

    return ThreadPoolExecutor(effective_n_jobs(_cores.get()))


_pool: ContextVar[Callable[[], ThreadPoolExecutor]] = ContextVar("pool", default=_create_pool)
_cores: ContextVar[int] = ContextVar("cores", default=-1)
_client: ContextVar[_DaskObject] = ContextVar("client", default=None)
_is_inside_job = ContextVar("inside_job", default=False)


class ScatteredOnce:
    """Marks large data that never changes, so a cluster can keep it between sets of jobs."""


_scattered: WeakKeyDictionary[ScatteredOnce, _DaskObject] = WeakKeyDictionary()


@contextmanager
def use_workers(jobs: int | None, scheduler: str | None = None) -> Iterator[None]:
    """Within the block, `run_jobs` uses `jobs` cores (None for all), or the cluster."""
    # The block keeps its threads, since the memory that one has freed is of no use to a new one.
    cores, pool = _cores.set(-1 if jobs is None else jobs), _pool.set(cache(_create_pool))
    try:
        with _connect(scheduler) if scheduler else nullcontext(), limit_blas_threads():
            yield
    finally:
        _cores.reset(cores)
        _pool.reset(pool)


def run_jobs(
    job: Callable[[Shared, Item], Output],
    shared: Shared,
    items: Sequence[Item],
    label: str | None = None,
) -> Iterator[Output]:
    """Yield `job(shared, item)` for each item, in order, with a progress bar if labelled.

    Jobs run on threads, so their work should lie in libraries that release the interpreter
    lock. On a cluster, `shared` is sent once.
    """
    outputs: Iterator[Output]
    if _is_inside_job.get():
        return (job(shared, item) for item in items)
    if (client := _get_active_client()) is not None:
        outputs = _run_on_cluster(client, job, shared, items)
    elif len(items) < 2 or _cores.get() == 1:
        outputs = (_run_job(job, shared, item) for item in items)
    else:
        outputs = _run_on_threads(job, shared, items)
    return track_progress(outputs, label, len(items))


def map_on_threads(function: Callable[[Item], Output], items: Sequence[Item]) -> Iterator[Output]:
    """Like `run_jobs`, for work on data that is not worth sending to a cluster."""
    if _is_inside_job.get() or len(items) < 2 or _cores.get() == 1:
        return map(function, items)
    return _run_on_threads(lambda _, item: function(item), None, items)


@contextmanager
def run_in_background(function: Callable[[], Output]) -> Iterator[Callable[[], Output]]:
    """Start `function` on another thread if `jobs` allows. Yield what waits for its result."""
    if _is_inside_job.get() or _cores.get() == 1:
        yield function
        return
    pool, context = ThreadPoolExecutor(1), copy_context()
    # Its jobs must not queue behind the block's.
    context.run(_pool.set, cache(_create_pool))
    try:
        yield pool.submit(context.run, run_without_progress, function).result
    finally:
        pool.shutdown(wait=False)


def _run_job(job: Callable[[Shared, Item], Output], shared: Shared, item: Item) -> Output:
    token = _is_inside_job.set(True)
    try:
        return job(shared, item)
    finally:
        _is_inside_job.reset(token)


def _run_on_threads(
    job: Callable[[Shared, Item], Output], shared: Shared, items: Sequence[Item]
) -> Iterator[Output]:
    pool = _pool.get()()
    futures = deque(pool.submit(_run_job, job, shared, item) for item in items)
    try:
        while futures:
            yield futures[0].result()
            futures.popleft()
    finally:
        # After an error or Ctrl-C, wait for the running jobs only.
        wait([future for future in futures if not future.cancel()])


def _run_on_cluster(
    client: _DaskObject,
    job: Callable[[Shared, Item], Output],
    shared: Shared,
    items: Sequence[Item],
) -> Iterator[Output]:
    """Dask reruns a lost worker's jobs, but cancels them if it held the only copy of their data.

    That is usual, since Dask drops spare copies within seconds. The data is then sent again.
    """
    from distributed.comm.core import CommClosedError

    done_count = retry_count = 0
    while done_count < len(items):
        try:
            for output in _submit_jobs(
                client, job, shared, items[done_count:], resend=retry_count > 0
            ):
                done_count, retry_count = done_count + 1, 0
                yield output
        except (CancelledError, CommClosedError):
            retry_count += 1
            if retry_count > _MAX_RETRIES or client.status != "running":
                raise


def _submit_jobs(
    client: _DaskObject,
    job: Callable[[Shared, Item], Output],
    shared: Shared,
    items: Sequence[Item],
    resend: bool,
) -> Iterator[Output]:
    is_tuple = type(shared) is tuple
    contents: Any = shared if is_tuple else [shared]
    parts = [_scatter(client, content, resend) for content in contents]
    futures = deque(
        client.submit(_run_remote, job, _Opaque(item), is_tuple, *parts, pure=False)
        for item in items
    )
    try:
        while futures:
            # Dropping each future frees its result on the worker.
            yield futures.popleft().result().content
    finally:
        client.cancel(list(futures))


def _scatter(client: _DaskObject, content: object, resend: bool) -> _DaskObject:
    """Return a future of `content` on one worker, from which the others fetch it.

    Dask's broadcast would retry for ever on a worker that dies meanwhile.
    """
    sent = _scattered.get(content) if isinstance(content, ScatteredOnce) and not resend else None
    if sent is None or sent.client is not client or sent.status != "finished":
        try:
            [sent] = client.scatter([_Opaque(content)], hash=False)
        except OSError as error:
            raise CancelledError(f"The data did not reach a worker: {error}") from error
        if isinstance(content, ScatteredOnce):
            _scattered[content] = sent
    return sent


class _Opaque:
    """Keeps Dask from reading a list as a task graph, or making a named tuple a plain one."""

    def __init__(self, content: Any) -> None:
        self.content = content


def _run_remote(
    job: Callable[[Any, Any], Output], item: _Opaque, is_tuple: bool, *parts: _Opaque
) -> _Opaque:
    shared = tuple(part.content for part in parts) if is_tuple else parts[0].content
    with limit_blas_threads():
        return _Opaque(_run_job(job, shared, item.content))


def limit_blas_threads() -> AbstractContextManager[object]:
    """Limit BLAS to one thread, which is faster beside jobs and keeps sums reproducible."""
    limits: AbstractContextManager[object] = _find_blas_pools("scipy.linalg" in sys.modules).limit(
        limits=1
    )
    return limits


@cache
def _find_blas_pools(scipy_is_loaded: bool) -> Any:
    """Looking for thread pools is slow, so it is redone only when SciPy has brought its own."""
    import numpy  # noqa: F401
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _get_active_client() -> _DaskObject:
    if _client.get() is not None or "distributed" not in sys.modules:
        return _client.get()
    try:
        return sys.modules["distributed"].default_client()
    except ValueError:
        return None


@contextmanager
def _connect(scheduler: str) -> Iterator[None]:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("scheduler needs Dask. Install Evenhand with its 'dask' extra.") from None
    try:
        # As Dask's default, a client that failed to connect would break every later call.
        client = Client(scheduler, timeout=10, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {scheduler!r} ({error}). Check the address."
        ) from None
    token = _client.set(client)
    try:
        with client:
            yield
    finally:
        _client.reset(token)


def run_without_progress(function: Callable[[], T]) -> T:
    """Call `function` with no progress bar. It must run in a context of its own."""
    _is_tracking.set(True)
    return function()


def track_progress(steps: Iterable[T], label: str | None, total: int) -> Iterator[T]:
    """Yield `steps` under a bar with the time left. Only the outermost bar is drawn."""
    if label is None or _is_tracking.get() or not (sys.stderr and sys.stderr.isatty()):
        yield from steps
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(escape(label), total=total)
    # A timer, since the first step alone may take minutes.
    timer = threading.Timer(_DELAY_SECONDS, bar.start)
    timer.daemon = True
    timer.start()
    _is_tracking.set(True)
    try:
        for step in steps:
            bar.advance(task)
            yield step
    finally:
        _is_tracking.set(False)
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
