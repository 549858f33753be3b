"""Compiled programs in the user's cache folder, which a later process loads without tracing.

Loading the wrong program would give wrong numbers. So a file's name is a hash of all that went into
its program, and a program with any part that cannot be put into words is not kept. Whatever goes
wrong with a file, the caller compiles as if there were no cache.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import platform
import sys
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

import jax
import jaxlib
import numpy as np
import platformdirs
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from jaxmetrics._src.core.fingerprints import portable_text

MOST_BYTES = 2**30

_logger = logging.getLogger("jaxmetrics")
_chosen_folder: Path | None = None  # By `enable_compilation_cache`.
_COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "NVIDIA_TF32_OVERRIDE")
_CPU_FACTS = ("model name", "flags", "Features", "CPU implementer", "CPU part", "isa", "cpu\t")
_SUFFIX, _UNFINISHED = ".program", ".part"
# JAX links these routines only while it lowers a call of one, so a loaded program would crash.
_LINKED_ON_LOWERING = b"lapack_"

_this_thread = threading.local()


def _notice_hit_of_jax_s_cache(event: str, **details: object) -> None:
    if event == "/jax/compilation_cache/cache_hits":
        _this_thread.took_from_jax = True


jax.monitoring.register_event_listener(_notice_hit_of_jax_s_cache)


def enable_compilation_cache(directory: str | os.PathLike[str] | None = None) -> None:
    """Keep the programs of your own `jit` on disk too, beside those of this package.

    The package keeps its own programs without being asked. This points that cache and JAX's
    persistent cache at `directory`, by default `jaxmetrics` in the user's cache folder, and lets
    JAX keep programs however quickly they compiled. Call it before the first metric. It is the
    only function here that changes JAX's configuration, and it does so for the whole process.
    """
    global _chosen_folder
    directory = platformdirs.user_cache_dir("jaxmetrics") if directory is None else directory
    _chosen_folder = Path(directory).expanduser()
    jax.config.update("jax_compilation_cache_dir", os.path.expanduser(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()  # JAX decides only once whether it has a cache.


class CacheEntry(NamedTuple):
    """The file of one program. It holds a checksum, and then the pickled program."""

    path: Path

    def load(self) -> jax.stages.Compiled | None:
        try:
            if not (self.path.exists() and _is_private(self.path.parent)):
                return None
            contents = self.path.read_bytes()
            checksum, payload = contents[:32], contents[32:]
            if checksum != self._checksum(payload):
                return None
            (code, arguments, results), backend, ids = pickle.loads(payload)
            by_id = {device.id: device for device in jax.devices(backend)}
            loaded = serialize_executable.deserialize_and_load(
                code, arguments, results, backend, [by_id[i] for i in ids]
            )
        except Exception:
            _logger.debug("Could not load %s.", self.path, exc_info=True)
            return None
        with contextlib.suppress(OSError):
            self.path.touch()  # Those that were used longest ago are the first to go.
        return loaded

    def compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        """It is saved at once, since some programs cannot be saved after they have run."""
        _this_thread.took_from_jax = False
        executable = lowered.compile()
        # A program from JAX's own cache is written without its machine code, and would not run.
        if not _this_thread.took_from_jax:
            self._save(executable)
        return executable

    def _save(self, executable: jax.stages.Compiled) -> None:
        folder = self.path.parent
        try:
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
            if not _is_private(folder):
                return
            devices = executable.runtime_executable().local_devices()  # type: ignore[union-attr]
            serialized = serialize_executable.serialize(executable)
            payload = pickle.dumps((serialized, devices[0].platform, [x.id for x in devices]))
            if _LINKED_ON_LOWERING in payload:
                return
            # Written apart and then renamed, so that no other process sees half of a file.
            handle, unfinished = tempfile.mkstemp(_UNFINISHED, dir=folder)
            try:
                with open(handle, "wb") as file:
                    file.write(self._checksum(payload) + payload)
                os.replace(unfinished, self.path)
            finally:
                Path(unfinished).unlink(missing_ok=True)
            _trim(folder)
        except Exception:
            _logger.debug("Could not save %s.", self.path, exc_info=True)

    def _checksum(self, payload: bytes) -> bytes:
        """It covers the name too, so that one program's file cannot pass for another's."""
        return hashlib.sha256(self.path.name.encode() + payload).digest()


def entry_for(program: object, place: Mesh | jax.Device) -> CacheEntry | None:
    """Where a program is kept, or None if it is not to be.

    `place` is where it runs if its arrays do not say.
    """
    chosen = os.environ.get("JAXMETRICS_CACHE")
    # Several processes compile together, and would wait for one that had loaded instead.
    if chosen == "0" or _SOURCE is None or jax.process_count() > 1:
        return None
    where = place if isinstance(place, Mesh) else (place.platform, place.id)
    if (text := portable_text((program, where))) is None:
        return None
    key = hashlib.sha256(repr((text, _SOURCE, _machine(), _settings())).encode()).hexdigest()
    folder = _chosen_folder or chosen or platformdirs.user_cache_dir("jaxmetrics")
    return CacheEntry(Path(os.path.expanduser(folder)) / "programs" / (key + _SUFFIX))


def _hash_of_source(root: Path) -> str | None:
    files = sorted(x for x in root.rglob("*.py") if x.is_file())  # An editor may leave dead links.
    digest = hashlib.sha256()
    for file in files:
        digest.update(f"\0{file.relative_to(root)}\0".encode() + file.read_bytes())
    return digest.hexdigest() if files else None


# Taken on import, since the files may be edited while this process still runs the old code.
_SOURCE = _hash_of_source(Path(__file__).parents[2])


@functools.cache
def _machine() -> tuple[object, ...]:
    """The libraries and the hardware, none of which change within a process."""
    versions = sys.version_info[:2], jax.__version__, jaxlib.__version__, np.__version__
    devices = [(x.device_kind, x.client.platform_version) for x in jax.devices()]
    return versions, devices, platform.system(), platform.machine(), _cpu()


def _cpu() -> list[str]:
    """Compiled code uses every instruction that its CPU has. Only Linux lists them."""
    if not (listing := Path("/proc/cpuinfo")).exists():
        return [platform.processor(), platform.node()]
    lines = listing.read_text().splitlines()
    return sorted({line for line in lines if line.startswith(_CPU_FACTS)})


def _settings() -> tuple[object, ...]:
    """Nearly all of JAX's settings, since nothing says which of them can change a program."""
    of_jax = sorted((name, str(x)) for name, x in jax.config.values.items() if "cache" not in name)
    return of_jax, [os.environ.get(name) for name in _COMPILER_VARIABLES]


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
