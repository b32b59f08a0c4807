"""What the patches call for speculation and sampling. The same code runs on CPU and CUDA."""
