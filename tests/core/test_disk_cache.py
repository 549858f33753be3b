"""Programs on disk: a later process loads them, and never one that was made for other work."""

import collections
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jaxmetrics as jm
from jaxmetrics._src.core import disk_cache, programs
from tests.helpers.entry_points import ENTRY_POINTS

Y, P = np.random.default_rng(0).random((2, 50))
MSE = pytest.approx(np.mean((Y - P) ** 2))


@pytest.fixture(autouse=True, scope="module")
def without_jax_s_own_cache():
    """A developer may have it on, and a program that came from it is not stored again."""
    folder = jax.config.jax_compilation_cache_dir
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
        jax.config.update("jax_compilation_cache_dir", None)
        compilation_cache.reset_cache()
        yield
    jax.config.update("jax_compilation_cache_dir", folder)
    compilation_cache.reset_cache()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache. No program stays in memory, so each call starts as in a new process."""
    monkeypatch.setenv("JAXMETRICS_CACHE", str(tmp_path / "cache"))
    # `--hasty` sets flags after the import.
    monkeypatch.setattr(disk_cache, "_VARIABLES_AT_IMPORT", disk_cache._compiler_variables())
    monkeypatch.setattr(programs, "_slot", lambda *key: programs._Slot())
    folder, compile_lowered = tmp_path / "cache" / "programs", jax.stages.Lowered.compile
    found = SimpleNamespace(folder=folder, files=lambda: sorted(folder.glob("*")), compiled=0)
    found.code = []

    def counted(lowered):
        found.compiled += 1
        found.code.append(lowered.as_text())
        return compile_lowered(lowered)

    monkeypatch.setattr(jax.stages.Lowered, "compile", counted)
    return found


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_an_entry_point_compiles_once_and_gives_the_same_bits(entry, cache):
    first = np.asarray(entry(jm.mse, Y, P))
    compiled = cache.compiled
    assert first == MSE
    assert np.asarray(entry(jm.mse, Y, P)).tobytes() == first.tobytes()
    assert cache.compiled == compiled == len(cache.files()) > 0


def another_machine(field, value):
    def change(patch):
        patch.setattr(*field, value)
        patch.setattr(disk_cache, "_machine", disk_cache._machine.__wrapped__)

    return change


def with_fast_math(**sizes):
    options = jax.extend.backend.get_compile_options(**sizes)
    options.executable_build_options.debug_options.xla_cpu_enable_fast_math = True
    return options


CHANGES = {
    "our source": lambda patch: patch.setattr(disk_cache, "_SOURCE", "edited"),
    "JAX's version": another_machine((jax, "__version__"), "0.0.1"),
    "jaxlib's version": another_machine((disk_cache.jaxlib, "__version__"), "0.0.1"),
    "the CPU": another_machine((disk_cache, "_cpu"), lambda: ["another"]),
    "XLA's flags in force": another_machine((disk_cache, "get_compile_options"), with_fast_math),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_program_is_not_loaded_after_a_change_of(change, cache, monkeypatch):
    jm.mse(Y, P)
    CHANGES[change](monkeypatch)
    assert jm.mse(Y, P) == MSE
    assert cache.compiled == len(cache.files()) == 2


def test_nothing_is_kept_after_a_change_of_flags_that_may_not_be_in_force(cache, monkeypatch):
    jax.devices()
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    assert jm.mse(Y, P) == MSE
    assert not cache.files()


def test_x64_and_other_settings_have_programs_of_their_own(cache):
    labels = np.array([0, 1, 1], np.int32)  # These reach the program alike in either mode.
    assert jm.accuracy(labels, labels).dtype == np.float32
    with jax.enable_x64(True):
        assert jm.accuracy(labels, labels).dtype == np.float64
    with jax.default_matmul_precision("bfloat16"):
        jm.accuracy(labels, labels)
    assert cache.compiled == len(cache.files()) == 3


def test_every_file_of_the_source_counts(tmp_path):
    root = shutil.copytree(Path(jm.__file__).parent, tmp_path / "jaxmetrics")
    assert disk_cache._hash_of_source(root) == disk_cache._SOURCE
    with (root / "_src" / "core" / "sums.py").open("a") as file:
        file.write("\n")
    assert disk_cache._hash_of_source(root) != disk_cache._SOURCE


@pytest.mark.parametrize(
    "make",
    [
        lambda scale: jm.derive("scaled", lambda mse: mse * scale, jm.mse),
        lambda scale: jm.define_metric("scaled", lambda y, p: (y - p) ** 2 * scale),
        lambda scale: jm.define_metric("scaled", lambda y, p: (y - p) ** 2 * np.full(1, scale)[0]),
    ],
)
def test_the_caller_s_function_is_known_by_what_it_computes(make, cache):
    for scale in 1.0, 10.0, 1.0:
        assert make(scale)(Y, P) / scale == MSE
    assert cache.compiled == 2


def test_a_jitted_function_that_read_a_new_value_at_a_new_size_misleads_no_later_process(cache):
    def script():
        return jm.define_metric("scaled", jax.jit(lambda x: x * settings.scale))

    settings = SimpleNamespace(scale=1.0)
    metric, many = script(), np.ones(600)
    assert metric(np.ones(5)) == 1
    settings.scale = 10.0
    assert metric(many) == 10
    settings.scale = 1.0
    assert script()(many) == 1


def test_a_primitive_is_known_by_its_lowering(cache):
    def script(scale):
        scaled = Primitive("scaled")
        scaled.def_abstract_eval(lambda x: x)
        mlir.register_lowering(scaled, mlir.lower_fun(lambda x: x * scale, multiple_results=False))
        return jm.define_metric("scaled", scaled.bind)(np.ones(5))

    assert [script(scale) for scale in (1.0, 10.0, 1.0)] == [1, 10, 1]
    assert cache.compiled == 2


def test_a_result_has_the_caller_s_type_of_today(cache):
    for _ in range(2):
        Pair = collections.namedtuple("Pair", ["mse", "twice"])
        result = jm.derive("pair", lambda mse, Pair=Pair: Pair(mse, 2 * mse), jm.mse)(Y, P)
        assert (type(result), result.mse) == (Pair, MSE)
    assert cache.compiled == 1


def test_linear_algebra_is_not_kept(cache):
    metric = jm.define_metric("determinant", lambda x: jnp.linalg.slogdet(x)[1])
    assert metric(np.stack([np.eye(4)] * 2)) == 0
    assert not cache.files()


def test_a_function_that_calls_back_or_holds_data_is_not_kept(cache):
    table = np.arange(1000.0)
    assert jm.define_metric("held", lambda i: jnp.asarray(table)[i])(np.array([3, 5])) == 4
    assert jm.python_metric(lambda y, p: np.mean((y - p) ** 2))(Y, P) == MSE
    assert not cache.files()


def test_a_program_is_the_same_for_any_ids_and_data_so_its_file_holds_none(cache):
    """Machine code hides its constants from a search of the file's bytes."""
    for ids in [70001, 70003, 70002], [81234, 85678, 83456]:
        table = {"id": jnp.asarray(ids), "x": np.array(ids, float)}
        metrics = {
            "per": jm.per(jm.on(jm.mean, "x"), "id", values=ids),
            "recall": jm.on(jm.recall, "id", "id", labels=ids, average=None),
        }
        assert jax.tree.leaves(metrics["per"](table))[0].tolist() == ids
        assert metrics["recall"](table).tolist() == [1, 1, 1]
    assert len(cache.code) == len(cache.files()) == 4
    bodies = [code.partition("\n")[2] for code in cache.code]  # Without the name.
    assert bodies[:2] == bodies[2:]


def test_a_file_that_loads_but_does_not_run_is_deleted(cache, monkeypatch):
    def broken(*leaves):
        raise jax.errors.JaxRuntimeError("NOT_FOUND: Function not found")

    first = jm.bootstrap(0, jm.mse, Y, P, n_resamples=19)
    monkeypatch.setattr(disk_cache.serialize_executable, "deserialize_and_load", lambda *_: broken)
    again = jm.bootstrap(0, jm.mse, Y, P, n_resamples=19)
    np.testing.assert_array_equal(again.replicates, first.replicates)
    assert (cache.compiled, cache.files()) == (6, [])


@pytest.mark.parametrize(
    "damage",
    [lambda x: x[: len(x) // 2], lambda x: b"", lambda x: x[:-9] + bytes([x[-9] ^ 1]) + x[-8:]],
    ids=["truncated", "empty", "one bit"],
)
def test_a_damaged_file_is_replaced(damage, cache):
    jm.mse(Y, P)
    (file,) = cache.files()
    file.write_bytes(damage(file.read_bytes()))
    assert jm.mse(Y, P) == jm.mse(Y, P) == MSE
    assert cache.compiled == 2


def test_one_program_s_file_does_not_pass_for_another_s(cache):
    jm.mse(Y, P)
    (of_mse,) = cache.files()
    jm.mae(Y, P)
    (of_mae,) = set(cache.files()) - {of_mse}
    shutil.copy(of_mae, of_mse)
    assert jm.mse(Y, P) == MSE


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_the_folder_is_private_and_is_not_used_if_others_can_write_to_it(cache):
    jm.mse(Y, P)
    assert cache.folder.stat().st_mode & 0o777 == 0o700
    cache.folder.chmod(0o777)
    jm.mse(Y, P), jm.mae(Y, P)
    assert (cache.compiled, len(cache.files())) == (3, 1)


def test_a_read_only_folder_is_read_and_not_written(cache, monkeypatch):
    def refuse(*args, **options):  # The superuser may write whatever a folder's mode is.
        raise PermissionError

    jm.mse(Y, P)
    monkeypatch.setattr(disk_cache.tempfile, "mkstemp", refuse)
    monkeypatch.setattr(Path, "touch", refuse)
    assert jm.mse(Y, P) == MSE
    assert jm.mae(Y, P) == pytest.approx(np.abs(Y - P).mean())
    assert (cache.compiled, len(cache.files())) == (2, 1)


def test_a_folder_that_cannot_be_made_is_done_without(cache):
    cache.folder.parent.write_text("a file")
    assert jm.mse(Y, P) == MSE


@pytest.fixture
def jax_settings(monkeypatch):
    """What `enable_compilation_cache` asks of JAX, which is kept from acting on it."""
    settings = {}
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(disk_cache.compilation_cache, "reset_cache", lambda: None)
    monkeypatch.setattr(disk_cache, "_chosen_folder", None)
    return settings


@pytest.mark.skipif(os.name == "nt", reason="Windows has no passwd")
def test_a_user_with_no_home_does_without(cache, jax_settings, monkeypatch, tmp_path):
    for name in "JAXMETRICS_CACHE", "HOME", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    jm.enable_compilation_cache()
    assert jm.mse(Y, P) == MSE
    assert not jax_settings
    assert not list(tmp_path.iterdir())


def test_jax_s_cache_goes_to_the_variable_s_folder(cache, jax_settings):
    jm.enable_compilation_cache()
    jm.mse(Y, P)
    assert jax_settings["jax_compilation_cache_dir"] == str(cache.folder.parent)
    assert len(cache.files()) == 1


def test_a_url_serves_jax_s_cache_alone(cache, jax_settings, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    jm.enable_compilation_cache("gs://bucket/folder")
    assert jm.mse(Y, P) == MSE
    assert jax_settings["jax_compilation_cache_dir"] == "gs://bucket/folder"
    assert not list(tmp_path.iterdir())


def test_nothing_is_kept_if_the_cache_is_off(cache, monkeypatch, tmp_path):
    monkeypatch.setenv("JAXMETRICS_CACHE", "0")
    monkeypatch.chdir(tmp_path)
    jm.mse(Y, P), jm.mse(Y, P)
    assert cache.compiled == 2
    assert not list(tmp_path.iterdir())


def test_the_programs_that_were_used_longest_ago_make_room(cache, monkeypatch):
    jm.mse(Y, P)
    (used_again,) = cache.files()
    old, not_ours = cache.folder / "old.program", cache.folder / "notes.txt"
    for age, path in enumerate([old, not_ours]):
        path.write_bytes(bytes(10**6))
        os.utime(path, (10 - age, 10 - age))
    os.utime(used_again, (1, 1))
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 10**6 + used_again.stat().st_size + 1)
    jm.mse(Y, P), jm.mae(Y, P)
    assert (used_again.exists(), old.exists(), not_ours.exists()) == (True, False, True)
    assert len(cache.files()) == 3


SCRIPT = """
import json, jax, numpy as np, jaxmetrics as jm

events, settings = [], dict(jax.config.values)
jax.monitoring.register_event_duration_secs_listener(lambda name, _, **x: events.append((name, x)))
y, p = np.random.default_rng(0).random((2, 50))
found = jm.bootstrap(0, jm.mse, y, p, n_resamples=99)
assert jax.config.values == settings
steps = [name for name, x in events if "compile" in name and x.get("fun_name") != "<lambda>"]
bits = [np.asarray(x).tolist() for x in jax.tree.leaves(found)]
print(json.dumps({"steps": steps, "bits": bits}))
"""


def run_at_once(count, **variables):
    settings = {k: v for k, v in os.environ.items() if k != "JAXMETRICS_CACHE"} | variables
    command, root = [sys.executable, "-c", SCRIPT], Path(__file__).parents[2]
    processes = [
        subprocess.Popen(command, cwd=root, env=settings, stdout=subprocess.PIPE)
        for _ in range(count)
    ]
    return [json.loads(process.communicate()[0]) for process in processes]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="moves the user's folder by XDG_CACHE_HOME")
def test_eight_processes_fill_the_default_folder_and_a_ninth_traces_nothing(tmp_path):
    first = run_at_once(8, XDG_CACHE_HOME=str(tmp_path))
    (later,) = run_at_once(1, XDG_CACHE_HOME=str(tmp_path))
    (without,) = run_at_once(1, JAXMETRICS_CACHE="0")
    assert {path.suffix for path in (tmp_path / "jaxmetrics/programs").iterdir()} == {".program"}
    assert without["steps"]
    assert not later["steps"]
    assert all(run["bits"] == without["bits"] for run in (*first, later))


@pytest.mark.slow
def test_programs_that_came_from_jax_s_cache_fail_no_later_process(tmp_path):
    both = {
        "JAXMETRICS_CACHE": str(tmp_path),
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    (first,) = run_at_once(1, **both)
    shutil.rmtree(tmp_path / "programs")
    for _ in range(2):
        assert run_at_once(1, **both)[0]["bits"] == first["bits"]
