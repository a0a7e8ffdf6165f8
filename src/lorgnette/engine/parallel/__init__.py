"""One model in several processes. The engine's own is rank 0, and starts the others, which hold only decoder layers."""
