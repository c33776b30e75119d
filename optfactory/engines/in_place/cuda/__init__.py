"""The CUDA engine: one Triton kernel over a whole model. Importing this package imports Triton."""

from optfactory.engines.in_place.cuda.part import CudaPart

__all__ = ["CudaPart"]
