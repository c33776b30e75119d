"""The executor for arrays that change in place, and its engines: array, CPU and CUDA."""
