"""The CPU engine: one Numba loop over a whole model. Importing this package imports Numba."""

from optfactory.engines.in_place.cpu.part import CpuPart

__all__ = ["CpuPart"]
