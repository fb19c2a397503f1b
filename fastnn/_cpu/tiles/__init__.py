"""What the kernels share: operands, tiles with halos, and cells."""
