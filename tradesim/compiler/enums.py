"""The enums that compiled code uses.

Before version 0.68, Numba cannot index an array by a member of an `enum.IntEnum`.
Kernels see the members of this module's `IntEnum` as plain integers, so `array[Enum.MEMBER]` works on every version.
"""

import enum
from typing import Any

from numba import types
from numba.extending import typeof_impl


class _Metaclass(enum.EnumType):
    """Marks tradesim's enums, so that Numba's typing changes for them and for no other library's enums."""


class IntEnum(enum.IntEnum, metaclass=_Metaclass):  # noqa: TID251
    """An `enum.IntEnum` whose members are plain int64 values in compiled code, so that they can index arrays."""


def _type_of_class(enum_class: type[IntEnum], context: Any) -> types.Type:
    """Return the Numba type of an enum class, set up so that looking up one of its members gives an int64."""
    class_type = types.IntEnumClass(enum_class, types.int64)
    class_type.member_type = types.int64
    return class_type


def register_types(typeof: Any) -> None:
    """Make a compiler treat members of tradesim's enums as int64. Numba and numba-cuda each have a `typeof_impl`."""
    typeof.register(_Metaclass, _type_of_class)
    typeof.register(IntEnum, lambda member, context: types.int64)


register_types(typeof_impl)
