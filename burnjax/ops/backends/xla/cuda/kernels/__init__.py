"""The Triton source. Only a launch imports it, since Triton comes with the CUDA extras alone."""
