"""The explorer's speed, beside that of another version, and with every feature at once.

    python -m tests.benchmarks.explorer OTHER_CHECKOUT

The two versions run at the same time, each in one process, so that they meet the same load.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from rho_fsm import Policy, rules
from rho_fsm.core import ToolInfo
from rho_fsm.verify import Scenario, verify

# A level of the search ends about here. Within a level, the report lags behind the processes.
STATES = 175_000
STANDARD_SEARCH = """
import json, time
from rho_fsm.verify import verify
began = time.process_time()
report = verify()
print(json.dumps([report.states, report.steps, time.process_time() - began]))
"""
EVERYTHING = Scenario(
    name="everything",
    policy=Policy(
        max_iterations=2, max_retries=1, fallback_model="spare", max_cost=1, context_window=400
    ),
    calls=2,
    tools=("approval", "idempotent", ToolInfo("outside", external=True)),
    rules=(rules.requires("approval", after="idempotent"),),
    failures=("transient", "quota", "overflow"),
    messages=1,
    notices=1,
    model_changes=1,
    stop_after_turn=True,
    manual_compaction=True,
)


class FarEnoughError(Exception):
    pass


def compare(other):
    here = Path(__file__).parents[2]
    command = [sys.executable, "-c", STANDARD_SEARCH]
    searches = [
        subprocess.Popen(command, cwd=each, stdout=subprocess.PIPE) for each in (other, here)
    ]
    rates = []
    for name, search in zip(("other", "this"), searches, strict=True):
        states, steps, seconds = json.loads(search.communicate()[0])
        print(f"{name}: {states:,} states and {steps:,} steps in {seconds:.1f} CPU s")
        rates.append((states / seconds, steps / seconds))
    by_states, by_steps = (ours / theirs for theirs, ours in zip(*rates, strict=True))
    print(f"in a CPU second: {by_states:.2f} times the states, {by_steps:.2f} times the steps")


def everything(processes):
    began = time.monotonic()

    def progress(scenario, report):
        if report.states >= STATES:
            minutes = (time.monotonic() - began) / 60
            raise FarEnoughError(f"{report.states / minutes:,.0f} states a minute")

    try:
        outcome = verify(scenarios=[EVERYTHING], progress=progress, processes=processes)
    except FarEnoughError as error:
        outcome = error
    print(f"every feature, {processes} processes: {outcome}")


if __name__ == "__main__":
    compare(sys.argv[1])
    for count in (1, os.cpu_count()):
        everything(count)
