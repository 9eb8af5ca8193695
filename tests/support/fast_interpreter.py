"""Spares Triton 3.6's interpreter three kinds of repeated work. No result changes."""

import dataclasses

import triton
from triton.language import core
from triton.runtime import interpreter


def install():
    if not triton.__version__.startswith("3.6."):
        return
    _skip_unread_overflow_checks()
    _patch_the_language_once_per_launch()
    _remember_types()


def _skip_unread_overflow_checks():
    """Each 32-bit operation is done again in 64 bits, for an assertion that is switched off."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_the_language_once_per_launch():
    """Each call of one device function by another searches all of `triton.language`."""
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes = {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_afresh(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _remember_types():
    """Each value's type and shape are built and checked anew."""
    build_type, build_tensor = core.block_type.__init__, core.tensor.__init__
    types, tensors = {}, {}

    def block_type(self, element_ty, shape):
        key = (element_ty.name, *map(int, shape))
        if key not in types:
            build_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            build_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    core.block_type.__init__, core.tensor.__init__ = block_type, tensor

    find, found = interpreter._get_np_dtype, {}

    def numpy_type(type):
        if type.name not in found:
            found[type.name] = find(type)
        return found[type.name]

    interpreter._get_np_dtype = numpy_type
