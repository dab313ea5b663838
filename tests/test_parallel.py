import itertools
import os
import signal
import threading
import time
from concurrent.futures import CancelledError

import pytest

import evenhand as eh
from evenhand import _parallel as parallel
from evenhand._analyses.adjusted import partitioning
from evenhand._analyses.adjusted.comparisons import ResultKey
from evenhand._io import limits
from evenhand._learners.cross_fitting import SortedDesign
from evenhand.simulate import SETTINGS

distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")
SETTING = SETTINGS["lending"]


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    timeouts = {"distributed.comm.timeouts.connect": "3s"}
    with dask.config.set(timeouts), distributed.LocalCluster(n_workers=2, **options) as cluster:
        yield cluster


def audit(table, **options):
    return eh.audit(table, **SETTING.options, **options).rows


def count_finished_tasks(client):
    return client.run(lambda dask_worker: dask_worker.state.executed_count)


def test_jobs_keep_order_and_propagate_errors():
    with parallel.use_workers(2):
        assert list(parallel.run_jobs(pow, 2, range(5))) == [1, 2, 4, 8, 16]
        with pytest.raises(ZeroDivisionError):
            list(parallel.run_jobs(divmod, 1, [1, 0]))


def test_thread_pool_is_reused_within_a_block():
    with parallel.use_workers(2):
        sets = [
            parallel.run_jobs(lambda *_: threading.current_thread(), None, range(4))
            for _ in range(5)
        ]
        assert len({thread for threads in sets for thread in threads}) <= 2


def test_active_client_receives_rows_once(cluster, monkeypatch):
    table, sent = SETTING.draw(800), []
    expected = audit(table, explain=True)
    with distributed.Client(cluster) as client:
        scatter = client.scatter
        monkeypatch.setattr(
            client, "scatter", lambda data, **k: sent.append(data[0].content) or scatter(data, **k)
        )
        assert audit(table, explain=True) == expected
        assert min(count_finished_tasks(client).values()) > 2
    assert sum(isinstance(content, SortedDesign) for content in sent) == 1


def test_partitioned_data_set_is_scored_on_the_cluster(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(partitioning, "TRAINING_ROWS", 4_000)
    monkeypatch.setattr(limits, "PARTITION_ROWS", 10_000)
    for part in range(4):
        SETTING.draw(10_000, seed=part).write_parquet(tmp_path / f"part-{part}.parquet")
    assert audit(tmp_path, scheduler=cluster.scheduler_address) == audit(tmp_path)


@pytest.mark.parametrize("step", ["scatter", "submit"])
def test_audit_survives_a_killed_worker(cluster, step, monkeypatch):
    """The worker is killed at a fixed call. Waiting until it is busy would race the audit."""
    table, calls = SETTING.draw(600), itertools.count(1)
    expected = audit(table)
    with distributed.Client(cluster) as client:
        client.wait_for_workers(2)
        process_id, method = min(client.run(os.getpid).values()), getattr(client, step)

        def kill_at_second_call(*arguments, **keywords):
            if next(calls) == 2:
                os.kill(process_id, signal.SIGKILL)
            return method(*arguments, **keywords)

        monkeypatch.setattr(client, step, kill_at_second_call)
        assert audit(table) == expected
        assert next(calls) > 2


def test_lost_shared_data_is_scattered_again(cluster, tmp_path):
    killed = tmp_path / "killed"

    def slow_sum(shared, item):
        deadline = time.monotonic() + 120
        while item and not killed.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return sum(shared) + item

    def list_holders(client):
        return [workers for key, workers in client.who_has().items() if key.startswith("_Opaque")]

    with distributed.Client(cluster) as client:
        client.wait_for_workers(2)
        outputs = parallel.run_jobs(slow_sum, [10, 20], [0, 5])
        assert next(outputs) == 30
        deadline = time.monotonic() + 60
        while len(list_holders(client)[0]) > 1 and time.monotonic() < deadline:
            time.sleep(0.05)
        [[holder]] = list_holders(client)
        os.kill(client.run(os.getpid)[holder], signal.SIGKILL)
        killed.touch()
        assert list(outputs) == [35]


def test_retries_are_limited():
    class FailingClient:
        status, attempts = "running", 0

        def scatter(self, *_, **__):
            self.attempts += 1
            raise distributed.comm.CommClosedError("gone")

    client = FailingClient()
    with pytest.raises(CancelledError, match="gone"):
        list(parallel._run_on_cluster(client, pow, 2, [1]))
    assert client.attempts == 4


def test_bad_address_is_an_input_error():
    with pytest.raises(eh.InputError, match="No Dask scheduler answers"):
        audit(SETTING.draw(200), scheduler="nonsense://127.0.0.1")


def build_keys(_, outcome):
    return [(ResultKey(*[outcome] * len(ResultKey._fields)), {})]


def test_cluster_preserves_named_tuples(cluster):
    with parallel.use_workers(None, cluster.scheduler_address):
        assert [key.outcome for [(key, _)] in parallel.run_jobs(build_keys, None, [0, 1])] == [0, 1]


def test_sensitivity_gives_the_same_rows_on_a_cluster(cluster):
    table, roles = SETTING.draw(500), SETTING.options
    options = {"target": roles["outcome"], "sensitive": roles["sensitive"], "all_inputs": True}
    remote = eh.sensitivity(table, **options, scheduler=cluster.scheduler_address)
    assert remote.rows == eh.sensitivity(table, **options).rows
