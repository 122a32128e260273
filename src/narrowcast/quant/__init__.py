"""Rounding, scaling and quantized tensors: the arithmetic that every backend must reproduce."""
