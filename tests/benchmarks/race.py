"""Race agent loops against bench_server.py, and print each one's client CPU beside the floor's.

    python tests/benchmarks/race.py                 the floor and rho-fsm, on every workload
    python tests/benchmarks/race.py -c floor rho-fsm pi -w stream turns --json result.json

Each figure is the median over fresh processes. Every contestant gets an environment of its own,
made with uv or npm under <temp dir>/rho-race; delete a folder there to take newer releases.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

RIG = Path(__file__).resolve().parent
CHECKOUT = str(RIG.parents[1])
CACHE = Path(tempfile.gettempdir()) / "rho-race"
ALSO_VERSIONED = ("openai", "httpx", "httpx2", "httpcore", "httpcore2")


@dataclass(frozen=True)
class Contestant:
    racer: str
    packages: tuple[str, ...]
    variant: str = ""  # Given to the racer as RACE_VARIANT.


@dataclass(frozen=True)
class Workload:
    turns: int  # Replies that call the tool. One text-only reply follows them.
    deltas: int  # Text deltas in each reply.
    columns: dict[str, tuple[str, float]]  # Heading -> (racer's field, factor).
    sessions: int = 1
    gap_ms: float = 0

    @property
    def model(self) -> str:
        return f"turns-{self.turns}-{self.deltas}" if self.turns else f"stream-{self.deltas}"

    @property
    def counts(self) -> dict[str, int]:
        return {
            "deltas": self.sessions * (self.turns + 1) * self.deltas,
            "tool_calls": self.sessions * self.turns,
        }


CONTESTANTS = {
    # Without sniffio, httpcore retries the failed import several times in every request.
    "floor": Contestant("floor.py", ("httpx", "sniffio")),
    "rho-fsm": Contestant("rho_fsm_racer.py", (CHECKOUT,)),
    "rho-fsm+aiohttp": Contestant("rho_fsm_racer.py", (f"{CHECKOUT}[aiohttp]",), "aiohttp"),
    "rho-fsm+file": Contestant("rho_fsm_racer.py", (CHECKOUT,), "file"),
    "pydantic-ai": Contestant("pydantic_ai_racer.py", ("pydantic-ai-slim[openai]",)),
    "openai-agents": Contestant("openai_agents_racer.py", ("openai-agents",)),
    "langgraph": Contestant("langgraph_racer.py", ("langchain", "langgraph", "langchain-openai")),
    "pi": Contestant("pi.mjs", ("@earendil-works/pi-agent-core", "@earendil-works/pi-ai")),
}
WORKLOADS = {
    "stream": Workload(0, 20_000, {"stream us/delta": ("cpu_s", 1e6 / 20_000)}),
    "paced": Workload(0, 2000, {"paced us/delta": ("cpu_s", 1e6 / 2000)}, gap_ms=1),
    "turns": Workload(100, 5, {"turns ms/turn": ("cpu_s", 1e3 / 101)}),
    "long": Workload(1000, 5, {"long ms/turn": ("cpu_s", 1e3 / 1001)}),
    "crowd": Workload(3, 50, {"crowd s": ("cpu_s", 1), "crowd MB": ("rss_mb", 1)}, sessions=500),
    "startup": Workload(
        0,
        1,
        {
            "startup ms": ("startup_cpu_s", 1e3),
            "+first run ms": ("first_run_cpu_s", 1e3),
            "startup MB": ("rss_mb", 1),
        },
    ),
}


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def prepare(name: str) -> tuple[list[str], dict[str, str]]:
    """Install a contestant if need be. Return its command and its packages' versions."""
    packages = CONTESTANTS[name].packages
    racer = RIG / "racers" / CONTESTANTS[name].racer
    home = CACHE / name
    home.mkdir(parents=True, exist_ok=True)
    marker = home / "installed.txt"
    wanted = repr((packages, platform.python_version()))
    stale = not marker.exists() or marker.read_text() != wanted

    if racer.suffix == ".mjs":
        if stale:  # Without @latest, npm falls back to a release that lists this Node.
            latest = [f"{package}@latest" for package in packages]
            output("npm", "install", "--silent", "--ignore-scripts", "--prefix", home, *latest)
        command = ["node", str(shutil.copy(racer, home))]
        versions = {"node": output("node", "--version")}
        for package in packages:
            manifest = home / "node_modules" / package / "package.json"
            versions[package] = json.loads(manifest.read_text())["version"]
    else:
        python = home / "bin" / "python"
        install = ["uv", "pip", "install", "-q", "--compile-bytecode", "-p", python, *packages]
        if stale or name.startswith("rho-fsm"):  # The checkout and its dependencies may change.
            output("uv", "venv", "-q", "--clear", "--python", sys.executable, home)
            output(*install, "--reinstall-package", "rho-fsm")
        command = ["env", f"RACE_VARIANT={CONTESTANTS[name].variant}", str(python), str(racer)]
        shown = {package.partition("[")[0] for package in (*packages, *ALSO_VERSIONED)}
        listing = json.loads(output("uv", "pip", "list", "-q", "--format=json", "-p", python))
        versions = {item["name"]: item["version"] for item in listing if item["name"] in shown}
    marker.write_text(wanted)
    return command, versions


@contextlib.contextmanager
def bench_server(gap_ms: float) -> Iterator[str]:
    command = [sys.executable, str(RIG / "bench_server.py"), f"--gap-ms={gap_ms}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
        finally:
            server.terminate()


def run_once(command: list[str], url: str, workload: Workload, timeout_s: float) -> dict[str, Any]:
    """Return the racer's result line, or {"error": why}."""
    cpu_before = os.times().children_user + os.times().children_system
    try:
        done = subprocess.run(
            [*command, url, workload.model, str(workload.sessions)],
            stdout=subprocess.PIPE,
            text=True,
            timeout=timeout_s,
            env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
            check=True,
        )
    except subprocess.TimeoutExpired:
        cpu_s = os.times().children_user + os.times().children_system - cpu_before
        return {"error": f"timeout ({cpu_s:.0f}s CPU)"}
    except subprocess.CalledProcessError as failure:
        return {"error": f"exit {failure.returncode}"}
    result: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    for key, expected in workload.counts.items():
        if result[key] != expected:
            return {"error": f"{key} {result[key]}, not {expected}"}
    return result


def race(
    commands: dict[str, list[str]], workload: Workload, repeats: int, timeout_s: float
) -> dict[str, Any]:
    """Take the contestants in rotation, so that a noisy minute is shared out among them."""
    results: dict[str, Any] = {name: {"runs": []} for name in commands}
    with bench_server(workload.gap_ms) as url:
        for _ in range(repeats):
            for name, result in results.items():
                if "error" in result:
                    continue
                run = run_once(commands[name], url, workload, timeout_s)
                print(workload.model, name, json.dumps(run), file=sys.stderr, flush=True)
                if "error" in run:
                    result.update(run)
                else:
                    result["runs"].append(run)
    for result in results.values():
        if "error" not in result:
            result["median"] = {
                heading: factor * statistics.median(run[field] for run in result["runs"])
                for heading, (field, factor) in workload.columns.items()
            }
    return results


def table(names: list[str], results: dict[str, Any]) -> str:
    """A row for each measure. Beside a figure is its ratio to the floor's in the same run."""
    rows = [["", *names]]
    for workload, by_name in results.items():
        for heading in WORKLOADS[workload].columns:
            floor = by_name.get("floor", {}).get("median", {}).get(heading)
            row = [heading]
            for name in names:
                figure = by_name[name].get("median", {}).get(heading)
                ratio = f" ({figure / floor:.2f}x)" if figure and floor and name != "floor" else ""
                row.append(by_name[name].get("error") or f"{figure:.2f}{ratio}")
            rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def main() -> int:
    ours = [name for name in CONTESTANTS if name.startswith(("floor", "rho-fsm"))]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-c", "--contestants", nargs="+", choices=CONTESTANTS, default=ours)
    parser.add_argument("-w", "--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    parser.add_argument("-r", "--repeats", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=300, help="wall seconds for one run")
    parser.add_argument("--json", nargs="?", const="-", metavar="FILE", help="default: stdout")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")

    commands, versions = {}, {}
    for name in args.contestants:
        commands[name], versions[name] = prepare(name)
    results = {w: race(commands, WORKLOADS[w], args.repeats, args.timeout) for w in args.workloads}

    print(table(args.contestants, results), file=sys.stderr if args.json == "-" else sys.stdout)
    report = {"python": platform.python_version(), "versions": versions, "results": results}
    if args.json == "-":
        print(json.dumps(report))
    elif args.json:
        Path(args.json).write_text(json.dumps(report, indent=1) + "\n")
    errors = [r.get("error") for by_name in results.values() for r in by_name.values()]
    return int(any(error and not error.startswith("timeout") for error in errors))


if __name__ == "__main__":
    sys.exit(main())
