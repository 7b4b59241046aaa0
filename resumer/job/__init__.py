"""Read and validate a job file."""
