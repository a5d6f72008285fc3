"""tape beside PyTorch, JAX and DyNet. Run `python -m benchmarks`; README.md gives the method."""
