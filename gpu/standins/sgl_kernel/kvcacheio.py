from sgl_kernel import absent

__getattr__ = absent
