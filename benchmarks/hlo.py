"""Counts what a compiled GPU program does, from its HLO text. The body of a loop counts once."""

import dataclasses
import math
import re
from typing import NamedTuple

# A kernel of nothing but these only moves numbers, or changes their type.
_MOVES = {"copy", "transpose", "slice", "concatenate", "pad", "convert", "bitcast-convert", "or"}
_FREE = {"parameter", "constant", "bitcast", "broadcast", "tuple", "get-tuple-element"}


class Instruction(NamedTuple):
    result: str  # As `f32[64,768]{1,0}`, or a tuple of such.
    operation: str
    rest: str  # The operands and the attributes.

    @property
    def bytes(self) -> int:
        arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", self.result)
        return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape))) for bits, shape in arrays)


@dataclasses.dataclass
class Counts:
    kernels: int = 0
    products: int = 0
    products_off_tensor_cores: int = 0
    copies: int = 0
    copied_bytes: int = 0
    gathered_bytes: int = 0

    def lines(self) -> list[str]:
        return [
            f"{self.kernels:,} kernels",
            f"{self.products:,} products, of which {self.products_off_tensor_cores:,} miss the tensor cores",
            f"{self.copies:,} kernels that only copy, transpose or convert, and write {self.copied_bytes / 1e9:.2f} GB",
            f"{self.gathered_bytes / 1e9:.2f} GB gathered on each device",
        ]


def count(text: str) -> Counts:
    computations = {
        name: {
            own_name: Instruction(*fields)
            for own_name, *fields in re.findall(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*)$", body, re.M)
        }
        for name, body in re.findall(r"^(?:ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", text, re.M | re.S)
    }
    counts = Counts()
    for instructions in computations.values():
        for one in instructions.values():
            if one.operation == "dot" or "__cublas" in one.rest:
                counts.products += 1
                counts.products_off_tensor_cores += not _uses_tensor_cores(one, instructions)
            if one.operation in ("all-gather", "all-gather-done"):
                counts.gathered_bytes += one.bytes
            if one.operation in ("fusion", "custom-call"):
                counts.kernels += 1
                called = re.search(r"calls=%([\w.-]+)", one.rest)
                work = {inner.operation for inner in computations[called[1]].values()} - _FREE if called else set()
                if work and work <= _MOVES:
                    counts.copies += 1
                    counts.copied_bytes += one.bytes
    return counts


def _uses_tensor_cores(product: Instruction, instructions: dict[str, Instruction]) -> bool:
    """All do but those of float32 factors at the highest precision, for which no algorithm is named."""
    left = instructions[re.search(r"%([\w.-]+)", product.rest)[1]]
    names_algorithm = re.search(r"algorithm=|ALG_DOT_", product.rest)
    return bool(not left.result.startswith("f32") or names_algorithm or "highest" not in product.rest.lower())
