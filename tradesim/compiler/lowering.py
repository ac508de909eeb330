"""Shortens compilation by generating less LLVM IR: a variable that is assigned once gets no slot on the stack.

Numba copies a variable from its slot at each use, and clears the slot after the last. For a tuple of a dozen arrays,
LLVM then splits each of those copies into a hundred instructions, only to remove them again.
"""

from collections import Counter
from typing import Any

from numba.core import ir
from numba.core.analysis import must_use_alloca
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering


class _LeanLower(Lower):
    """Numba's generator of LLVM IR, changed to keep more variables as plain LLVM values."""

    def _find_singly_assigned_variable(self) -> None:
        """Find the variables that need no slot: those that are assigned once, and before every use on every path."""
        super()._find_singly_assigned_variable()
        if self.context.enable_nrt:  # Counting references needs the slots.
            return
        assignments = Counter[str]()
        assigned_in = {}
        for label, block in self.blocks.items():
            for assignment in block.find_insts(ir.Assign):
                assignments[assignment.target.name] += 1
                assigned_in[assignment.target.name] = label
        names = {name for name, count in assignments.items() if count == 1} - must_use_alloca(self.func_ir.blocks)

        lifetime = self.func_ir.variable_lifetime
        dominators = lifetime.cfg.dominators()
        for label, used in lifetime.usedefs.usemap.items():
            # Blocks are translated in the order of their labels, and a value must exist before it is used.
            earlier = {dominator for dominator in dominators.get(label, ()) if dominator < label}
            names -= {name for name in used if assigned_in.get(name) not in earlier}
        self._singly_assigned_vars |= names

    def delvar(self, name: str) -> None:
        """Release a variable after its last use. Without reference counts, there is nothing to do."""
        if self.context.enable_nrt:
            super().delvar(name)


@register_pass(mutates_CFG=True, analysis_only=False)
class LeanLowering(NativeLowering):
    """The Numba compiler pass that turns a typed function into LLVM IR, with fewer stack slots."""

    _name = "lean_lowering"

    @property
    def lowering_class(self) -> Any:
        return _LeanLower
