"""Compile, check and time this bundle's candidates. Run it again to go on where it stopped."""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import json
import math
import signal
import sys
import time
from collections import Counter
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from concurrent.futures import TimeoutError as OutOfTime
from pathlib import Path
from typing import Any

from . import nvcc
from .cpu import usable_cores
from .store import RESULTS, Bundle, BundleError, Shard, append_result, read_results
from .worker import Worker

_SECONDS_BETWEEN_LINES = 10
_SLOW_SECONDS = 0.02  # A CPU candidate that takes longer is timed once, and not in turns with the others.


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def _options(folder: Path, argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run.py", description=__doc__)
    add = parser.add_argument
    add("--time-limit", type=_positive, metavar="S", help="stop after this many seconds")
    add("--compile-only", action="store_true", help="compile and keep the code, but run nothing")
    add("--jobs", type=_positive, default=usable_cores(), metavar="N", help="compilers at once (all cores)")
    add("--timeout", type=_positive, default=10, metavar="S", help="to check and time a candidate (10)")
    add("--compile-timeout", type=_positive, default=120, metavar="S", help="for each run of nvcc (120)")
    add(
        "--first", type=_positive, default=math.inf, metavar="N", help="only each kernel's first N candidates"
    )
    add("--results", type=Path, default=folder / RESULTS, metavar="FILE", help="where results are appended")
    add("--device-name", metavar="NAME", help="record this in place of the name that the device gives")
    add("--json", action="store_true", help="print the summary as JSON")
    return parser.parse_args(argv)


class _Run:
    def __init__(self, bundle: Bundle, options: argparse.Namespace) -> None:
        self.bundle, self.options = bundle, options
        self.deadline = time.monotonic() + (options.time_limit or math.inf)
        self.results = {} if options.compile_only else read_results(options.results)
        self.chosen: list[str] = []
        self.unrecorded: list[tuple[dict[str, Any], dict[str, Any]]] = []  # Candidates with their results.
        self.waiting: list[tuple[Shard, list[int]]] = []
        taken: Counter[str] = Counter()
        for shard in bundle.shards():
            positions = [
                at for at in range(len(shard.candidates)) if taken[shard.workload] + at < options.first
            ]
            taken[shard.workload] += len(positions)
            self.chosen += [shard.candidates[at]["id"] for at in positions]
            positions = [at for at in positions if shard.candidates[at]["id"] not in self.results]
            self.waiting += [(shard, positions)] if positions else []

    def _compiled(self, device_arch: str | None) -> Generator[tuple[Shard, int, dict[str, Any]], None, None]:
        """Each waiting candidate with its code, or with the reason why it has none, as they get ready."""
        if not self.bundle.is_cuda:
            for shard, positions in self.waiting:
                yield from ((shard, at, {"code": shard.name}) for at in positions)
            return
        arch = self.bundle.manifest["target"]["arch"]
        if device_arch is not None and device_arch != arch.rstrip("af"):
            print(f"The bundle was made for {arch}, and is compiled for this {device_arch}.", file=sys.stderr)
            arch = device_arch
        compiler = nvcc.Compiler(self.bundle, arch, self.options.compile_timeout)
        pool = ThreadPoolExecutor(math.ceil(self.options.jobs))
        try:
            jobs = {
                pool.submit(compiler.compile, shard, batch): (shard, batch)
                for shard, positions in self.waiting
                for batch in nvcc.batches(shard, positions)
            }
            patience = self.deadline - time.monotonic() if self.options.time_limit else None
            with contextlib.suppress(OutOfTime):
                for job in as_completed(jobs, patience):
                    shard, batch = jobs[job]
                    yield from ((shard, batch[i], built) for i, built in enumerate(job.result()))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            compiler.stop()

    def go(self) -> None:
        with contextlib.ExitStack() as stack:
            worker = None
            if not self.options.compile_only:
                stack.enter_context(_alone(self.options.results))
                worker = Worker(self.bundle)
                stack.callback(worker.close)
            compiled = self._compiled(worker.facts.get("arch") if worker else None)
            stack.callback(compiled.close)
            stack.callback(self._record)
            printed, last = time.monotonic(), {shard.name: ats[-1] for shard, ats in self.waiting}
            for shard, at, built in compiled:
                if time.monotonic() > self.deadline:
                    break
                self._finish(shard, shard.candidates[at], built, worker)
                if self.bundle.is_cuda or at == last[shard.name]:
                    self._time_in_turns(shard, worker)
                    self._record()
                if time.monotonic() - printed > _SECONDS_BETWEEN_LINES:
                    printed = time.monotonic()
                    print(_in_words(self.summary()), file=sys.stderr, flush=True)

    def _finish(self, shard: Shard, candidate: dict[str, Any], built: dict[str, Any], worker: Any) -> None:
        result = {"id": candidate["id"], **built}
        code = result.pop("code", None)
        if worker is not None:
            launchable = {key: value for key, value in candidate.items() if key != "trace"}
            if code is not None:
                result.update(worker.measure(shard.workload, code, launchable, self.options.timeout))
            result.update(worker.facts, device=self.options.device_name or worker.facts["device"])
            self.unrecorded.append((launchable, result))
        self.results[candidate["id"]] = result

    def _time_in_turns(self, shard: Shard, worker: Any) -> None:
        quick = [each for each in self.unrecorded if each[1].get("seconds", [math.inf])[0] < _SLOW_SECONDS]
        if quick and not self.bundle.is_cuda:
            candidates, seconds = [each for each, _ in quick], [each["seconds"][0] for _, each in quick]
            times = worker.in_turns(shard.workload, shard.name, candidates, seconds, self.options.timeout)
            for (_, result), own in zip(quick, times):  # noqa: B905
                result["seconds"] = own

    def _record(self) -> None:
        while self.unrecorded:
            append_result(self.options.results, self.unrecorded.pop(0)[1])

    def summary(self) -> dict[str, Any]:
        results = [self.results[name] for name in self.chosen if name in self.results]
        causes = Counter(result["cause"] for result in results if "cause" in result)
        return {
            "candidates": len(self.chosen),
            "compiled": len(results) - causes["build_error"] - causes["build_timeout"],
            "ran": sum("seconds" in result for result in results),
            "failed": dict(causes),
            "left": len(self.chosen) - len(results),
            "examples": {result["cause"]: result.get("detail") for result in results if "cause" in result},
        }


@contextlib.contextmanager
def _alone(results: Path) -> Iterator[None]:
    """Two runs at once would repeat each other's work and spoil each other's times."""
    with results.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BundleError(f"Another run is writing to {results}.") from None
        except OSError:  # Some clusters' file systems have no locks.
            pass
        yield


def _in_words(summary: dict[str, Any]) -> str:
    failures = ", ".join(f"{count} {cause}" for cause, count in sorted(summary["failed"].items()))
    return (
        f"Of {summary['candidates']} candidates, {summary['compiled']} compiled and {summary['ran']} ran"
        + (f"; failed: {failures}" if failures else "")
        + (f"; {summary['left']} left" if summary["left"] else "")
    )


def main(folder: Path, argv: list[str] | None = None) -> int:
    options = _options(folder, argv)
    # A batch queue ends a job with SIGTERM.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run = _Run(Bundle(folder), options)
        with contextlib.suppress(KeyboardInterrupt):
            if run.waiting:
                run.go()
    except (BundleError, OSError) as error:
        print(f"run.py: {error}", file=sys.stderr)
        return 2
    summary = run.summary()
    for cause, detail in summary.pop("examples").items():
        print(f"One {cause}: {detail}", file=sys.stderr)
    print(json.dumps(summary) if options.json else _in_words(summary) + ".")
    return 0 if summary["compiled" if options.compile_only else "ran"] else 1
