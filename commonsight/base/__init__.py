"""Code that every layer uses: array types, JIT compilation, paths, formatting and stored keys."""
