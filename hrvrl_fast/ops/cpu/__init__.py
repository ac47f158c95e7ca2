"""Fused Numba kernels for the encoder and the segmenter on a CPU. Their references are in `ops.reference`.

A task takes a tile of 8 x 16 pixels through a whole block while the tile is in the core's cache. Between blocks, a
feature map is fp32 [B, H, W, C]. Within a block, no intermediate value is written to main memory.
"""
