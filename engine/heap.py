"""Decides when glibc's heap keeps freed memory, and when it gives it back."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from malloc.h
KEEPING = {M_TRIM_THRESHOLD: -1, M_MMAP_MAX: 0}
# Setting anything ends glibc's own adjustment of its thresholds. These are the values at which that stops.
USUAL = {M_TRIM_THRESHOLD: 64 << 20, M_MMAP_THRESHOLD: 32 << 20, M_MMAP_MAX: 65536}
CAPPED = {M_MMAP_THRESHOLD: 256 << 10, M_MMAP_MAX: 65536}  # glibc maps a block only if the heap has no room for it
GROWING_STEPS = 3


def trim_heap() -> None:
    """Hand freed memory back to the system, which glibc does not, so that it counts toward no later cell's peak."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Heap:
    """glibc hands large freed blocks back to the system, so every step would fault its gradients in page by page."""

    def __init__(self) -> None:
        self._libc: ctypes.CDLL | None = None  # while keeping
        self._steps = 0

    @contextmanager
    def keeping(self) -> Iterator[None]:
        if platform.libc_ver()[0] != "glibc":
            yield
            return
        self._libc = libc = ctypes.CDLL(None)
        for setting in KEEPING.items():
            libc.mallopt(*setting)
        try:
            yield
        finally:
            for setting in USUAL.items():
                libc.mallopt(*setting)
            trim_heap()
            self._libc, self._steps = None, 0

    def after_step(self) -> None:
        """Batches of varying size would fragment the heap without end, so it grows only in the first few steps."""
        self._steps += 1
        if self._libc and self._steps == GROWING_STEPS:
            for setting in CAPPED.items():
                self._libc.mallopt(*setting)
