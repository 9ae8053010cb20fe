"""The rules stand alone, and the package's root stays small."""

import subprocess
import sys
from pathlib import Path

import rho_fsm


def test_importing_the_rules_loads_neither_the_core_nor_the_runtime():
    code = "import sys, rho_fsm.rules.engine; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "rho_fsm.rules.engine" in loaded
    assert not {"rho_fsm.core", "rho_fsm.runtime", "z3"} & set(loaded)


def test_the_root_has_no_private_module():
    assert not list(Path(rho_fsm.__file__).parent.glob("_[a-z]*"))
