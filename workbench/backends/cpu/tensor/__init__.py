"""Kernels for tensors of any rank: element-wise chains, reductions and matrix products, fused through views."""
