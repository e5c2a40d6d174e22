"""The processor to compile for. Numba's variables, such as NUMBA_CPU_NAME, can name another."""

import platform

from llvmlite import binding
from numba.core import codegen, config

NAME = binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
HAS_AVX512 = "+avx512f" in FEATURES.split(",")
LANES = 16 if HAS_AVX512 else 8 if "+avx" in FEATURES.split(",") else 4
"""How many float32 fit a register."""
REGISTERS = 16 if IS_X86 and not HAS_AVX512 else 32
