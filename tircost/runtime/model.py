"""A compiled network, ready to be called from any thread."""

import os
import secrets
import threading
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from _tircost_base.errors import TircostError
from tircost.runtime import host, threads
from tircost.runtime.conversion import as_array, converted
from tircost.runtime.description import description_path, read_description
from tircost.runtime.huge_pages import in_huge_pages
from tircost.runtime.loading import load_library
from tircost.runtime.sizes import Range, sizes_in
from tircost.runtime.virtual_machine import VirtualMachine
from tircost.text import first_line

# TVM gives the errors of a library Python's types.
_CALL_ERRORS = (IndexError, ValueError, TypeError, RuntimeError, MemoryError)


class CompiledModel:
    """Call it with the model's inputs, by name, to get its outputs, by name, as numpy arrays.

    Any number of threads may call it at once, and so may a forked child. Each call runs on as many threads as the
    library was tuned for, unless `TVM_NUM_THREADS` is set. In `inputs`, a size that varies is a name, and `ranges`
    has its `low` and `high` ends. With `huge_pages`, it takes longer to load, and reads its weights faster.

    A library is native code: load only one that you trust.
    """

    def __init__(self, library: str | os.PathLike[str], *, huge_pages: bool = True) -> None:
        self._description = description = read_description(Path(library))
        self.inputs = description.inputs
        self.ranges: dict[str, Range] = description.ranges
        self.outputs: list[str] = description.outputs

        self._device = host.prepare_for(description)
        from tircost.runtime import tensors  # It looks up functions of TVM's runtime, which is loaded now.

        with in_huge_pages() if huge_pages and description.is_cpu else nullcontext():
            self._library = threads.between_forks(load_library, Path(library), description)
        self._machine = threads.between_forks(VirtualMachine, self._library, self._device)
        if description.digest is None:
            self._require_same_arguments(Path(library))
        self._idle = [self._machine]
        # A GPU would need a copy of the weights for each machine, so its calls take turns.
        self._turns = None if description.is_cpu else threading.Lock()
        self._threads = 1 if "TVM_NUM_THREADS" in os.environ else description.threads

        own = description.own_outputs
        self._own_outputs = own if own and len(own) == len(self.outputs) else [False] * len(self.outputs)
        self._shares_memory = own is not None
        self._as_tensor = tensors.lent if self._shares_memory else tensors.copied
        self._as_output, self._tuple, self._loan = tensors.as_output, tensors.Tuple, tensors.Loan
        self._dtypes = {name: tensors.numpy_type(dtype) for name, (_, dtype) in self.inputs.items()}
        # Each input's name and shape, and the type of an array that can be passed as it is, if there is one.
        self._arguments = [
            (name, shape, self._dtypes[name] if own is not None and dtype in tensors.NUMPY_TYPES else None)
            for name, (shape, dtype) in self.inputs.items()
        ]
        self._varying = {
            name: shape for name, (shape, _) in self.inputs.items() if any(isinstance(n, str) for n in shape)
        }

    @cached_property
    def target(self) -> Any:
        """The Target that the library was compiled for. Asking for it imports TVM's compiler."""
        import tvm

        return tvm.target.Target(self._description.target)

    def _require_same_arguments(self, library: Path) -> None:
        """With no digest, this is what shows that a description is another library's. TVM respells some names."""
        found, described = self._machine.parameter_names(), list(self.inputs)
        is_reordered = found != described and sorted(found) == sorted(described)
        if is_reordered or len(found) != len(described):
            raise TircostError(
                f"{library} takes other inputs than {description_path(library).name} lists. Copy both again."
            )

    def _shapes_of(self, given: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        """Those of the inputs whose sizes vary, if they are in the ranges."""
        shapes = {name: as_array(name, given[name]).shape for name in self._varying}
        sizes_in(self._varying, self.ranges, shapes)
        return shapes

    def _tensor(self, name: str, value: Any, shape: Any) -> Any:
        array, dtype = as_array(name, value), self.inputs[name][1]
        if array.shape != shape:
            raise TircostError(
                f"{name} must be {dtype} of shape {shape}, not {array.dtype} of {array.shape}."
            )
        return self._as_tensor(converted(name, value, array, self._dtypes[name]), dtype, self._device)

    def _run(self, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
        shapes = self._shapes_of(given) if self._varying else None
        arguments = []
        for name, shape, dtype in self._arguments:
            value = given[name]
            if shapes:
                shape = shapes.get(name, shape)
            is_lent = type(value) is self._loan and self._shares_memory
            if is_lent and value.kind == (shape, self.inputs[name][1]):
                arguments.append(value.tensor)
                continue
            fits = type(value) is np.ndarray and value.dtype is dtype and value.shape == shape
            is_ready = fits and value.flags.c_contiguous and value.flags.writeable and value.size
            arguments.append(value if is_ready else self._tensor(name, value, shape))
        if self._threads > 1:
            threads.use_threads(self._threads)
        try:
            machine = self._idle.pop()
        except IndexError:
            machine = VirtualMachine(self._library, self._device)
        try:
            result = machine.main(*arguments)
        finally:
            self._idle.append(machine)
        if len(self.outputs) == 1 and not isinstance(result, self._tuple):
            return {self.outputs[0]: self._as_output(result, self._own_outputs[0])}
        return dict(zip(self.outputs, map(self._as_output, result, self._own_outputs), strict=True))

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, np.ndarray]:
        if type(inputs) is not dict and not isinstance(inputs, Mapping | None):
            raise TircostError(f"give the inputs by their names, which are {', '.join(self.inputs)}.")
        given = {**inputs, **named} if inputs and named else inputs or named
        if (seed := self._description.seed_input) and seed not in given:
            given = {**given, seed: np.array(secrets.randbits(63), "int64")}
        if given.keys() != self.inputs.keys():
            raise TircostError(f"the inputs are {', '.join(self.inputs)}, not {', '.join(given) or 'none'}.")
        try:
            if self._turns is None:
                return threads.between_forks(self._run, given)
            with self._turns:
                return threads.between_forks(self._run, given)
        except TircostError:
            raise
        except _CALL_ERRORS as error:
            raise TircostError(first_line(error)) from error
