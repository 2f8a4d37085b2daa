"""What ops are made of: kernels, primitives and array namespaces."""
