"""The machine's limits, threads and child processes."""
