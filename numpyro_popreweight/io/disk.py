"""Finding files to read, and writing files so that a failure leaves nothing behind."""

import glob
import os
import re
import shutil
import threading
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TypeVar

from ..errors import InputError, about

Loaded = TypeVar("Loaded")
PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
"""A file, a folder or a pattern, or several of them."""
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".nc", ".nc4", ".netcdf")
_HDF5_LIBRARY = threading.RLock()  # It is not safe to enter from two threads.
_DAMAGE = (OSError, ValueError, KeyError, IndexError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


def list_files(paths: Paths) -> list[Path]:
    """The files that a path, a folder, a pattern or several of these stand for."""
    files = []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if path.is_dir() and not _is_in_parts(path):
            files += _in_order(file for file in path.iterdir() if file.is_file() and not file.name.startswith("."))
        else:
            files += [path] if path.exists() else _in_order(map(Path, glob.glob(str(path)))) or [path]  # noqa: PTH207
    if not files:
        raise InputError(f"There are no files in {paths}.")
    return files


def _is_in_parts(path: Path) -> bool:
    return path.suffix == ".parquet" and path.is_dir()


def _in_order(files: Iterable[Path]) -> list[Path]:
    """Sorted as people count: farm2 before farm10."""
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def named_files(paths: Paths | Mapping[str, PathLike]) -> dict[str, Path]:
    """Files by event: as given in a mapping, or else named after the file."""
    if isinstance(paths, Mapping):
        return {str(name): Path(path).absolute() for name, path in paths.items()}
    files: dict[str, Path] = {}
    for file in list_files(paths):
        name = Path(file.name.removesuffix(".gz")).stem
        if name in files:
            raise InputError(f"{files[name]} and {file} would both be the event {name!r}. Rename one, or leave it out.")
        files[name] = file.absolute()
    return files


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in every error."""
    with about(f"Cannot read {path}"):
        if not (path.is_file() or _is_in_parts(path)):
            raise InputError("there is no such file.")
        if not path.stat().st_size:
            raise InputError("the file is empty.")
        if path.suffix.lower() in (".pkl", ".pickle", ".dill"):
            raise InputError("loading a pickle can run code, so none is read. Save its tables as HDF5, netCDF or CSV.")
        try:
            with _HDF5_LIBRARY if path.suffix.lower() in HDF5_SUFFIXES else nullcontext():
                yield
        except InputError:
            raise
        except _DAMAGE as error:
            if "Object arrays" in str(error):
                raise InputError("an array of objects needs a pickle. Save names with .astype(str).") from error
            raise InputError(f"it is cut short, damaged, or not what its extension says ({error}).") from error


def unchanged(path: Path, load: Callable[[], Loaded]) -> Callable[[], Loaded]:
    """A loader that refuses a file which has been written to since now."""
    with reading(path):
        stamp = path.stat().st_mtime_ns, path.stat().st_size

    def checked() -> Loaded:
        if path.exists() and (path.stat().st_mtime_ns, path.stat().st_size) != stamp:
            raise InputError(f"{path} has changed since the catalog was read. Read the catalog again.")
        return load()

    return checked


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary path, which takes the place of ``path``, and its mode, once it is written whole."""
    target = Path(path).resolve()
    check_writable(target)
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except (OSError, RuntimeError) as error:
        raise OSError(f"Could not write {path}, which is left as it was: {_cause(error, temporary)}") from error
    finally:
        temporary.unlink(missing_ok=True)


def _cause(error: Exception, temporary: Path) -> str:
    """HDF5 reports a full disk as it does any failure, so the system is asked by writing a little more."""
    try:
        with temporary.open("ab") as file:
            file.write(bytes(2**20))
    except OSError as refusal:
        return f"{refusal.strerror}."
    return str(error)


def check_writable(path: Path) -> None:
    """Refuse a path where no file can be made."""
    if path.exists() and not path.is_file():
        raise InputError(f"Cannot write {path}: it is a folder or a device. Give a file name.")
    probe = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise InputError(f"Cannot write in the folder {path.absolute().parent}: {error.strerror}.") from error
