"""The enums that compiled code uses.

Before version 0.68, Numba cannot index an array by a member of an `enum.IntEnum`.
Kernels see the members of this module's `IntEnum` as plain integers, so `array[Enum.MEMBER]` works on every version.
"""

import enum
from typing import Any

from numba import types
from numba.extending import typeof_impl


class _Metaclass(enum.EnumType):
    """Lets Numba tell these enums from all others, which it goes on typing in its own way."""


class IntEnum(enum.IntEnum, metaclass=_Metaclass):  # noqa: TID251
    """An `enum.IntEnum` whose members are of type int64 in a kernel."""


def _type_of_class(enum_class: type[IntEnum], context: Any) -> types.Type:
    kind = types.IntEnumClass(enum_class, types.int64)
    kind.member_type = types.int64
    return kind


def register_types(typeof: Any) -> None:
    """Tell a compiler's `typeof_impl` about these enums. Numba and numba-cuda each have their own."""
    typeof.register(_Metaclass, _type_of_class)
    typeof.register(IntEnum, lambda member, context: types.int64)


register_types(typeof_impl)
