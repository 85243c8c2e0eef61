"""Tuning logs of every age, as records and replayed schedules."""

from pathlib import Path
from typing import TYPE_CHECKING

from _tircost_base import lazy as _lazy
from tuning_logs import intrinsics
from tuning_logs.limits import LogError

if TYPE_CHECKING:
    from tuning_logs.choices import step_features
    from tuning_logs.chunks import Chunk
    from tuning_logs.database import Database
    from tuning_logs.export import best, merge, upgrade
    from tuning_logs.log import Log
    from tuning_logs.queries import select, summary
    from tuning_logs.reading import read
    from tuning_logs.workloads import Workload
    from tuning_logs.writer import Writer, workload_id

# They load on first use: a worker that only replays needs no pandas, and only `Database` needs TVM.
_MODULES = {
    "Chunk": ".chunks",
    "Database": ".database",
    "Log": ".log",
    "Workload": ".workloads",
    "Writer": ".writer",
    "best": ".export",
    "merge": ".export",
    "read": ".reading",
    "select": ".queries",
    "step_features": ".choices",
    "summary": ".queries",
    "upgrade": ".export",
    "workload_id": ".writer",
}
__all__ = [
    "Chunk",
    "Database",
    "Log",
    "LogError",
    "Workload",
    "Writer",
    "best",
    "intrinsics",
    "merge",
    "read",
    "samples_dir",
    "select",
    "step_features",
    "summary",
    "upgrade",
    "workload_id",
]


def samples_dir() -> Path:
    """The folder of small measured logs that ship with the package, one subfolder a kernel."""
    return Path(__file__).parent / "samples"


__getattr__, __dir__ = _lazy.exports(__name__, _MODULES)
