"""Lets a CPU kernel ask for memory before it needs it."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def prefetch(typing_context: Any, address: Any = None) -> Any:
    """Ask the CPU to bring the memory at this address into its cache, without waiting for it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = cgutils.voidptr_t
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        for_reading = int32(0)
        in_all_cache_levels = int32(3)
        as_data = int32(1)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), for_reading, in_all_cache_levels, as_data])
        return context.get_dummy_value()

    return numba.void(numba.int64), generate
