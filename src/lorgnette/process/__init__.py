"""The engine in a process of its own, where HTTP, images and templates cannot take its GIL."""
