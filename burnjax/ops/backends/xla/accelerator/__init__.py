"""Algorithms in jnp for GPUs and TPUs, where a launch is dear and products favour 16 bits."""
