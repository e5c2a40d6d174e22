"""Runs the libraries around Stable-Baselines3 unchanged, under `paceline run` and on SB3 itself, and times both.

    python benchmarks/libraries.py [--only TEXT...] [--folder runs/libraries]

The first run installs them into an environment of their own, which lacks SB3. SB3 goes into a folder beside it, which
only its own runs see. After that nothing uses the network. A time is that of a whole process, with kernels cached.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WITHOUT_REQUIREMENTS = "rl_zoo3==2.9.2 imitation==1.0.1"  # which would bring SB3, and for imitation an old Gymnasium
PACKAGES = """torch==2.13.0 wandb==0.32.0 supersuit==3.11.0 pettingzoo[classic]==1.28.0 shimmy huggingface_sb3
    pytablewriter tqdm scikit-learn scipy sacred datasets seals"""
SB3 = "stable-baselines3>=2.9,<2.10 sb3-contrib>=2.9,<2.10"
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}

_OWN = shlex.quote(str(Path(__file__).resolve().with_name("library_programs")))
_TRAIN, _ENJOY = "-m rl_zoo3.train --seed 0", "-m rl_zoo3.enjoy -f logs --no-render -n 2000"
CASES = {
    "RL Zoo: train and enjoy PPO": [
        f"{_TRAIN} --algo ppo --env CartPole-v1",
        f"{_ENJOY} --algo ppo --env CartPole-v1",
    ],
    "RL Zoo: A2C under `VecNormalize`, in workers": [
        f"{_TRAIN} --algo a2c --env Pendulum-v1 -n 50000 --vec-env subproc -params n_envs:2",
        f"{_ENJOY} --algo a2c --env Pendulum-v1 --load-best",
    ],
    "RL Zoo: SAC, trained on from its replay": [
        f"{_TRAIN} --algo sac --env Pendulum-v1 -n 3000 --save-replay-buffer",
        f"{_TRAIN} --algo sac --env Pendulum-v1 -n 3000 -i logs/sac/Pendulum-v1_1/Pendulum-v1.zip",
        f"{_ENJOY} --algo sac --env Pendulum-v1",
    ],
    "RL Zoo: optimise PPO": [
        f"{_TRAIN} --algo ppo --env CartPole-v1 -n 20000 -optimize --n-trials 4 --n-evaluations 2"
    ],
    **{f"imitation: {name}": [f"{_OWN}/with_imitation.py {name.lower()}"] for name in ("BC", "DAgger", "GAIL")},
    "wandb's callback": [f"{_OWN}/with_wandb.py"],
    "SuperSuit": [f"{_OWN}/with_supersuit.py"],
    "PettingZoo, turn-based and masked": [f"{_OWN}/with_pettingzoo.py"],
}
_RESULT = re.compile(r"^(?:result: (.*)|(Mean reward: \S+).*|(Value: .*))$", re.M)


def install(folder: Path) -> None:
    if not (folder / ".ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [folder / "bin" / "python", "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, *PACKAGES.split(), "--editable", f"{ROOT}[report,tensorboard,tune,video]"], check=True)
        subprocess.run([*pip, "--no-deps", *WITHOUT_REQUIREMENTS.split()], check=True)
        subprocess.run([*pip, "--no-deps", "--target", folder / "sb3", *SB3.split()], check=True)
        subprocess.run([folder / "bin" / "paceline", "compile"], check=True)
        (folder / ".ready").touch()


def run(launcher: list[str | Path], commands: list[str], variables: dict[str, str]) -> tuple[float, str]:
    """The seconds that the commands took, and the last one's result."""
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        for command in commands:
            options = {"cwd": folder, "env": os.environ | OFFLINE | variables, "capture_output": True, "text": True}
            done = subprocess.run([*launcher, *shlex.split(command)], **options)
            if done.returncode:
                print(command, done.stderr[-4000:], sep="\n", file=sys.stderr)
                return time.perf_counter() - start, "FAILED"
    return time.perf_counter() - start, "".join(_RESULT.findall(done.stdout)[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="cases whose name holds one of these")
    parser.add_argument("--folder", type=Path, default=Path("runs/libraries"))
    parser.add_argument("--no-sb3", action="store_true", help="run only Paceline")
    args = parser.parse_args()
    install(folder := args.folder.resolve())
    print("| Program | Paceline, s | SB3, s | Paceline's result | SB3's result |\n|---|--:|--:|---|---|")
    failures = 0
    for name in (name for name in CASES if any(text in name for text in args.only)):
        seconds, result = run([folder / "bin" / "paceline", "run"], CASES[name], {})
        on_sb3 = [folder / "bin" / "python"], CASES[name], {"PYTHONPATH": str(folder / "sb3")}
        their_seconds, their_result = (float("nan"), "") if args.no_sb3 else run(*on_sb3)
        print(f"| {name} | {seconds:.0f} | {their_seconds:.0f} | {result} | {their_result} |", flush=True)
        failures += result == "FAILED"
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
