"""What the kernels share: their stages, noise, test cases and offline builds."""
