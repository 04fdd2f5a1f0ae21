"""Decides when glibc's heap keeps freed memory, and when it gives it back."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from malloc.h
KEEPING = {M_TRIM_THRESHOLD: -1, M_MMAP_MAX: 0}
# Setting anything ends glibc's own adjustment of its thresholds. These are the values at which that stops.
USUAL = {M_TRIM_THRESHOLD: 64 << 20, M_MMAP_THRESHOLD: 32 << 20, M_MMAP_MAX: 65536}
CAPPED = {M_MMAP_THRESHOLD: 256 << 10, M_MMAP_MAX: 65536}  # glibc maps a block only if the heap has no room for it
SETTLING_STEPS = 3
SLACK = 1.4  # how far resident memory may grow past what those steps needed


def trim_heap() -> None:
    """Hand freed memory back to the system, which glibc does not, so that it counts toward no later cell's peak."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Heap:
    """glibc hands large freed blocks back to the system, so every step would fault its gradients in page by page."""

    def __init__(self) -> None:
        self._libc: ctypes.CDLL | None = None  # while keeping
        self._steps, self._ceiling = 0, 0.0  # the ceiling is in bytes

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
        """Batches of varying size would fragment the heap without end, so past a ceiling it stops growing."""
        if self._libc is None:
            return
        self._steps += 1
        resident = psutil.Process().memory_info().rss
        if self._steps <= SETTLING_STEPS:
            self._ceiling = SLACK * resident
        elif resident > self._ceiling:
            for setting in CAPPED.items():
                self._libc.mallopt(*setting)
