"""Turns kernels into machine code, each when a tape first needs it, and keeps that code in the cache folder."""

import contextlib
import functools
import hashlib
import itertools
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import numpy as np
import torch
from llvmlite import binding
from numba.core import codegen, config

from paceline.engine import jit
from paceline.engine.codes import AFTER_CELL, ARGUMENTS_CELL, CODE_CELL, ROW_WIDTH, TASKS_CELL, Kernel
from paceline.engine.kernels import copying, elementwise, indexing, language, matmul, pooling, processor, stateful
from paceline.engine.program import Instruction, View

_KERNELS: dict[Kernel, Callable[..., None]] = {
    Kernel.LOOP: elementwise.loop,
    Kernel.TRANSPOSE: copying.transpose,
    Kernel.ARG_EXTREME: indexing.arg_extreme,
    Kernel.CUMSUM: indexing.cumsum,
    Kernel.SORT: indexing.sort,
    Kernel.MATMUL: matmul.matmul,
    Kernel.DOTS: matmul.dots,
    Kernel.MAX_POOL: pooling.max_pool,
    Kernel.GATHER: indexing.gather,
    Kernel.SCATTER: indexing.scatter,
    Kernel.UNIFORM: stateful.uniform,
    Kernel.ADAM: stateful.adam,
    Kernel.RMSPROP: stateful.rmsprop,
    Kernel.REQUIRE: indexing.require,
}
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class _Form(NamedTuple):
    """All that a kernel's code depends on."""

    kernel: Any
    dtypes: tuple[torch.dtype, ...]
    numbers: int
    options: tuple[tuple[str, Any], ...]

    @property
    def name(self) -> str:
        return f"{self.kernel.name.lower()}_{hashlib.sha256(repr(self).encode()).hexdigest()[:24]}"


_addresses: dict[_Form, int] = {}
_lock = threading.Lock()


def rows_of(steps: Sequence[Instruction], address_of: Callable[[View], int]) -> np.ndarray:
    """The rows of a table. The kernels' arguments lie behind them, in the same block of memory."""
    arguments = [[*map(address_of, step.views), *step.numbers] for step in steps]
    ends = np.cumsum([ROW_WIDTH * len(steps), *map(len, arguments)])
    cells = np.zeros(ends[-1], np.int64)
    cells[ends[0] :] = [*itertools.chain.from_iterable(arguments)]
    rows = cells[: ends[0]].reshape(-1, ROW_WIDTH)
    rows[:, CODE_CELL], rows[:, ARGUMENTS_CELL] = _addresses_of(steps), cells.ctypes.data + 8 * ends[:-1]
    rows[:, TASKS_CELL], rows[:, AFTER_CELL] = [step.tasks for step in steps], [step.after for step in steps]
    return rows


def _addresses_of(steps: Sequence[Instruction]) -> list[int]:
    """Of the code for each. It stays for the life of the process."""
    forms = [_Form(x.kernel, tuple([v.dtype for v in x.views]), len(x.numbers), (*x.options.items(),)) for x in steps]
    with _lock:
        names = {form: form.name for form in dict.fromkeys(forms) if form not in _addresses}
        for code in [*map(_machine_code, names)]:
            _engine().add_object_file(binding.ObjectFileRef.from_data(code))
        if names:
            _engine().finalize_object()  # for all at once, so that they share pages
        _addresses.update({form: _engine().get_function_address(name) for form, name in names.items()})
    return [_addresses[form] for form in forms]


def _machine_code(form: _Form) -> bytes:
    """A file starts with its checksum, since LLVM would crash on a damaged one."""
    root = jit.cache_root()
    if root is None:
        return _compile(form)
    file = root / _folder_name() / f"{form.name}.bin"
    with contextlib.suppress(OSError):
        stored = file.read_bytes()
        if stored[:_CHECKSUM_BYTES] == hashlib.sha256(code := stored[_CHECKSUM_BYTES:]).digest():
            return code
    code = _compile(form)
    with contextlib.suppress(OSError):  # such as a full disk
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            Path(folder, file.name).write_bytes(hashlib.sha256(code).digest() + code)
            os.replace(Path(folder, file.name), file)
    return code


@functools.cache
def _folder_name() -> str:
    setting = jit.source_digest(language.write), llvmlite.__version__, binding.get_process_triple()
    return f"kernels-{hashlib.sha256(repr((*setting, processor.NAME, processor.FEATURES)).encode()).hexdigest()[:16]}"


@jit.Compiling.timed()
def _compile(form: _Form) -> bytes:
    kernel = functools.partial(_KERNELS[form.kernel], **dict(form.options))
    module, machine = binding.parse_assembly(language.write(form.name, kernel, form.dtypes, form.numbers)), _compiler()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The kernels are written as they should run, so LLVM's full pipeline would take longer and gain nothing.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return machine.emit_object(module)


def _new_machine() -> Any:
    """As Numba's for its own code."""
    codegen.initialize_llvm()
    target = binding.Target.from_triple(binding.get_process_triple())
    relocation = "static" if processor.IS_X86 else "default"
    return target.create_target_machine(processor.NAME, processor.FEATURES, 2, relocation, "jitdefault", jit=True)


_compiler = functools.cache(_new_machine)


@functools.cache
def _engine() -> Any:
    uses_own_memory = config.USE_LLVMLITE_MEMORY_MANAGER
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _new_machine(), use_lmm=uses_own_memory)
