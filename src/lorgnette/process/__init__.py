"""The engine in a process of its own, so that HTTP, images and templates never take the GIL from it."""
