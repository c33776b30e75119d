"""The in-place executor on an accelerator, where a step's scalars are PyTorch tensors."""
