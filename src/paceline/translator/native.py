"""From LLVM's text to machine code, which is kept by the hash of that text."""

import contextlib
import functools
import hashlib
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from paceline.cache import cache_root
from paceline.translator.program import SYMBOLS

_FORMAT = b"paceline translated code 1\n"
_MAX_KEPT = 500


@functools.cache
def _processor() -> tuple[str, str]:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _target() -> Any:
    from llvmlite import binding as llvm

    cpu, features = _processor()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(cpu, features, opt=1, jit=True)


def _object_code(text: str) -> bytes:
    from llvmlite import binding as llvm

    target = _target()
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(target, options)
    builder.getModulePassManager().run(module, builder)
    return target.emit_object(module)


def _cached(text: str, digest: str) -> bytes:
    if (root := cache_root()) is None:
        return _object_code(text)
    path = root / "translated" / digest
    with contextlib.suppress(OSError):
        check, _, code = path.read_bytes().removeprefix(_FORMAT).partition(b"\n")
        if check.decode(errors="replace") == hashlib.sha256(code).hexdigest():
            path.touch()
            return code
    code = _object_code(text)
    with contextlib.suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_FORMAT + hashlib.sha256(code).hexdigest().encode() + b"\n" + code)
        os.replace(file.name, path)
        for old in sorted(path.parent.iterdir(), key=lambda each: Path.stat(each).st_mtime)[:-_MAX_KEPT]:
            old.unlink()
    return code


@functools.lru_cache(maxsize=32)
def load(text: str) -> Any:
    """An engine, whose `get_function_address` gives addresses that are good for as long as it lives."""
    import llvmlite
    from llvmlite import binding as llvm

    digest = hashlib.sha256(repr((text, llvmlite.__version__, _processor())).encode()).hexdigest()[:32]
    code = _cached(text, digest)
    for name in SYMBOLS.keys() & set(re.findall(r"^(?:declare .*?)?@([\w.]+)", text, re.MULTILINE)):
        llvm.add_symbol(name, SYMBOLS[name])
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), _target())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
