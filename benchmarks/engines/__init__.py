"""One file per engine. Each has `run(job) -> Run` and is given a process of its own."""
