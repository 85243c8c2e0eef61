import json
import os
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

from costmodel.data import cluster, extraction
from costmodel.learning import distributed

pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    with cluster.connect("local", workers=2) as client:
        yield client


@pytest.fixture
def features(cli, logs, tmp_path, client):
    """Extract one log on the cluster, and check that the file is the one that this machine writes."""
    log = logs / "matmul_256"
    cli("features", log, "-o", tmp_path / "here.parquet")

    def run():
        output = tmp_path / "there.parquet"
        status = cli(
            "features", log, "-o", output, "--no-cache", "--dask", client.scheduler.address
        ).returncode
        if status == 0:
            pd.testing.assert_frame_equal(pd.read_parquet(output), pd.read_parquet(tmp_path / "here.parquet"))
        return status

    return run


def test_a_local_cluster_listens_on_loopback_and_admits_only_its_own(client):
    ours = [psutil.Process(), *psutil.Process().children(recursive=True)]
    listening = {
        f"tls://{each.laddr.ip}:{each.laddr.port}"
        for process in ours
        for each in process.net_connections()
        if each.status == "LISTEN"
    }
    workers = client.scheduler_info()["workers"]
    assert listening == {client.scheduler.address, *workers, *(each["nanny"] for each in workers.values())}
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
    for address in listening:
        host, port = address.removeprefix("tls://").split(":")
        assert host == "127.0.0.1"
        # Dask greets a peer that it admits.
        with (
            socket.create_connection((host, int(port)), 10) as plain,
            suppress(ssl.SSLError, ConnectionError),
        ):
            assert anonymous.wrap_socket(plain).recv(1) == b""


@pytest.mark.slow
def test_one_log_splits_over_the_workers(features, client):
    from distributed import get_task_stream

    with get_task_stream(client) as stream:
        assert features() == 0
    assert len({task["worker"] for task in stream.data}) == 2


def test_a_rerun_skips_finished_parts(features, monkeypatch, tmp_path):
    finish, submit, sent = extraction._Job.finish, cluster.ClusterReplayers.submit, []

    def interrupted(job):
        finish(job)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(extraction._Job, "finish", interrupted)
        assert features() == 130
    monkeypatch.setattr(
        cluster.ClusterReplayers, "submit", lambda *args: sent.append(len(args[1])) or submit(*args)
    )
    assert features() == 0
    assert sent == [8]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["here.parquet", "there.parquet"]


def test_a_killed_worker_loses_and_doubles_no_record(features, client, monkeypatch):
    finish, pids = extraction._Job.finish, client.run(os.getpid)

    def kill_a_busy_worker(job):
        if pids:
            holders = client.processing() | {at: keys for at, keys in client.has_what().items() if keys}
            os.kill(pids[max(holders, key=lambda at: len(holders[at]))], signal.SIGKILL)
            pids.clear()
        return finish(job)

    monkeypatch.setattr(extraction._Job, "finish", kill_a_busy_worker)
    assert features() == 0
    assert not pids


def test_partitions_keep_each_workload_together():
    workloads = np.random.default_rng(0).integers(0, 20, 1000)
    parts = distributed.partitions(workloads, 3)
    assert sorted(np.concatenate(parts)) == list(range(1000))
    assert sum(len(set(workloads[part])) for part in parts) == 20
    assert max(map(len, parts)) < 400
    assert len(distributed.partitions(np.zeros(5, int), 3)) == 1


def test_a_missing_scheduler_is_explained(cli, logs, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_PATIENCE_SECONDS", 0.4)
    # This module's own cluster may still be open, and asks for TLS.
    plain = pytest.importorskip("dask").config.set({"distributed.comm.require-encryption": False})
    with plain, socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = cli("train", logs, "-o", tmp_path / "m", "--dask", f"127.0.0.1:{unused.getsockname()[1]}")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "no Dask scheduler answers" in result.stderr


@pytest.mark.slow
def test_training_on_a_cluster(cli, logs, tmp_path):
    """xgboost's workers listen on every interface, so this runs where loopback is the only one."""
    isolated = ["unshare", "--map-root-user", "--net"]
    if sys.platform != "linux" or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("this system gives no private network namespace")
    cli("features", logs, "-o", tmp_path / "f.parquet")
    script = Path(__file__).with_name("train_on_cluster.py")
    run = subprocess.run(
        [*isolated, sys.executable, script, tmp_path], capture_output=True, text=True, timeout=300
    )
    assert run.returncode == 0, run.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["agreement"] > 0.9
    # Once this fails, `train --dask local` can use xgboost's Dask interface too.
    assert report["listening"] == ["0.0.0.0", "127.0.0.1"]
