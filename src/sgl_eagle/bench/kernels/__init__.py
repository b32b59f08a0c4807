"""Build and time the Triton kernels. This needs only torch and Triton."""
