"""Compiled programs in the user's cache folder, which a later process loads.

The cache may miss, but it never changes a result and never fails a call. A file's name is a hash of
this package's source, the machine, the settings, and a description of the program. What that
description holds decides how far the name is trusted:

- Only our code and plain values: the name says it all, and the program is loaded without tracing.
- Code of the caller's, which may do something else next time: the program is traced and lowered,
  and the name covers the lowered code too, as in JAX's own cache.
- Something `Held`, such as a callback or the caller's data: the program is not kept.

Whatever goes wrong here, the call compiles as if there were no cache.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import platform
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import jax
import jaxlib
import numpy as np
import platformdirs
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache
from jax.extend.backend import get_compile_options
from jax.sharding import Mesh
from jax.tree_util import PyTreeDef

from jaxmetrics._src.core.fingerprints import Held, describe

MOST_BYTES = 2**30

_logger = logging.getLogger("jaxmetrics")
_chosen_folder: str | None = None  # By `enable_compilation_cache`.
_COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "NVIDIA_TF32_OVERRIDE")
_CPU_FACTS = ("model name", "flags", "Features", "CPU implementer", "CPU part", "isa", "cpu\t")
_SUFFIX, _UNFINISHED = ".program", ".part"
# JAX links linear algebra only while it lowers a call of it, so a loaded program would crash.
_LINKED_ON_LOWERING = re.compile(b"lapack_|cuhybrid_|hiphybrid_")


def enable_compilation_cache(directory: str | os.PathLike[str] | None = None) -> None:
    """Keep the programs of your own `jit` on disk too, beside those of this package.

    The package keeps its own programs without being asked. This points that cache and JAX's
    persistent cache at `directory`, and lets JAX keep programs however quickly they compiled. The
    default is the folder in `JAXMETRICS_CACHE`, or else `jaxmetrics` in the user's cache folder. A
    URL serves JAX's cache alone. Call it before the first metric. It is the only function here
    that changes JAX's configuration, and it does so for the whole process.
    """
    global _chosen_folder
    chosen = None if directory is None else os.fspath(directory)
    with _never_failing("find a folder"):
        _chosen_folder = _folder(chosen)
        jax.config.update("jax_compilation_cache_dir", _chosen_folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()  # JAX decides only once whether it has a cache.


@contextlib.contextmanager
def _never_failing(action: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        _logger.debug("The cache could not %s.", action, exc_info=True)


class CacheEntry(NamedTuple):
    """The file of one program. It holds a checksum, and then the pickled program."""

    path: Path
    has_callers_code: bool  # If so, only the entry that `for_code` gives may be used.
    results: PyTreeDef | None = None  # Their structure, unless the file is to hold it.

    def for_code(self, lowered: jax.stages.Lowered) -> Self:
        path = self.path.with_stem(_hash(self.path.stem, lowered.as_text()))
        return self._replace(path=path, results=lowered.out_tree)

    def load(self) -> jax.stages.Compiled | None:
        with _never_failing(f"load {self.path}"):
            if not (self.path.exists() and _is_private(self.path.parent)):
                return None
            contents = self.path.read_bytes()
            checksum, payload = contents[:32], contents[32:]
            if checksum != self._checksum(payload):
                return None
            with contextlib.suppress(OSError):
                self.path.touch()  # Those that were used longest ago are the first to go.
            code, arguments, results, backend, ids = pickle.loads(payload)
            by_id = {device.id: device for device in jax.devices(backend)}
            results = self.results if self.has_callers_code else results
            return serialize_executable.deserialize_and_load(
                code, arguments, results, backend, [by_id[i] for i in ids]
            )
        return None

    def save(self, executable: jax.stages.Compiled) -> None:
        """Call it before the program has run, since some cannot be saved afterwards."""
        folder = self.path.parent
        with _never_failing(f"save {self.path}"):
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
            if not _is_private(folder):
                return
            devices = executable.runtime_executable().local_devices()  # type: ignore[union-attr]
            code, arguments, results = serialize_executable.serialize(executable)
            if _LINKED_ON_LOWERING.search(code):
                return
            results = None if self.has_callers_code else results  # It may name the caller's types.
            place = devices[0].platform, [x.id for x in devices]
            payload = pickle.dumps((code, arguments, results, *place))
            # Written apart and then renamed, so that no other process sees half of a file.
            handle, unfinished = tempfile.mkstemp(_UNFINISHED, dir=folder)
            try:
                with open(handle, "wb") as file:
                    file.write(self._checksum(payload) + payload)
                os.replace(unfinished, self.path)
            finally:
                Path(unfinished).unlink(missing_ok=True)
            _trim(folder)

    def delete(self) -> None:
        with _never_failing(f"delete {self.path}"):
            self.path.unlink()

    def _checksum(self, payload: bytes) -> bytes:
        """It covers the name too, so that one program's file cannot pass for another's."""
        return hashlib.sha256(self.path.name.encode() + payload).digest()


def entry_for(program: object, place: Mesh | jax.Device) -> CacheEntry | None:
    """Where a program is kept, or None if it is not to be.

    `place` is where it runs if its arrays do not say.
    """
    with _never_failing("name a program"):
        # Several processes compile together, and would wait for one that had loaded instead.
        if os.environ.get("JAXMETRICS_CACHE") == "0" or jax.process_count() > 1:
            return None
        # A backend reads its variables once, and nothing tells whether that was before the change.
        if _SOURCE is None or _compiler_variables() != _VARIABLES_AT_IMPORT:
            return None
        folder, foreign = _folder(_chosen_folder), list[object]()
        where = place if isinstance(place, Mesh) else (place.platform, place.id)
        description = describe((program, where), unknown=foreign.append)
        if "://" in folder or any(isinstance(x, Held) for x in foreign):
            return None
        name = _hash(description, _SOURCE, _machine(), _settings())
        return CacheEntry(Path(folder, "programs", name + _SUFFIX), bool(foreign))
    return None


def _folder(chosen: str | None) -> str:
    """A path or a URL. It raises if that needs a home folder, and there is none."""
    variable = os.environ.get("JAXMETRICS_CACHE")
    folder = chosen or (variable != "0" and variable) or platformdirs.user_cache_dir("jaxmetrics")
    return folder if "://" in folder else str(Path(folder).expanduser())


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _hash_of_source(root: Path) -> str | None:
    with _never_failing("read the package's source"):
        files = sorted(x for x in root.rglob("*.py") if x.is_file())  # An editor leaves dead links.
        digest = hashlib.sha256()
        for file in files:
            digest.update(f"\0{file.relative_to(root)}\0".encode() + file.read_bytes())
        return digest.hexdigest() if files else None
    return None


def _compiler_variables() -> list[str | None]:
    return [os.environ.get(name) for name in _COMPILER_VARIABLES]


# Taken on import, since the files may be edited while this process still runs the old code.
_SOURCE = _hash_of_source(Path(__file__).parents[2])
_VARIABLES_AT_IMPORT = _compiler_variables()


@functools.cache
def _machine() -> tuple[object, ...]:
    """The libraries and the hardware, none of which change within a process."""
    versions = sys.version_info[:2], jax.__version__, jaxlib.__version__, np.__version__
    devices = [(x.device_kind, x.client.platform_version) for x in jax.devices()]
    # XLA may have read its flags before this package was imported. These are the ones in force.
    flags = get_compile_options(num_replicas=1, num_partitions=1).SerializeAsString()
    return versions, devices, flags, platform.system(), platform.machine(), _cpu()


def _cpu() -> list[str]:
    """Compiled code uses every instruction that its CPU has. Only Linux lists them."""
    if not (listing := Path("/proc/cpuinfo")).exists():
        return [platform.processor(), platform.node()]
    lines = listing.read_text().splitlines()
    return sorted({line for line in lines if line.startswith(_CPU_FACTS)})


def _settings() -> tuple[object, ...]:
    """Nearly all of JAX's settings, since nothing says which of them can change a program."""
    of_jax = sorted((name, str(x)) for name, x in jax.config.values.items() if "cache" not in name)
    return of_jax, _VARIABLES_AT_IMPORT


def _is_private(folder: Path) -> bool:
    """A program is machine code, so nobody else may have been able to write it."""
    status = folder.stat()
    return os.name == "nt" or (status.st_uid == os.getuid() and not status.st_mode & 0o077)


def _trim(folder: Path) -> None:
    """Delete the files that were used longest ago, until the rest fit in `MOST_BYTES`."""
    files = []
    for path in (x for x in folder.iterdir() if x.suffix in (_SUFFIX, _UNFINISHED)):
        with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
            files.append((path.stat(), path))
    size = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        if (size := size + status.st_size) >= MOST_BYTES:
            path.unlink(missing_ok=True)
