"""Allocator and garbage collector settings for the Ray workers that run models."""

import ctypes
import gc
import platform

_MIB = 1 << 20
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # parameters of glibc's `mallopt`


def tune_memory() -> None:
    """Tune this process for batches of tensors. The change is permanent: never call it in a caller's process.

    By default glibc unmaps each large tensor, and the next batch faults the pages in again. A batch's many
    token lists also trigger frequent garbage collections, which traverse all of torch's objects.
    """
    gc.set_threshold(20_000)
    if platform.libc_ver()[0] == "glibc":
        for parameter, size_mib in ((_M_MMAP_THRESHOLD, 32), (_M_TOP_PAD, 64), (_M_TRIM_THRESHOLD, 128)):
            ctypes.CDLL(None).mallopt(parameter, size_mib * _MIB)
