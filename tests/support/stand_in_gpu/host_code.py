"""Compiles for the CPU the LLVM IR that numba-cuda lowered for a GPU."""

import ctypes
import re
from functools import cache

from llvmlite import binding as llvm

from tests.support.stand_in_gpu import driver

ENTRY = "stand_in_thread"
# What has meaning only for a GPU.
GPU_ONLY = re.compile(r'\n(target (triple|datalayout)|!nvvm|@"?llvm\.used).*')
INTRINSICS = {
    r"llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.(\w)": r"stand_in_\1_\2",
    r'asm sideeffect "mov\.u32 \$0, %dynamic_smem_size;", "=r"': "@stand_in_shared_size",
    r"llvm\.nvvm\.barrier0": "stand_in_block_barrier",
    r"llvm\.nvvm\.bar\.warp\.sync": "stand_in_warp_barrier",
    r"llvm\.nvvm\.shfl\.sync\.i32": "shuffle_with_flag",
}
SHUFFLE = """
declare i32 @stand_in_shuffle(i32, i32, i32, i32)
define {i32, i1} @shuffle_with_flag(i32 %mask, i32 %mode, i32 %value, i32 %lane_bits, i32 %clamp) {
  %received = call i32 @stand_in_shuffle(i32 %mask, i32 %mode, i32 %value, i32 %lane_bits)
  %pair = insertvalue {i32, i1} {i32 0, i1 true}, i32 %received, 0
  ret {i32, i1} %pair
}
"""
# NVIDIA's maths library has the C library's functions, with `__nv_` before their names. These few are named otherwise.
C_NAMES = {
    "isnand": "__isnan",
    "isnanf": "__isnanf",
    "isinfd": "__isinf",
    "isinff": "__isinff",
    "isfinited": "__finite",
    "finitef": "__finitef",
}


class HostCode:
    """One kernel as CPU code. `address` is that of a function which runs one thread, given the launch's parameters."""

    def __init__(self, modules, kernel_name):
        kernel = llvm.parse_assembly(_for_cpu(modules[0])).get_function(kernel_name)
        entry = _entry(kernel_name, [str(argument.type) for argument in kernel.arguments])
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine())  # which owns the code
        for text in dict.fromkeys([*modules, SHUFFLE, entry]):
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(_object_code(text)))
        self._engine.finalize_object()
        self.address = self._engine.get_function_address(ENTRY)


def _new_machine():
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)


@cache  # there is a module for each function, and kernels have most of them in common
def _object_code(text):
    module = llvm.parse_assembly(_for_cpu(text))
    module.triple = llvm.get_process_triple()
    _resolve_symbols(module)
    return _new_machine().emit_object(module)


def _for_cpu(text):
    text = GPU_ONLY.sub("", text) + "\ndeclare i32 @stand_in_shared_size()"
    for intrinsic, replacement in INTRINSICS.items():
        text = re.sub(intrinsic, replacement, text)
    return text


def _entry(kernel_name, types):
    """Return the IR of a function that calls the kernel. As in a real launch, it is given each parameter's address."""
    lines = []
    for number, kind in enumerate(types):
        lines.append(f"%slot{number} = getelementptr ptr, ptr %parameters, i64 {number}")
        lines.append(f"%address{number} = load ptr, ptr %slot{number}")
        lines.append(f"%value{number} = load {kind}, ptr %address{number}")
    arguments = ", ".join(f"{kind} %value{number}" for number, kind in enumerate(types))
    body = "\n".join([*lines, f'call void @"{kernel_name}"({arguments})', "ret void"])
    return f'declare void @"{kernel_name}"({", ".join(types)})\ndefine void @{ENTRY}(ptr %parameters) {{\n{body}\n}}'


def _resolve_symbols(module):
    """Tell LLVM where the module's maths, intrinsics and shared memory are. It would crash on one that it lacked."""
    for variable in module.global_variables:
        if variable.is_declaration and variable.name.startswith("_cudapy_smem"):
            llvm.add_symbol(variable.name, ctypes.cast(driver.library().stand_in_shared, ctypes.c_void_p).value)
    for name in (function.name for function in module.functions if function.is_declaration):
        if name.startswith("__nv_"):
            short_name = name.removeprefix("__nv_")
            function = getattr(ctypes.CDLL("libm.so.6"), C_NAMES.get(short_name, short_name))
        elif name.startswith(("stand_in_", "llvm.nvvm.")):
            function = getattr(driver.library(), name)
        else:
            continue
        llvm.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
