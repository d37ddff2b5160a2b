"""The benchmarks that produce docs/results.md. Run each from the repository root as `python -m benchmarks.NAME`."""
