"""The kernels' support code: noise, the sampler's stages, checks and offline compilation."""
