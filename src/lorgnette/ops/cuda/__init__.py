"""The ops on a GPU. Importing the modules of this package needs Triton."""
