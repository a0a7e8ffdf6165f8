"""The arithmetic, behind one interface: a torch reference and native CPU kernels."""
