"""What lorgnette needs of the operating system: child processes, threads, cores and a log."""
