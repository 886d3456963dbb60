import os
import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "from_scratch.py"


def test_the_paper_from_public_names_on_four_devices(tmp_path):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    settings["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "0"  # this one runs for longer than it compiles
    printed = subprocess.check_output(
        [sys.executable, EXAMPLE], env=os.environ | settings, cwd=tmp_path, text=True
    )
    assert "Devices: 4" in printed
    assert int(re.search(r"Kept (\d) of 6", printed)[1]) in (1, 2)
    assert float(re.search(r"Accuracy: (\S+)", printed)[1]) > 0.9
    assert not any(tmp_path.iterdir())
