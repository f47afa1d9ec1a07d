"""Compile kernel variants to object code, cache that code, and load it without importing Numba.

Only `codegen`, `pipeline`, `registration` and `wrapper` import Numba. They run on a cache miss, in a child process.
"""
