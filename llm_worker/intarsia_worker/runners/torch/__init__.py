"""The decoder in Torch, over a paged KV pool: on a CPU, CUDA, Intel XPU or Kunlun."""
