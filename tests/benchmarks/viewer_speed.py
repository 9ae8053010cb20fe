"""How long a large trace takes to become a page, to open, to search and to step through.

python -m tests.benchmarks.viewer_speed [EVENTS]. It needs Chromium on PATH.
"""

import io
import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from rho_fsm import draw
from tests.draw.rig import haystack
from tests.verify.traces import encoded

# From the input to the end of the layout that it causes, in milliseconds.
_TIMED = """([text, key]) => {
    const search = document.getElementById("search"), start = performance.now();
    if (key) document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
    else Object.assign(search, { value: text }).dispatchEvent(new Event("input"));
    document.body.getBoundingClientRect();
    return performance.now() - start;
}"""


def cpu_seconds(work):
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def report(what, times):
    print(f"{what}: median {statistics.median(times):.0f} ms, longest {max(times):.0f} ms")


def main(events=50_000):
    trace = encoded(haystack(events))
    floor, lines = cpu_seconds(lambda: sum(1 for line in io.BytesIO(trace) if json.loads(line)))
    took, page = cpu_seconds(lambda: draw.page(io.BytesIO(trace)))
    print(f"{lines:,} events: trace {len(trace) / 2**20:.0f} MiB, page {len(page) / 2**20:.0f} MiB")
    print(f"writing the page: {took:.1f} s of CPU, {took / floor:.0f} times json.loads alone")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        (file := Path(folder, "page.html")).write_text(page, encoding="utf-8")
        tab = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        tab.goto(file.as_uri())
        tab.wait_for_selector(".row")
        print(f"opening it: {time.perf_counter() - start:.1f} s")
        report("a step", [tab.evaluate(_TIMED, ["", key]) for key in "jjjt]m" * 8])
        typed = ["card declined"[:length] for length in range(1, 14)]
        report("a letter of a search", [tab.evaluate(_TIMED, [text, ""]) for text in typed])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
