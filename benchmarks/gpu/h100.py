"""Compile for an H100 with no device, and read what the compiler made.

It needs JAX's CUDA plugin, which `python tasks.py h100` installs apart from the other packages.
"""

import math
import re
import tempfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

BYTES_A_SECOND = 3.35e12

_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(,.*)?$", re.M)
_NO_WORK = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}


class Instruction(NamedTuple):
    name: str
    shape: str
    operation: str
    operands: list[str]
    attributes: str

    @property
    def size(self) -> int:
        """Of its results, in bytes."""
        return sum(
            int(re.sub(r"\D", "", kind) or 8) // 8 * math.prod(map(int, re.findall(r"\d+", axes)))
            for kind, axes in _ARRAY.findall(self.shape)
        )


class Step(NamedTuple):
    """A kernel, or a loop of unknown length, which is counted as if it took one turn."""

    instruction: Instruction
    runs: int
    bytes_moved: int


class Program(NamedTuple):
    text: str
    ptx: str
    temporaries: int

    @property
    def kernels(self) -> list[Step]:
        return [step for step in steps(self.text) if step.instruction.operation != "while"]

    @property
    def open_loops(self) -> int:
        """How often a loop starts that must ask the host whether to go on."""
        return sum(x.runs for x in steps(self.text) if x.instruction.operation == "while")

    @property
    def compare_and_swaps(self) -> int:
        return len(re.findall(r"\batom\.\S*cas\b", self.ptx))


def is_available() -> bool:
    return any(find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def compile_for_h100(function: Callable[..., Any], *arrays: Any) -> Program:
    import jax
    from jax.experimental import topologies

    target = Path(__file__).with_suffix(".txtpb").read_text("utf-8")
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    there = jax.sharding.SingleDeviceSharding(topology.devices[0])
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), arrays)
    with tempfile.TemporaryDirectory() as folder:
        # The radix sort asks a real device how much scratch memory it needs.
        options = {"xla_dump_to": folder, "xla_gpu_enable_cub_radix_sort": False}
        options["xla_gpu_disable_gpuasm_optimizations"] = True  # Nothing past the PTX is read.
        compiled = jax.jit(function).lower(*shapes).compile(options)
        ptx = "".join(path.read_text("utf-8") for path in Path(folder).glob("*.ptx"))
    return Program(compiled.as_text(), ptx, compiled.memory_analysis().temp_size_in_bytes)


def steps(text: str) -> Iterator[Step]:
    """What an optimised program runs. A kernel reads each operand and writes each result once."""
    bodies = {
        name: {
            found[0]: Instruction(*found[:3], re.findall(r"%([\w.-]+)", found[3]), found[4])
            for found in _INSTRUCTION.findall(body)
        }
        for name, body in re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S)
    }

    def walk(name: str, runs: int) -> Iterator[Step]:
        for x in bodies[name].values():
            called = re.search(r"(?:body|calls|to_apply)=%([\w.-]+)", x.attributes)
            if x.operation == "while":
                turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', x.attributes)
                if not turns:
                    yield Step(x, runs, 0)
                yield from walk(called[1], runs * int(turns[1]) if turns else runs)
            elif x.operation == "conditional":  # Ours keep what is rare for the later branches.
                yield from walk(re.search(r"computations?=\{?%([\w.-]+)", x.attributes)[1], runs)
            elif x.operation == "call":
                yield from walk(called[1], runs)
            elif x.operation == "fusion":
                yield Step(x, runs, _fused_bytes(x, list(bodies[called[1]].values())))
            elif x.operation not in _NO_WORK:
                yield Step(x, runs, x.size + sum(bodies[name][y].size for y in x.operands))

    return walk(re.search(r"^ENTRY %(\S+)", text, re.M)[1], 1)


def _fused_bytes(fusion: Instruction, inside: list[Instruction]) -> int:
    """An operand that is only sliced is read in part, and one that is updated in place too."""
    sizes, moved = {x.name: x.size for x in inside}, fusion.size
    for parameter in (x for x in inside if x.operation == "parameter"):
        users = [x for x in inside if parameter.name in x.operands]
        kinds = {x.operation if x.operands[0] == parameter.name else None for x in users}
        if kinds == {"dynamic-update-slice"}:
            moved += sizes[users[0].operands[1]] - parameter.size
        elif kinds <= {"slice", "dynamic-slice"}:
            moved += min(parameter.size, sum(x.size for x in users))
        else:
            moved += parameter.size
    return moved
