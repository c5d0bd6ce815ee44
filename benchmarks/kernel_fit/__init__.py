"""The parts of benchmarks/fit_kernels.py."""
