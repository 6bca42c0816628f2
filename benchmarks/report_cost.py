"""What `stepwatch report` takes for a million lines, beside `json.loads` on as many JSON lines.

python benchmarks/report_cost.py [LINES]
"""

import io
import json
import logging
import math
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextvars import copy_context
from pathlib import Path

from measure import verdict
from stepwatch import configure, enqueue, request, step
from stepwatch.exporters import JsonLogExporter, LatencyLogExporter
from stepwatch.testing import FakeClock, capture

DISTINCT = 20_000  # The files repeat this many requests, which the real exporters write.
STEPS_MS = [("preprocess", 2), ("predict", 20), ("postprocess", 0.5)]


def serve(shape, spend):
    if shape == "parallel":
        with step("preprocess"):
            spend(0.002)
        first, second = step("fetch"), step("predict")  # each in its own context, as tasks are
        contexts = [copy_context() for _ in range(2)]
        contexts[0].run(first.__enter__)
        contexts[1].run(second.__enter__)
        spend(0.01)
        contexts[0].run(first.__exit__, None, None, None)
        spend(0.02)
        contexts[1].run(second.__exit__, None, None, None)
        return
    with step("preprocess"):
        spend(0.002)
        if shape == "nested":
            with step("tokenize"):
                spend(0.001)
    if shape == "nested":
        ticket = enqueue()
        spend(0.004)
        ticket.close()
    with step("predict"):
        spend(0.02)
    with step("postprocess"):
        spend(0.0005)


def write_logs(folder, shape, lines, models=1):
    """Return the paths of a JSON log and a latency log."""
    loggers = [logging.getLogger("json"), logging.getLogger("stepwatch.trace")]
    texts = [io.StringIO(), io.StringIO()]
    for logger, text in zip(loggers, texts, strict=True):
        logger.handlers = [logging.StreamHandler(text)]
        logger.setLevel(logging.INFO)
    recorder = configure(exporters=[JsonLogExporter(loggers[0]), LatencyLogExporter()])
    clock, chance = FakeClock(), random.Random(0)

    def spend(seconds):
        clock.advance(seconds * chance.lognormvariate(0, 0.8))

    with capture(recorder, clock=clock):
        for at in range(DISTINCT):
            with request(model_name=f"model-{at % models}"):
                spend(0.0002)
                serve(shape, spend)
                spend(0.0001)
    paths = [Path(folder, name) for name in ("requests.jsonl", "latency.log")]
    for path, text in zip(paths, texts, strict=True):
        with path.open("w") as file:
            file.writelines([text.getvalue()] * (lines // DISTINCT))
    return paths


def write_distinct_log(folder, lines):
    """Return the path of a latency log, and each step's exact durations.

    No line repeats. Halving the table would merge equal lines, and so would lose nothing.
    """
    chance, path, exact = random.Random(0), Path(folder, "distinct.log"), defaultdict(list)
    with path.open("w") as file:
        for _ in range(lines):
            ms = {name: round(mean * chance.lognormvariate(0, 0.8), 6) for name, mean in STEPS_MS}
            for name, each in ms.items():
                exact[name].append(each / 1000)
            file.write(
                f"requestId: id, preprocess_ms: {ms['preprocess']}, explain_ms: 0, predict_ms: "
                f"{ms['predict']}, postprocess_ms: {ms['postprocess']}\n"
            )
    return path, exact


def loads_seconds(path):
    """Return the CPU time of `json.loads` alone, without reading the file."""
    total = 0.0
    with path.open() as file:
        while lines := file.readlines(1 << 20):
            start = time.process_time()
            for line in lines:
                json.loads(line)
            total += time.process_time() - start
    return total


def run_report(path):
    """Return the whole command's CPU time, its peak memory in MB, and its result."""
    # A child's peak starts at its parent's size, so a small process starts the command.
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "used = resource.getrusage(resource.RUSAGE_CHILDREN); "
        "print(used.ru_utime + used.ru_stime, used.ru_maxrss, file=sys.stderr)"
    )
    command = [sys.executable, "-c", launcher, sys.executable, "-m", "stepwatch", "report"]
    done = subprocess.run([*command, "--json", path], capture_output=True, check=True)
    seconds, peak = map(float, done.stderr.split())
    return (
        seconds,
        peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024),
        json.loads(done.stdout),
    )


def worst_error(model, exact):
    errors = []
    for part in model["parts"]:
        if part["kind"] == "step":
            values = sorted(exact[part["name"]])
            for rank in (50, 95, 99):
                true = values[math.ceil(len(values) * rank / 100) - 1]
                errors.append(abs(part[f"p{rank}_seconds"] / true - 1))
    return max(errors)


def main(lines=1_000_000):
    lines = max(int(lines) // DISTINCT, 1) * DISTINCT
    held = []
    for shape, models in [("plain", 1), ("nested", 1), ("parallel", 1), ("plain", 200)]:
        with tempfile.TemporaryDirectory() as folder:
            paths = write_logs(folder, shape, lines, models)
            for path in paths if (shape, models) == ("plain", 1) else paths[:1]:
                before = loads_seconds(paths[0])
                seconds, peak, result = run_report(path)
                base = (before + loads_seconds(paths[0])) / 2
                assert sum(model["requests"] for model in result["models"]) == lines
                print(f"\n{lines:,} lines of {path.name}, {shape} steps, {models} model(s)")
                print(f"report {seconds:.1f} s, json.loads {base:.1f} s")
                held.append(verdict("time, as a ratio", seconds / base, 5.0))
                held.append(verdict("peak memory, MB", peak, 500))
    with tempfile.TemporaryDirectory() as folder:
        path, exact = write_distinct_log(folder, lines)
        error = 100 * worst_error(run_report(path)[2]["models"][0], exact)
    print(f"\n{lines:,} latency lines that all differ")
    # This is sampling error: a halved table has only some of a small step's times.
    held.append(verdict("worst percentile error, %", error, 1.5))
    return not all(held)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
