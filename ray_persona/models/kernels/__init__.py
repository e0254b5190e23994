"""Numba kernels: the CPU arithmetic between matmuls, fused into one pass over each row.

Each kernel has one signature: C-contiguous arrays, with float32 values and int64 indices. No kernel checks
bounds or allocates memory, so callers pass in the output and scratch arrays.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

# Numba invalidates its cache only when a function's own file changes, so key the directory by all sources.
_SOURCES = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
_CACHE_ROOT = numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
_CACHE_DIRECTORY = os.path.join(_CACHE_ROOT, "ray-persona", hashlib.sha256(_SOURCES).hexdigest()[:16])

# These fastmath flags let sums be reordered for vectorization, and still propagate NaN.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy", "_nrt": False}


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Make `function` a kernel that Python calls. It compiles on first use, and is cached if possible."""
    previous_directory, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _CACHE_DIRECTORY
    try:
        return numba.njit(function, cache=True, nogil=True, **_OPTIONS)
    except RuntimeError:  # no cache directory is writable
        return numba.njit(function, nogil=True, **_OPTIONS)
    finally:
        numba.config.CACHE_DIR = previous_directory


def device_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `function` an inlined helper that only kernels can call."""
    return numba.njit(function, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
