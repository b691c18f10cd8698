"""Int8 transformer kernels, compiled through LLVM for the CPU at hand. See README.md here."""
