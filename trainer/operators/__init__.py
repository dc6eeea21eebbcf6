"""What the compiler cannot write well: attention, the experts' products, moving tokens, and the loss.

NAME.py defines an operator in PyTorch, which is what a CPU runs, and chooses at its top whether NAME_kernel.py (Triton)
or a library runs instead. libraries.py says what a device has. Kernel files are imported on first use, since Triton
exists only on Linux. Norms, SwiGLU and RoPE have no kernel: torch.compile fuses those of trainer/models/parts.py.
"""
