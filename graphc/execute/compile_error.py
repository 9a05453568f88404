"""The error for source that a compiler refused: about the node whose kernel its message points into."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.backends.linking import Assembly
from graphc.graph.errors import CompileError
from graphc.plan.groups import Group
from graphc.toolchain.failures import CompilerFailed


def blamed(failure: CompilerFailed, assembly: Assembly, groups: Sequence[Group]) -> CompileError:
    if not groups:
        return failure
    suspect = failure.suspect(assembly.linked.functions)
    launches = ((group, x) for group, own in zip(groups, assembly.steps(), strict=True) for x in own)
    group, launch = next((pair for pair in launches if pair[1].function == suspect), (groups[0], None))
    if launch:
        error = CompileError(
            "its kernel" + f", by {launch.method}," * bool(launch.method) + " does not compile"
        )
    else:
        error = CompileError(
            "the module that its kernel opens does not compile",
            "the message points into no kernel; `graphc doctor` tests the compiler itself.",
        )
    error.node, error.details = group.head, failure.cause
    return error
