"""Times the same small cases as a sweep and as pytest's tests."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parents[1]
BOOK = "aclnnMatmulAllReduce.csv"
HEADER = "case_name;input_tensor_shape;input_tensor_dtype;input_tensor_range\n"
TESTS = f"""
import pytest

@pytest.mark.mc2("{BOOK}", device="cpu", world_size={{ranks}})
def test_case(mc2_case):
    pass
"""


def seconds_of(command: list[str], folder: Path) -> float:
    start = time.perf_counter()
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, *command], cwd=folder, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--world_size", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = (f"m{m};[[{m},64],[64,16]];[fp16,fp16];[(-1,1),(-1,1)]\n" for m in range(1, args.cases + 1))
    sweep = [str(ROOT / "mc2_test.py"), "--xlsx", BOOK, "--device", "cpu", f"--world_size={args.world_size}"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / BOOK).write_text(HEADER + "".join(rows))
        (folder / "test_cases.py").write_text(TESTS.format(ranks=args.world_size))
        commands = sweep, ["-m", "pytest", "-p", "pytest_mc2"]
        rounds = [[seconds_of(command, folder) for command in commands] for _ in range(args.rounds)]
    swept, tested = map(median, zip(*rounds, strict=True))
    print(f"{args.cases} cases: sweep {swept:.1f} s, pytest {tested:.1f} s, ratio {tested / swept:.2f}")


if __name__ == "__main__":
    main()
