"""Counts the kernel launches and memory traffic in the optimised HLO of a training loop."""

import dataclasses
import math
import re

OPCODES_WITHOUT_KERNEL = set(
    "after-all bitcast constant get-tuple-element opt-barrier parameter tuple".split()
)
COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, |$)")
LOOP_BODY = re.compile(r"body=%([\w.-]+)")
REFERENCE = re.compile(r"%([\w.-]+)")


@dataclasses.dataclass
class Profile:
    """Totals for one iteration. A conditional counts as its longest branch."""

    launches: int = 0
    traffic_bytes: int = 0  # each kernel's operands and results, once each
    conditionals: int = 0  # each one synchronizes with the host


def count_bytes(type_text):
    """Returns the size of an HLO type, such as `(f32[4,8], pred[])`."""
    return sum(
        math.prod(map(int, filter(None, sizes.split(","))))
        * (1 if dtype == "pred" else int(re.sub(r"\D", "", dtype)) // 8)
        for dtype, sizes in re.findall(r"(pred|[a-z]+\d+)\[([\d,]*)\]", type_text)
    )


def estimate_traffic(source, input_sizes, output_size):
    """Returns the bytes that a kernel with this HLO `source` reads and writes."""
    if re.search(r" (dynamic-update-slice|scatter)\(", source):  # in-place update
        return 2 * sum(size for size in input_sizes if size < max(input_sizes))
    if re.search(r" (dynamic-slice|gather|slice)\(", source):  # reads a slice of its input
        return output_size + sum(min(size, output_size) for size in input_sizes)
    return output_size + sum(input_sizes)


def is_dynamic_loop(line):
    return " while(" in line and "known_trip_count" not in line


def profile_iteration(hlo):
    """Returns the `Profile` of one iteration of the innermost loop with a dynamic trip count."""
    computations = COMPUTATION.findall(hlo)
    bodies = {name: body for _, name, body in computations}
    profile = Profile()

    def visit_computation(computation, trip_count):
        sizes = {}
        for line in bodies[computation].splitlines():
            name, type_text, opcode, operands = INSTRUCTION.match(line).groups()
            sizes[name] = count_bytes(type_text)
            callees = [reference for reference in REFERENCE.findall(line) if reference in bodies]
            if opcode == "while":
                length = int(re.search(r'"known_trip_count":\{"n":"(\d+)"', line)[1])
                visit_computation(LOOP_BODY.search(line)[1], trip_count * length)
            elif opcode in ("conditional", "call"):
                profile.conditionals += trip_count * (opcode == "conditional")
                visit_computation(max(callees, key=lambda callee: len(bodies[callee])), trip_count)
            elif opcode not in OPCODES_WITHOUT_KERNEL and not opcode.endswith("-done"):
                input_sizes = [sizes.get(operand, 0) for operand in REFERENCE.findall(operands)]
                source = bodies[callees[0]] if opcode == "fusion" else line
                profile.launches += trip_count
                profile.traffic_bytes += trip_count * estimate_traffic(
                    source, input_sizes, sizes[name]
                )

    loop_body = next(name for is_entry, name, _ in computations if is_entry)
    while loops := [line for line in bodies[loop_body].splitlines() if is_dynamic_loop(line)]:
        loop_body = LOOP_BODY.search(loops[-1])[1]
    visit_computation(loop_body, 1)
    return profile
