"""All code that Numba compiles. Importing it does not import Numba; see `compiler`."""
