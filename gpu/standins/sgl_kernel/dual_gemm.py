"""Declines SGLang's fused gate and up projection, as SGLang does on every GPU but sm_100."""

from enum import Enum

MAX_DUAL_GEMM_DECODE_TOKENS = 0


class DualGemmQuantMode(Enum):
    UNQUANT = "unquantised"


def can_use_dual_gemm(*_: object) -> bool:
    return False
