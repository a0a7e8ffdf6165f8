"""One model in several processes, for tensor and pipeline parallelism.

The engine's own process is rank 0, the leader. It starts the other ranks, the followers, which hold
only decoder layers. Messages go to them over a socket, and tensors over torch.distributed.
"""
