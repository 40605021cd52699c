"""The arrays of NumPy and MATLAB files, and a `Table` from them."""

import io
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from hybridsde.arrays import Array
from hybridsde.errors import DataError, listing, unknown
from hybridsde.io.request import AXES, Request
from hybridsde.io.table import Table

# A cell array has an array a run, and an object has none. A struct's field is named struct.field.
Variables = dict[str, list[Array]]

_OBJECT = object()  # stands for a MATLAB table or other object, of which a file's variable holds only a handle
_NO_OBJECTS = "Save a MATLAB table or timetable with writetable, as CSV."


def numpy_variables(content: bytes) -> Variables:
    """Read the arrays of an npy or npz file, never a pickle."""
    stored = np.load(io.BytesIO(content), allow_pickle=False)
    return _collected(stored if isinstance(stored, Mapping) else {"array": stored})


def matlab_variables(content: bytes) -> Variables:
    """Read the arrays of a MATLAB file, of any version up to 7.3."""
    import h5py  # both are slow to import
    from scipy.io import matlab

    if matlab.matfile_version(io.BytesIO(content))[0] < 2:
        return _collected(matlab.loadmat(io.BytesIO(content)))

    def plain(node: Any) -> Any:
        """Convert a node of a version 7.3 file, which is HDF5 with the axes reversed and cells as references."""
        if isinstance(node, h5py.Group):
            return {} if "MATLAB_sparse" in node.attrs else {n: plain(node[n]) for n in node if n[0] != "#"}
        if "MATLAB_object_decode" in node.attrs:
            return _OBJECT
        if node.attrs.get("MATLAB_class") == b"char" or "MATLAB_empty" in node.attrs:
            return None
        if node.dtype.names:
            return node["real"].T + 1j * node["imag"].T
        return [plain(node.file[cell]) for cell in node[()].ravel()] if node.dtype == object else node[()].T

    with h5py.File(io.BytesIO(content)) as file:
        return _collected(plain(file))


def _collected(stored: Mapping[str, Any]) -> Variables:
    variables: Variables = {}
    for name, arrays in _leaves("", {name: stored[name] for name in stored if not name.startswith("__")}):
        variables.setdefault(name, []).extend(arrays)
    return variables


def _leaves(name: str, value: Any) -> Iterator[tuple[str, list[Array]]]:
    """Find the arrays of more than one number, and the objects, within any cells and structs."""
    if value is _OBJECT or type(value).__name__ == "MatlabOpaque":  # SciPy is imported only for MATLAB files
        yield name, []
        return
    if isinstance(value, np.ndarray) and value.dtype.names:
        value = {field: value[field] for field in value.dtype.names}
    if isinstance(value, dict):
        for field, part in value.items():
            yield from _leaves(f"{name}.{field}" if name else field, part)
    elif isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        for part in value if isinstance(value, list) else value.ravel("F"):
            yield from _leaves(name, part)
    elif isinstance(value, np.ndarray) and value.size > 1 and value.dtype.kind in "biufcmM":
        yield name, [value]


def array_table(variables: Variables, request: Request) -> Table:
    """Lay the chosen variables side by side. Each vector is a column with its name, and a matrix is several."""
    chosen = _chosen(variables, request)
    lengths = {arrays[0].size for arrays in chosen.values() if _is_vector(arrays[0])}
    runs = {name: _runs(name, arrays, lengths, request) for name, arrays in chosen.items()}
    count = max(map(len, runs.values()))
    runs = {name: parts * count if len(parts) == 1 else parts for name, parts in runs.items()}  # a shared time
    if len({tuple(map(len, parts)) for parts in runs.values()}) > 1:
        raise _undecided("These variables differ in length", chosen)
    matrices = [name for name, parts in runs.items() if parts[0].shape[1] > 1]
    frames = [pd.DataFrame(np.concatenate(parts)) for parts in runs.values()]
    for name, frame in zip(runs, frames, strict=True):
        stem = name.rpartition(".")[2]
        if name not in matrices and name != "array":
            frame.columns = [name if name in request.time + request.states + request.inputs + request.group else stem]
        elif len(matrices) > 1:
            frame.columns = [f"{stem}{i + 1}" for i in frame.columns]
    notes = [f"skipped the variables {listing(rest, 8)}"] if (rest := [n for n in variables if n not in runs]) else []
    starts = np.cumsum([0, *map(len, next(iter(runs.values()))[:-1])]).tolist()
    return Table(pd.concat(frames, axis=1), notes=notes, starts=starts)


def _is_vector(array: Array) -> bool:
    return array.size == max(array.shape)


def _chosen(variables: Variables, request: Request) -> Variables:
    """Choose the variables that were asked for, with any that a keyword names as a column; by default, all."""

    def called(wanted: object) -> list[str]:
        return [name for name in variables if f".{wanted}." in f".{name}."]

    has_objects = not all(variables.values())
    variables = {name: arrays for name, arrays in variables.items() if arrays}
    if not variables:
        raise DataError(f"It holds no array of numbers. {_NO_OBJECTS}")
    for wanted in request.variable:
        if not called(wanted):
            raise DataError(unknown("variable", wanted, variables) + (f" {_NO_OBJECTS}" if has_objects else ""))
    columns = request.states + request.inputs + request.time + request.group
    names = [name for wanted in request.variable + columns for name in called(wanted)]
    if request.variable or any(map(called, request.states)):
        return {name: variables[name] for name in names}
    if sum(not _is_vector(arrays[0]) for arrays in variables.values()) > 1:
        raise _undecided("It holds several arrays", variables)
    return variables


def _undecided(cause: str, variables: Variables) -> DataError:
    shapes = [f"{name} ({f'{len(a)} of ' * (len(a) > 1)}{_shape(a[0])})" for name, a in variables.items()]
    return DataError(f"{cause}: {', '.join(shapes[:20])}. Choose one, or several of one length, with variable=.")


def _shape(array: Array) -> str:
    return " × ".join(map(str, array.shape))


def _runs(name: str, arrays: list[Array], lengths: set[int], request: Request) -> list[Array]:
    """Return a variable's runs as arrays (rows, columns). `lengths` are those of the vectors that go with them."""
    if any(array.dtype.kind == "c" for array in arrays):
        raise DataError(f"{name!r} is complex. Save its real and imaginary parts as two variables.")
    if all(map(_is_vector, arrays)):
        return [array.reshape(-1, 1) for array in arrays]
    first = arrays[0]
    axes = request.axes or _evident_axes(arrays, lengths, request.layout)
    if any(array.ndim != len(axes) for array in arrays):
        example = "[runs,time,states]" if first.ndim > 2 else "[time,states]"
        raise DataError(f"{name!r} is {_shape(first)}. Name its two or three axes in order, as in axes={example}.")
    arrays = [array.transpose([axes.index(axis) for axis in AXES if axis in axes]) for array in arrays]
    runs = [run for array in arrays for run in (array if array.ndim == 3 else [array])]
    if len({run.shape[1] for run in runs}) > 1:
        raise DataError(f"The cells of {name!r} differ in their number of states. Check them, or give axes=.")
    return runs


def _evident_axes(arrays: list[Array], lengths: set[int], layout: str) -> list[str]:
    """Name the axes. Time is as long as a vector beside it, or differs between runs, or else is the longest."""
    shape = arrays[0].shape
    fitting = [axis for axis, size in enumerate(shape) if size in lengths]
    varying = [axis for axis, sizes in enumerate(zip(*(a.shape for a in arrays), strict=False)) if len(set(sizes)) > 1]
    time = (fitting or varying or [int(np.argmax(shape))])[0]
    if len(shape) > 2:
        return AXES if time == 1 else []
    along_rows = time == 0 if layout == "table" else layout == "columns"
    return ["time", "states"] if along_rows else ["states", "time"]
