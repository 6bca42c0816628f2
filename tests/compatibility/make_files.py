"""Has a release, taken from the git history, write its folder anew: `make_files.py 0.2.0`.

Run it with Python 3.11, and only to cover something more: the files stand for what users have.
"""

import gzip
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import cloudpickle
from starlette.responses import PlainTextResponse

COMMITS = {"0.1.0": "715a6e5", "0.2.0": "05b5245"}
HERE = Path(__file__).resolve().parent


def write_scrapes(folder, formats):
    """Save the totals of two workers, one of them dead, in each of these formats."""
    from compatibility import program

    os.environ["STEPWATCH_DIR"] = "shared"
    worker = program.worker("req-")
    worker.recorder.start()
    if os.fork() == 0:
        worker.send_traffic()
        os._exit(0)
    os.wait()
    worker.send_traffic()
    for name in formats:
        save_gzipped(folder / f"{name}.txt.gz", worker.scrape(program.SCRAPE_HEADERS[name]))
    del os.environ["STEPWATCH_DIR"]


def save_gzipped(path, text):
    path.write_bytes(gzip.compress(text.encode(), mtime=0))


def write_logs_and_records(folder):
    import stepwatch
    from compatibility import program
    from stepwatch.testing import CapturingExporter, FakeClock, capture

    captured, clock = CapturingExporter(), FakeClock()
    program.write_logs(folder, captured)
    with capture(clock=clock) as long, stepwatch.request("long", model_name="iris"):
        for _ in range(258):  # A record lists only 256 steps.
            with stepwatch.step("predict"):
                clock.advance(program.TICK)
    schema = stepwatch.DimensionSchema(model_name="iris", hostname="host-1", per_request=["tenant"])
    records = {"request": captured.requests[3], "step": captured.steps[0], "schema": schema}
    (folder / "records.pickle").write_bytes(pickle.dumps({**records, "long": long.requests[0]}))


def write_handlers(folder):
    from compatibility import handlers

    # cloudpickle copies what it cannot import, as it does with a notebook's functions.
    notebook = {"__name__": "notebook"}
    exec(compile((HERE / "handlers.py").read_text(), "notebook.py", "exec"), notebook)
    by_value = {}
    for group in ("patched_objects", "patched_classes", "timed_functions"):
        by_value |= notebook[group]()
    (folder / "handlers").mkdir()
    for name, each in handlers.patched_objects().items():
        (folder / "handlers" / f"{name}.pickle").write_bytes(pickle.dumps(each))
    for name, each in by_value.items():
        (folder / "handlers" / f"{name}.cloudpickle").write_bytes(cloudpickle.dumps(each))


def write_interface(folder):
    from compatibility.interface import interface

    Path("interface").mkdir()
    lines = sorted(interface(Path("interface").absolute()))
    (folder / "interface.txt").write_text("".join(f"{line}\n" for line in lines))


def write_diagnosed(folder):
    """Save a log and a scrape that have causes, a record, and the release's reports on them."""
    from compatibility import diagnosed
    from compatibility.interface import command

    scrape, record = diagnosed.run(folder / "diagnosed.jsonl")
    save_gzipped(folder / "diagnosed.txt.gz", scrape)
    (folder / "diagnosed_record.pickle").write_bytes(pickle.dumps(record))
    for name in ("diagnosed.jsonl", "diagnosed.txt.gz"):
        shutil.copyfile(folder / name, name)  # A report may name its source's path.
        (folder / f"{name}.report.json").write_text(command("report", name, "--json"))


def write_model_with_metrics(folder):
    from compatibility import handlers

    (folder / "model_with_metrics.pickle").write_bytes(pickle.dumps(handlers.model_with_metrics()))


def write_apps(folder):
    import stepwatch

    app = PlainTextResponse("ok")
    shared = stepwatch.configure(model_name="iris")
    apps = {
        "instrument": stepwatch.instrument(app, model_name="iris", metrics_path="/stats"),
        "shared": stepwatch.instrument(app, recorder=shared, metrics_path="/stats"),
        "middleware": stepwatch.StepwatchMiddleware(app, model_name="iris", metrics_path="/stats"),
    }
    (folder / "apps.pickle").write_bytes(pickle.dumps(apps))


if __name__ == "__main__":
    assert sys.version_info[:2] == (3, 11), "the tests load the copied functions on Python 3.11"
    [release] = sys.argv[1:]
    commit, folder = COMMITS[release], HERE / release
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        archive = ["git", "archive", "--output", f"{scratch}/release.zip", commit, "src"]
        subprocess.run(archive, cwd=HERE.parent.parent, check=True)
        # Imported by a relative path, so that the pickles hold no path of this machine.
        sys.path[:1] = ["release.zip/src", str(HERE.parent)]
        os.environ["TS_DISABLE_SYSTEM_METRICS"] = "true"
        socket.gethostname = lambda: "host-1"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        if release == "0.1.0":
            write_scrapes(folder, ["scrape", "openmetrics"])
            write_interface(folder)
        else:
            write_scrapes(folder, ["scrape", "openmetrics", "exponential"])
            write_diagnosed(folder)
            write_model_with_metrics(folder)
            write_apps(folder)
        write_logs_and_records(folder)
        write_handlers(folder)
        for lock in folder.glob(".*.lock"):  # TorchServe's logs are rotated under these.
            lock.unlink()
