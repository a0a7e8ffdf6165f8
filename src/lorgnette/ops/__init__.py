"""The arithmetic of a model, behind one interface (`interface.py`) with three backends.

`reference.py` is plain float32 torch, `native.py` calls the CPU kernels in csrc/, and `cuda/`
runs on a GPU. `choice.py` picks one of them.
"""
