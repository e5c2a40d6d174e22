"""The size and the time for one action of exported policies: as C, as NumPy, and under ONNX Runtime.

    python benchmarks/deployed.py

Each runs on one thread. The C is called in a C loop, and the others from Python, ONNX Runtime with bound arrays.
"""

import ctypes
import functools
import shutil
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
from export import CORTEX_M4, STRICT, load_source, session_for

import paceline

POLICIES = {
    "PPO, 64x64": lambda: paceline.PPO("MlpPolicy", "Pendulum-v1", normalize=True).policy,
    "SAC, 256x256": lambda: paceline.SAC("MlpPolicy", "Pendulum-v1").policy,
    "PPO, LSTM of 64": lambda: (
        paceline.PPO("MlpLstmPolicy", "Pendulum-v1", policy_kwargs={"lstm_hidden_size": 64}).policy
    ),
}
OBSERVATION, CALLS = np.float32([0.6, 0.8, -1]), 2000
LOOP = """#include "policy.h"
void repeat(const float *observation, int count) {
    float memory[POLICY_MEMORY_SIZE + 1] = {0}, action[POLICY_ACTION_SIZE];
    while (count--) policy_act(observation, 0, memory, action);
}
"""


def microseconds(function: Callable[[], object], number: int = CALLS) -> float:
    return 1e6 * min(timeit.repeat(function, number=number, repeat=5)) / CALLS


def in_c(folder: Path, *options: str) -> float:
    (folder / "loop.c").write_text(LOOP)
    library = folder / f"loop{len(options)}.so"
    command = ["cc", *options, *STRICT, "-shared", "-fPIC", "loop.c", "policy.c", "-o", library, "-lm"]
    subprocess.run(command, cwd=folder, check=True)
    return microseconds(functools.partial(ctypes.CDLL(str(library)).repeat, OBSERVATION.ctypes, CALLS), 1)


def on_cortex(folder: Path) -> str:
    """Linked with all that it takes from the C library and the compiler's own."""
    if not shutil.which(CORTEX_M4[0]):
        return "not built"
    linking = ["-nostartfiles", "-Wl,--gc-sections,--entry=policy_act", "--specs=nano.specs", "-lm"]
    subprocess.run([*CORTEX_M4, "policy.c", "-o", "policy.elf", *linking], cwd=folder, check=True)
    sizes = subprocess.run(["arm-none-eabi-size", folder / "policy.elf"], capture_output=True, text=True, check=True)
    return f"{sum(map(int, sizes.stdout.splitlines()[1].split()[:2])) / 1e3:.0f} kB"


def in_onnxruntime(file: Path) -> float:
    session = session_for(file)
    binding = session.io_binding()
    feed = {x.name: np.zeros((1, *x.shape[1:]), bool if "bool" in x.type else np.float32) for x in session.get_inputs()}
    for name, array in (feed := feed | {"observation": OBSERVATION[None]}).items():
        binding.bind_cpu_input(name, array)
    for each in session.get_outputs():
        binding.bind_output(each.name)
    return microseconds(functools.partial(session.run_with_iobinding, binding))


def main() -> None:
    runtime = max(file.stat().st_size for file in Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so*"))
    print(f"ONNX Runtime {onnxruntime.__version__}: its library has {runtime / 1e6:.0f} MB.")
    print(
        "| Policy | C on x86-64 | C on Cortex-M4 | ONNX file | C, -O2 | C, -O3 -march=native | ONNX Runtime | NumPy |"
    )
    for name, make in POLICIES.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder, policy = Path(temporary), make()
            sizes = [policy.export(folder / f"policy.{format}") for format in ("c", "py", "onnx")][0]["sizes"]  # noqa: RUF015
            act = functools.partial(
                load_source(folder / "policy.py"), OBSERVATION, None, np.zeros(sizes["memory"], "f")
            )
            times = in_c(folder, "-O2"), in_c(folder, "-O3", "-march=native"), in_onnxruntime(folder / "policy.onnx")
            here, onnx = (f"{(folder / file).stat().st_size / 1e3:.0f} kB" for file in ("loop1.so", "policy.onnx"))
            cells = [name, here, on_cortex(folder), onnx, *(f"{x:.1f} µs" for x in (*times, microseconds(act)))]
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
