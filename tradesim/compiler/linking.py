"""Shortens compilation by having LLVM optimise each kernel once, as a whole.

By default Numba optimises every function three times and makes machine code of it, with all that it calls inlined. The
helper functions that kernels call (rules) nest deeply and only ever run inside a kernel, so most of that work is
wasted. Here each is kept as lightly simplified LLVM IR, and the kernel links them all in before one optimisation.
"""

import zlib
from types import SimpleNamespace
from typing import Any, ClassVar

import llvmlite.binding as llvm
from numba.core import ir, ir_utils
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.datamodel import default_manager, models
from numba.core.itanium_mangler import mangle
from numba.core.typed_passes import DumpParforDiagnostics, InlineOverloads, NativeLowering, NopythonRewrites
from numba.core.types.containers import NamedTuple, NamedUniTuple
from numba.core.untyped_passes import (
    FindLiterallyCalls,
    InlineClosureLikes,
    InlineInlinables,
    IRProcessing,
    LiteralPropagationSubPipelinePass,
    LiteralUnroll,
    MakeFunctionToJitFunction,
    WithLifting,
)

from tradesim.compiler.lowering import LeanLowering

_SKIPPED_PASSES = (
    # Kernels do no arithmetic on whole arrays, define no functions, and use neither `with` nor `prange`.
    *(NopythonRewrites, InlineClosureLikes, MakeFunctionToJitFunction, WithLifting, DumpParforDiagnostics),
    # They do not use `literally`, `literal_unroll` or `isinstance`.
    *(FindLiterallyCalls, LiteralUnroll, LiteralPropagationSubPipelinePass),
    # LLVM does their inlining.
    *(InlineInlinables, InlineOverloads),
)


class _PassAsStruct:
    """A mixin for Numba's data models that passes and returns a tuple as one LLVM struct.

    By default Numba unpacks and repacks a tuple at every call, which makes up a third of the generated LLVM IR.
    """

    def get_argument_type(self: Any) -> Any:
        return self.get_value_type()

    def as_argument(self, builder: Any, value: Any) -> Any:
        return value

    get_return_type = get_argument_type
    from_argument = as_argument
    as_return = as_argument
    from_return = as_argument


def _pass_tuples_as_structs(tuple_kind: type, default_model: type) -> None:
    """Make CPU code pass tradesim's named tuples as single structs. Other libraries and CUDA keep the default."""
    struct_model = type(default_model.__name__, (_PassAsStruct, default_model), {})

    def create_model(manager: Any, tuple_type: Any) -> Any:
        on_cpu = manager is default_manager
        if on_cpu and tuple_type.instance_class.__module__.startswith("tradesim"):
            return struct_model(manager, tuple_type)
        return default_model(manager, tuple_type)

    default_manager.register(tuple_kind, create_model)


_pass_tuples_as_structs(NamedTuple, models.TupleModel)
_pass_tuples_as_structs(NamedUniTuple, models.UniTupleModel)


class _SimplifiedLibrary(JITCodeLibrary):
    """A Numba code library that runs two cheap LLVM passes on each function, in place of a full optimisation."""

    def _optimize_functions(self, module: Any) -> None:
        """Shrink the module's functions, so that there is less code to inline later."""
        module.data_layout = self._codegen._data_layout
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, self._codegen._pass_builder())


class _RuleLibrary(_SimplifiedLibrary):
    """A Numba code library that keeps a helper function as LLVM IR for kernels to link, with no machine code."""

    codegen = SimpleNamespace(set_env=lambda *_: None)

    def finalize(self) -> None:
        for function in self._final_module.functions:
            if not function.is_declaration and function.linkage == llvm.Linkage.external:
                function.linkage = "linkonce_odr"
        self._finalized = True
        self._shared_module = self._final_module

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    def _get_module_for_linking(self) -> Any:
        """Return the function's LLVM module with all its callees linked in, for Numba's default pipeline."""
        module = self._final_module.clone()
        _link_callees(self, module)
        return module


class _KernelLibrary(_SimplifiedLibrary):
    """A Numba code library that links every function that a kernel calls into its LLVM IR, and optimises that once."""

    def finalize(self) -> None:
        _link_callees(self, self._final_module)
        self._linking_libraries.clear()
        super().finalize()

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == llvm.Linkage.linkonce_odr:
                function.linkage = "internal"
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


def _link_callees(library: Any, module: Any) -> None:
    """Link into the LLVM module every library that `library` calls, directly or not, each one once."""
    callees_first: dict[Any, None] = {}  # used as an ordered set

    def visit(caller: Any) -> None:
        if not isinstance(caller, _SimplifiedLibrary):  # Numba's own libraries already hold their callees
            return
        for callee in caller._linking_libraries:
            if callee not in callees_first:
                visit(callee)
                callees_first[callee] = None

    visit(library)
    # Callers go in before their callees, because the linker drops a function that nothing calls yet.
    for callee in reversed(callees_first):
        module.link_in(JITCodeLibrary._get_module_for_linking(callee), preserve=True)


@register_pass(mutates_CFG=False, analysis_only=False)
class _FoldFalse(FunctionPass):
    """A Numba compiler pass that replaces calls of predicates that are known to be false with the constant False.

    A named tuple class lists such predicates in its `ALWAYS_FALSE` attribute, and they are folded in any function that
    takes that class as an argument. Numba then prunes the branches that they guard before inferring types.
    """

    _name = "fold_false"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        false_rules: list[Any] = []
        for argument_type in state.args:
            argument_class = getattr(argument_type, "instance_class", None)
            false_rules += getattr(argument_class, "ALWAYS_FALSE", ())

        function_ir = state.func_ir
        for block in function_ir.blocks.values():
            for assignment in block.find_insts(ir.Assign):
                if getattr(assignment.value, "op", None) != "call":
                    continue
                callee = ir_utils.guard(ir_utils.get_definition, function_ir, assignment.value.func)
                if isinstance(callee, ir.Global) and callee.value in false_rules:
                    assignment.value = ir.Const(False, assignment.loc, use_literal_type=False)
        function_ir._definitions = ir_utils.build_definitions(function_ir.blocks)
        return True


class KernelCompiler(Compiler):
    """Numba's compiler pipeline for a kernel, changed to optimise the kernel and all that it calls only once."""

    library_class: ClassVar[type[_SimplifiedLibrary]] = _KernelLibrary

    def define_pipelines(self) -> Any:
        state = self.state
        state.library = self.library_class(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()

        (pipeline,) = super().define_pipelines()
        pipeline.add_pass_after(LeanLowering, NativeLowering)
        pipeline.passes = [entry for entry in pipeline.passes if entry[0] not in (*_SKIPPED_PASSES, NativeLowering)]
        pipeline.add_pass_after(_FoldFalse, IRProcessing)
        pipeline.finalize()
        return [pipeline]


def _short_name(name: str, argument_types: Any, *, abi_tags: Any = (), uid: int | None = None) -> str:
    """Return a function's name in LLVM. Numba's own spells out its arguments' fields, in thousands of letters."""
    return mangle(f"{name}_{zlib.crc32(str(argument_types).encode()):x}", (), uid=uid)


class RuleCompiler(KernelCompiler):
    """Numba's compiler pipeline for a function that only kernels call. It stops at LLVM IR."""

    library_class = _RuleLibrary
    _results: ClassVar[dict[Any, Any]] = {}

    def compile_extra(self, function: Any) -> Any:
        """Compile the function once for each set of argument types, and reuse that result.

        Numba would compile it again for each caller that has different options.
        """
        key = (function, self.state.args)
        if key not in self._results:
            self.state.targetctx = self.state.targetctx.subtarget(mangler=_short_name)
            self._results[key] = super().compile_extra(function)
        return self._results[key]._replace(metadata={})
