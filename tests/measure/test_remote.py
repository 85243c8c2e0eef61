"""A real tracker and two real servers, all on loopback."""

import contextlib
import gzip
import socket
import subprocess
import sys
import time

import psutil
import pytest
import tvm
from tvm import rpc

import tircost
import tuning_logs
from tircost import TircostError, kernels, targets
from tircost.measure import MeasureContext, Settings, open_measurer, remote, rpc_session

pytest.importorskip("tornado")

HOST = "127.0.0.1"
QUICK = Settings(timing=0.002, confirmation=0.003)
SERVER = f"""
import gzip, os, pathlib, signal, sys
os.environ["TVM_NUM_THREADS"] = "2"
from tvm.rpc import server
from tvm.rpc.server import PopenRPCServerState

own_pid, kill_switch = os.getpid(), pathlib.Path(sys.argv[2])

def load(path, load=server._load_module):
    if kill_switch.exists():
        kill_switch.unlink()
        os.kill(own_pid, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    if b"refuse_me" in gzip.decompress(pathlib.Path(path).read_bytes()):
        raise RuntimeError("Compilation error:\\nk.cu(3): error: too much shared data\\nvoid main() {{\\n}}")
    return load(path)

server._load_module = load
print(PopenRPCServerState("{HOST}", 20000, 30000, tracker_addr=("{HOST}", int(sys.argv[1])), key="board",
                          silent=True).port, flush=True)
"""
TRACKER = f"""
from tvm.rpc.tracker import PopenTrackerServerState
print(PopenTrackerServerState("{HOST}", 20000, 30000, silent=True).port, flush=True)
"""


def start(code, *args):
    return psutil.Popen([sys.executable, "-c", code, *map(str, args)], stdout=subprocess.PIPE)


def end(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            each.kill()
    process.wait()


@pytest.fixture(scope="module")
def kill_switch(tmp_path_factory):
    """While this file exists, the next server that loads a candidate removes it and dies."""
    return tmp_path_factory.mktemp("farm") / "die"


@pytest.fixture(scope="module")
def farm(kill_switch):
    tracker = start(TRACKER)
    servers = []
    try:
        port = int(tracker.stdout.readline())
        for _ in range(2):  # One at a time, or both may bind the same port.
            servers.append(start(SERVER, port, kill_switch))
            while len(rpc.connect_tracker(HOST, port).summary()["server_info"]) < len(servers):
                assert servers[-1].poll() is None
                time.sleep(0.1)
        yield f"{HOST}:{port}", servers, tracker
    finally:
        for process in [*servers, tracker]:
            end(process)


def test_tune_checks_its_winner_and_names_the_device(farm, tmp_path, target, fixed):
    options = {"rpc": farm[0], "key": "board", "settings": QUICK, "effort": fixed()["effort"], "show": False}
    result = tircost.tune("dense:8x8x8", target, work_dir=tmp_path, trials=3, **options)
    assert result.checked
    assert not result.failures
    assert list(result.log.records.device) == ["board"] * 3
    listening = [each.laddr.ip for process in [*farm[1], farm[2]] for each in process.net_connections()]
    assert set(listening) == {HOST}


@pytest.mark.slow
def test_mistakes_are_named(farm, target):
    with socket.socket() as unused:  # Ours, and bound, but not listening.
        unused.bind((HOST, 0))
        closed = f"{HOST}:{unused.getsockname()[1]}"
        for address, key, words in [
            (farm[0], "other", "no server with the key"),
            (farm[0], None, "--key"),
            (HOST, "board", "HOST:PORT"),
            (closed, "board", "no RPC tracker"),
        ]:
            with pytest.raises(TircostError, match=words):
                open_measurer(target, QUICK, lambda: False, address, key)


def test_it_cross_compiles_and_a_server_that_cannot_load_that_is_not_the_candidate_s_fault(farm):
    other = targets.resolve({"kind": "llvm", "mtriple": "riscv64-linux-gnu"}, 1)
    mod = kernels.load("elementwise:4x8,then=relu")
    risc_v_object = b"\x01\x00\xf3\x00"
    assert risc_v_object in gzip.decompress(rpc_session.build_artifact(mod, other, 60, None).content)
    with pytest.raises(TircostError, match="cannot load"):
        list(
            open_measurer(other, QUICK, lambda: False, farm[0], "board").measure(
                MeasureContext(mod, other), [mod]
            )
        )


def test_a_candidate_that_the_server_s_compiler_refuses_costs_only_itself(farm, target):
    mod = kernels.load("elementwise:4x8,then=relu")
    call = tvm.tirx.Evaluate(tvm.tirx.call_extern("int32", "refuse_me"))
    refused = tvm.IRModule({"main": mod["main"].with_body(call)})
    measurer = open_measurer(target, QUICK, lambda: False, farm[0], "board")
    results = dict(measurer.measure(MeasureContext(mod, target), [refused, mod]))
    assert str(results[0].failure) == "build error: on the server: error: too much shared data"
    assert results[1].notes["checked"]


@pytest.mark.parametrize("cores", [1, 3])
def test_a_server_takes_its_number_of_threads_from_the_target(farm, cores):
    host, port = farm[0].split(":")
    server = rpc.connect_tracker(host, int(port)).request("board", session_timeout=60)
    rpc_session._use_threads(server, cores)
    assert server.get_function("runtime.NumThreads")() == cores


def test_a_server_that_disappears_costs_no_candidate(farm, kill_switch, tmp_path, cli, monkeypatch):
    address, servers, _ = farm
    states, visit = [], remote.RemoteMeasurer._run_job

    def watched(self, job):
        report = visit(self, job)
        states.append(report.state)
        return report

    kill_switch.touch()
    monkeypatch.setattr(remote.RemoteMeasurer, "_run_job", watched)
    done = cli(
        "collect", "matmul:4x4x4", "-o", tmp_path, "--candidates", 3, "--rpc", address, "--key", "board"
    )
    records = tuning_logs.read(tmp_path).records
    assert (done.returncode, len(records), records.failed.sum()) == (0, 3, 0)
    assert {rpc_session.JobState.SERVER_LOST, rpc_session.JobState.SERVER_DIED} & set(states)
    assert sum(each.poll() is None for each in servers) == 1
