"""Has LLVM work on a kernel once, as a whole.

Left alone, Numba optimises each function three times and makes machine code of it, with all that it calls inlined.
Rules nest deeply and only ever run inside a kernel, so most of that is wasted.
"""

from types import SimpleNamespace
from typing import Any, ClassVar

import llvmlite.binding as llvm
from numba.core import ir, ir_utils
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.datamodel import default_manager, models
from numba.core.typed_passes import InlineOverloads, NopythonRewrites
from numba.core.types.containers import NamedTuple, NamedUniTuple
from numba.core.untyped_passes import InlineClosureLikes, IRProcessing

# Kernels do no arithmetic on whole arrays and define no functions, and LLVM does their inlining.
_NEEDLESS = (NopythonRewrites, InlineClosureLikes, InlineOverloads)


class _InOnePiece:
    """Numba takes a tuple apart for every call and return, and puts it together again: a third of all the code."""

    def get_argument_type(self: Any) -> Any:
        return self.get_value_type()

    def as_argument(self, builder: Any, value: Any) -> Any:
        return value

    get_return_type, from_argument, as_return, from_return = get_argument_type, as_argument, as_argument, as_argument


def _pass_ours_in_one_piece(kind: type, usual: type) -> None:
    whole = type(usual.__name__, (_InOnePiece, usual), {})

    def model(manager: Any, tuples: Any) -> Any:
        ours = manager is default_manager and tuples.instance_class.__module__.startswith("tradesim")  # not CUDA's
        return (whole if ours else usual)(manager, tuples)

    default_manager.register(kind, model)


_pass_ours_in_one_piece(NamedTuple, models.TupleModel)
_pass_ours_in_one_piece(NamedUniTuple, models.UniTupleModel)


class _Tidied(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """Only so that there is less to inline."""
        module.data_layout, passes = self._codegen._data_layout, llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, self._codegen._pass_builder())


class _Part(_Tidied):
    """It never becomes machine code of its own."""

    codegen = SimpleNamespace(set_env=lambda *_: None)

    def finalize(self) -> None:
        for function in self._final_module.functions:
            if not function.is_declaration and function.linkage == llvm.Linkage.external:
                function.linkage = "linkonce_odr"
        self._finalized, self._shared_module = True, self._final_module

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    def _get_module_for_linking(self) -> Any:
        """For a caller that is none of our kernels."""
        return _with_callees(self, self._final_module.clone())


def _with_callees(library: Any, module: Any) -> Any:
    def callees_first(caller: Any) -> None:
        for callee in caller._linking_libraries if isinstance(caller, _Tidied) else ():
            if callee not in found:
                callees_first(callee)
                found[callee] = None

    found: dict[Any, None] = {}
    callees_first(library)
    for callee in reversed(found):  # the linker drops what nothing calls yet
        module.link_in(JITCodeLibrary._get_module_for_linking(callee), preserve=True)
    return module


class _Whole(_Tidied):
    def finalize(self) -> None:
        _with_callees(self, self._final_module)
        self._linking_libraries.clear()
        super().finalize()

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == llvm.Linkage.linkonce_odr:
                function.linkage = "internal"
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


@register_pass(mutates_CFG=False, analysis_only=False)
class _FoldFalse(FunctionPass):
    """An argument's class may list the rules that are `ALWAYS_FALSE` of it. Numba drops what they guard, unread."""

    _name = "fold_false"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        classes = [getattr(kind, "instance_class", None) for kind in state.args]
        false, code = [rule for each in classes for rule in getattr(each, "ALWAYS_FALSE", ())], state.func_ir
        for block in code.blocks.values():
            for line in block.find_insts(ir.Assign):
                if getattr(line.value, "op", None) == "call":
                    callee = ir_utils.guard(ir_utils.get_definition, code, line.value.func)
                    if isinstance(callee, ir.Global) and callee.value in false:
                        line.value = ir.Const(False, line.loc, use_literal_type=False)
        code._definitions = ir_utils.build_definitions(code.blocks)
        return True


class KernelCompiler(Compiler):
    library: ClassVar[type[_Tidied]] = _Whole

    def define_pipelines(self) -> Any:
        self.state.library = self.library(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        self.state.library.enable_object_caching()
        (passes,) = super().define_pipelines()
        passes.passes = [each for each in passes.passes if each[0] not in _NEEDLESS]
        passes.add_pass_after(_FoldFalse, IRProcessing)
        passes.finalize()
        return [passes]


class RuleCompiler(KernelCompiler):
    library = _Part
    _done: ClassVar[dict[Any, Any]] = {}

    def compile_extra(self, function: Any) -> Any:
        """Once for each kind of arguments. Numba would do it again for each caller that has other options."""
        if (key := (function, self.state.args)) not in self._done:
            self._done[key] = super().compile_extra(function)
        return self._done[key]._replace(metadata={})
