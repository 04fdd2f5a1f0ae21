"""Keeps the memory that one training step frees for the next."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from malloc.h
KEEPING = {M_TRIM_THRESHOLD: -1, M_MMAP_MAX: 0}
# Setting anything ends glibc's own adjustment of its thresholds. These are the values at which that stops.
USUAL = {M_TRIM_THRESHOLD: 64 << 20, M_MMAP_THRESHOLD: 32 << 20, M_MMAP_MAX: 65536}


@contextmanager
def reusing_memory() -> Iterator[None]:
    """glibc hands large freed blocks back to the system, so every step would fault its gradients in page by page."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in KEEPING.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
