import subprocess
import sys
from pathlib import Path

from models.sweep import seeds

ROOT = Path(__file__).parents[2]


def test_a_draw_of_each_family_agrees_with_onnx_runtime(binary: Path) -> None:
    count = len(seeds.FAMILIES)
    command = [sys.executable, "-m", "models.sweep", "--seeds", f"0-{count}", "--device", "cpu"]
    command += ["--timer", str(binary.with_name("smalti_sweep_timer"))]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert f"{count} draws: 0 failed" in done.stdout, done.stderr
    assert done.returncode == 0
