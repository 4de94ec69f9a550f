"""Runs torchrl_cases.py in a process that has TorchRL and the older tensordict that it needs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, output_of

TORCHRL = Path(sys.prefix, "torchrl")


@pytest.mark.plain_build
def test_inside_torchrl():
    assert TORCHRL.is_dir(), f"TorchRL belongs in {TORCHRL}: run `scripts/provide test`"
    path = os.pathsep.join([str(TORCHRL), *filter(None, [os.environ.get("PYTHONPATH")])])
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", ROOT / "tests/torchrl_cases.py"],
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert run.returncode == 0, run.stdout


@pytest.mark.parametrize("module", ["torchrl", "sb3"])
def test_a_missing_library_is_named_with_its_extra(module):
    code = """
        assert not {"torch", "torchrl", "tensordict", "stable_baselines3"} & set(sys.modules)
        sys.modules.update(torch=None, torchrl=None, stable_baselines3=None)
        try:
            __import__(sys.argv[1])
        except ImportError as error:
            print(error)
    """
    assert f"pip install 'tensord[{module}]'" in output_of(code, f"tensord.{module}")
