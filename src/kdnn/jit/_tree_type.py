"""The Numba type of a tree: a reference to a `Pin`, and the address of its words."""

import hashlib
import importlib.resources
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import NativeValue, make_attribute_wrapper, models, register_model, typeof_impl, unbox

from kdnn._kernels.compiler.sources import SOURCE_DIGEST
from kdnn.jit import _binding
from kdnn.kdtree import KDTree

_SOURCE_FILES = (importlib.resources.files("kdnn.jit") / f"_{name}.py" for name in ("binding", "methods", "tree_type"))
_DIGEST = hashlib.sha256(b"\0".join([SOURCE_DIGEST.encode(), *(file.read_bytes() for file in _SOURCE_FILES)]))


class KDTreeType(types.Type):
    """Its name has a digest of kdnn's code, so a function that was cached with another version does not match."""


TREE_TYPE = KDTreeType(f"kdnn.KDTree({_DIGEST.hexdigest()[:16]})")


@typeof_impl.register(KDTree)
def _get_tree_type(tree: KDTree, context: Any) -> KDTreeType:
    return TREE_TYPE


@register_model(KDTreeType)
class _TreeModel(models.StructModel):
    def __init__(self, manager: Any, tree_type: KDTreeType) -> None:
        members = [("meminfo", types.MemInfoPointer(types.voidptr)), ("words", types.CPointer(types.int64))]
        super().__init__(manager, tree_type, members)


make_attribute_wrapper(KDTreeType, "words", "_words")


@unbox(KDTreeType)
def _unbox_tree(tree_type: KDTreeType, tree_object: Any, unboxer: Any) -> NativeValue:
    context, builder, api = unboxer.context, unboxer.builder, unboxer.pyapi
    function = api.unserialize(api.serialize_object(_binding.pin_tree))
    pin = api.call_function_objargs(function, [tree_object])
    api.decref(function)
    tree = cgutils.create_struct_proxy(tree_type)(context, builder)
    with builder.if_then(cgutils.is_not_null(builder, pin)):
        address_object = api.object_getattr_string(pin, "address")
        address = api.long_as_voidptr(address_object)
        tree.meminfo = api.nrt_meminfo_new_from_pyobject(address, pin)
        tree.words = builder.bitcast(address, ir.IntType(64).as_pointer())
        api.decref(address_object)
        api.decref(pin)

    def raise_lost_error() -> None:
        """Numba drops an exception inside `prange`, and would return incomplete results."""
        error = builder.load(cgutils.gep(builder, tree.words, _binding.ERROR))
        with builder.if_then(cgutils.is_not_null(builder, error), likely=False):
            api.err_clear()
            api.call_method(pin, "raise_error")
            context.nrt.decref(builder, tree_type, tree._getvalue())
            builder.ret(api.get_null_object())

    return NativeValue(tree._getvalue(), is_error=cgutils.is_null(builder, pin), cleanup=raise_lost_error)
