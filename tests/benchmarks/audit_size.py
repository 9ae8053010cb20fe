"""The memory of `check --rules` on a small file and on one of 500 MB, in each layout.

python -m tests.benchmarks.audit_size
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rho_fsm import Agent, rules, to_json
from rho_fsm.testing import ScriptedProvider, call

RULES = [rules.at_most(1, "look_up", same="order")]
RESULT = "x" * 10_000
ORDERS = range(5)


def look_up(order: int) -> str:
    """Look up an order."""
    return RESULT


def messages():
    yield {"role": "user", "content": "Where are my orders?"}
    for order in ORDERS:
        function = {"name": "look_up", "arguments": json.dumps({"order": order})}
        yield {"role": "assistant", "tool_calls": [{"id": f"c{order}", "function": function}]}
        yield {"role": "tool", "tool_call_id": f"c{order}", "content": RESULT}
    yield {"role": "assistant", "content": "On their way."}


def events():
    found = []
    script = ScriptedProvider([*(call("look_up", order=order) for order in ORDERS), "Soon."])
    agent = Agent("m", provider=script, tools=[look_up])
    agent.subscribe(lambda _, event: found.append(to_json(event)))
    agent.run_sync("Where are my orders?")
    return found


def measure(lines, megabytes, path):
    """The number of conversations, the peak in MiB and the seconds of CPU."""
    text = "".join(json.dumps(each | {"session_id": "NUMBER"}) + "\n" for each in lines)
    count = megabytes * 10**6 // len(text) + 1
    with path.open("w") as file:
        file.writelines(text.replace("NUMBER", str(number)) for number in range(count))
    command = ["-m", "rho_fsm", "check", path, "--rules", "tests.benchmarks.audit_size:RULES"]
    process = subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True)
    report = process.stdout.read()
    usage = os.wait4(process.pid, 0)[2]
    assert f"by {count * len(ORDERS):,} calls in {count:,} conversations" in report, report
    return count, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime


def main():
    layouts = {
        "a conversation a line": [{"messages": list(messages())}],
        "a message a line": list(messages()),
        "a trace": events(),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, lines in layouts.items():
            for megabytes in (5, 500):
                count, peak, cpu = measure(lines, megabytes, Path(folder, "log.jsonl"))
                size = f"{megabytes} MB, {count:,} conversations"
                print(f"{name}, {size}: {peak:.0f} MiB, {cpu:.1f} s", flush=True)


if __name__ == "__main__":
    main()
