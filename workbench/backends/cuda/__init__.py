"""Integer products on tensor cores, in Triton, and PyTorch on the device for the rest."""
