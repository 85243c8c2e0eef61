"""The process that runs candidates, so that a fault or a hang costs one candidate."""

from __future__ import annotations

import multiprocessing
import os
import signal
from functools import lru_cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from .cpu import Cpu
from .cuda import Gpu
from .digest import digest_of_output, mismatch
from .inputs import checksum, make_inputs
from .store import Bundle, BundleError


class _KernelRunner:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self.device = Gpu(bundle.folder) if bundle.is_cuda else Cpu(bundle)
        self.inputs_and_digests = lru_cache(maxsize=6)(self._inputs_and_digests)

    def _inputs_and_digests(self, name: str) -> tuple[list[Any], dict[str, Any]]:
        workload = self._bundle.workload(name)
        arrays = make_inputs(workload["inputs"])
        if "outputs" in workload and checksum(arrays) != workload["input_checksums"]:
            raise BundleError(
                f"This numpy makes other random inputs than the bundle's did. Use numpy {workload['numpy']}."
            )
        return self.device.upload(arrays), workload.get("outputs", {})

    def _digests(self, name: str, arguments: list[Any]) -> dict[str, Any]:
        plan = self._bundle.workload(name)["inputs"]
        return {
            str(at): digest_of_output(self.device.download(arguments[at]), entry["dtype"], True)
            for at, entry in enumerate(plan)
            if entry["written"]
        }

    def measure(self, workload: str, code: str, candidate: dict[str, Any]) -> dict[str, Any]:
        """Where the bundle has no right outputs, all candidates must agree with the first."""
        originals, outputs = self.inputs_and_digests(workload)
        arguments = self.device.load(code, candidate, originals)
        self.device.run()
        if not outputs:
            outputs.update(self._digests(workload, arguments))
        for position, expected in outputs.items():
            if wrong := mismatch(self.device.download(arguments[int(position)]), expected):
                return {"cause": "wrong_output", "detail": f"in argument {position}, {wrong}"}
        return {"seconds": self.device.time()}

    def in_turns(
        self, workload: str, code: str, candidates: list[dict[str, Any]], seconds: list[float]
    ) -> dict[str, Any]:
        assert isinstance(self.device, Cpu)
        self.device.load(code, candidates[0], self.inputs_and_digests(workload)[0])
        return {"times": self.device.time_in_turns(candidates, seconds)}


def _serve(folder: Path, calls: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        runner = _KernelRunner(Bundle(folder))
        calls.send(runner.device.facts)
        while True:
            timeout, method, workload, *arguments = calls.recv()
            runner.inputs_and_digests(workload)
            # The alarm ends this process even inside a kernel, and even if the parent is gone.
            signal.setitimer(signal.ITIMER_REAL, timeout)
            try:
                result = getattr(runner, method)(workload, *arguments)
            except BundleError:
                raise
            except Exception as error:
                result = {"cause": "run_error", "detail": f"{type(error).__name__}: {error}"[:300]}
            signal.setitimer(signal.ITIMER_REAL, 0)
            calls.send(result)
    except (BundleError, MemoryError) as error:
        calls.send({"refusal": str(error) or "There is not enough memory for a kernel's inputs."})
    except (EOFError, ConnectionError):
        pass
    os._exit(0)


class Worker:
    """Starts again after each failure to run, since a fault spoils the whole CUDA context."""

    def __init__(self, bundle: Bundle) -> None:
        self._folder = bundle.folder
        self._process: Any = None
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._calls, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._folder, theirs), daemon=True)
        self._process.start()
        theirs.close()
        try:
            self.facts = self._receive()
        except EOFError:
            raise BundleError(f"The process that runs candidates did not start ({self.close()}).") from None

    def _receive(self) -> dict[str, Any]:
        reply = self._calls.recv()
        if "refusal" in reply:
            raise BundleError(reply["refusal"])
        return reply

    def measure(self, workload: str, code: str, candidate: dict[str, Any], timeout: float) -> dict[str, Any]:
        """The candidate's `seconds`, or the `cause` of its failure and the `detail`."""
        return self._call(timeout, "measure", workload, code, candidate)

    def in_turns(
        self, workload: str, code: str, candidates: list[dict[str, Any]], seconds: list[float], timeout: float
    ) -> list[list[float]]:
        """Better times for CPU candidates of one shard that have run, or their `seconds` if that fails."""
        result = self._call(timeout * len(candidates), "in_turns", workload, code, candidates, seconds)
        return result.get("times", [[each] for each in seconds])

    def _call(self, timeout: float, *request: Any) -> dict[str, Any]:
        result = self._attempt(timeout, request)
        if self._process is None:
            self._start()  # If the device is lost, this ends the run before the candidate is blamed.
        return result

    def _attempt(self, timeout: float, request: tuple[Any, ...]) -> dict[str, Any]:
        try:
            self._calls.send((timeout, *request))
            result = self._receive()
        except (EOFError, ConnectionError):
            self._process.join()
            ending = self.close()
            if ending == "SIGILL":
                raise BundleError("This CPU lacks instructions that the bundle's target has.") from None
            if ending == "SIGALRM":
                return {"cause": "run_timeout", "detail": f"no result after {timeout:g} s"}
            return {"cause": "run_error", "detail": f"the process crashed ({ending})"}
        if result.get("cause") == "run_error":
            self.close()
        return result

    def close(self) -> str:
        """End the process, and say how it ended."""
        process, self._process = self._process, None
        if process is None:
            return ""
        process.kill()
        process.join()
        status = process.exitcode
        return signal.Signals(-status).name if status < 0 else f"exit status {status}"
