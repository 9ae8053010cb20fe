"""Adds the current public names to tests/stored/public.json, and refuses to drop any.

Run `python -m tests.support.pin_public` after adding a public name, parameter or flag.
"""

import importlib
import json

from tests.test_public import PINNED, STORED, commands, public_modules, surface_of


def main():
    current = {name: surface_of(importlib.import_module(name)) for name in public_modules()}
    current["rho-fsm"] = commands()
    for module, members in PINNED.items():
        for member, pinned in members.items():
            now = current.get(module, {}).get(member)
            kept = [word for word in (now or "").split() if word in pinned.split()]
            if now is None or kept != pinned.split():
                raise SystemExit(f"{module}.{member} was pinned as {pinned!r}, and is {now!r}")
    (STORED / "public.json").write_text(json.dumps(current, indent=1) + "\n")


if __name__ == "__main__":
    main()
