"""The decoder in Torch, over a paged KV pool: on a CPU, CUDA, Intel XPU or Kunlun."""

import os

# Read when torch loads. OpenMP's long default spin makes steps ten times slower once an encoder shares
# the cores; this one still spans the gap between two operations.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")
