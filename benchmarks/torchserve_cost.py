"""The CPU time that `legacy` mode adds to a request, its writers' included.

The peer is the peer stack, plus the same seven lines through `logging.FileHandler`.
"""

import logging
import os
import socket
import sys
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path

from asgi_correlation_id import correlation_id

import apps
from measure import added, interleaved, post, verdict
from stepwatch import configure
from stepwatch.exporters import PrometheusExporter, TorchServeExporter

ROUNDS, CALLS = 30, 500
LINES = {"ts_metrics.log": 2, "model_metrics.log": 5}


def peer(folder):
    """The peer stack, and loggers set up as a user would for TorchServe's layout."""
    folder.mkdir()
    ts_log, model_log = loggers = [logging.getLogger(name.replace(".", "_")) for name in LINES]
    for logger, name in zip(loggers, LINES, strict=True):
        handler = logging.FileHandler(folder / name)
        layout = "%(asctime)s,%(msecs)03d - %(message)s,timestamp:%(created)d"
        handler.setFormatter(logging.Formatter(layout, "%Y-%m-%dT%H:%M:%S"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    host = f"|#hostname:{socket.gethostname()}"
    model = f"%s:%s|#ModelName:resnet,Level:Model{host},requestID:%s"
    names = [f"ts_handler_{step}.Milliseconds" for step in apps.STEPS]
    names += ["HandlerTime.ms", "PredictionTime.ms"]
    stack = apps.peer_stack()

    # The values are given, so the peer pays for no further timers.
    async def app(scope, receive, send):
        await stack(scope, receive, send)
        ts_log.info(f"Requests2XX.Count:1.0|#Level:Host{host}")
        ts_log.info(f"QueueTime.Milliseconds:%s|#Level:Host{host}", 0.0)
        for name in names:
            model_log.info(model, name, 0.01, correlation_id.get())

    return partial(post, app, apps.PATH)


def ours(folder, *beside):
    exporter = TorchServeExporter(mode="legacy", log_dir=folder)
    app = apps.stepwatch(recorder=configure(exporters=[exporter, *beside]))
    calls = count(1)

    async def job():
        await post(app, apps.PATH)
        if next(calls) % CALLS == 0:
            exporter.close()  # So that a round pays for writing all of its own lines.

    return job


def main():
    os.environ["TS_DISABLE_SYSTEM_METRICS"] = "true"  # The peer has none.
    with tempfile.TemporaryDirectory() as root:
        jobs = {
            "bare": partial(post, apps.build(), apps.PATH),
            "peer": peer(Path(root, "peer")),
            "legacy": ours(Path(root, "legacy")),
            "both": ours(Path(root, "both"), PrometheusExporter()),
        }
        times = interleaved(jobs, rounds=ROUNDS, calls=CALLS, clock=time.process_time)
        for job in list(jobs)[1:]:
            for name, each in LINES.items():
                written = Path(root, job, name).read_bytes().count(b"\n")
                assert written == each * CALLS * (ROUNDS + 1), (job, name, written)
    theirs, legacy, both = (added(times, job) for job in ("peer", "legacy", "both"))
    print("CPU time added to a request, over all threads:")
    print(f"  peer stack and logging.FileHandler  {theirs * 1e6:7.1f} µs")
    print(f"  legacy mode                         {legacy * 1e6:7.1f} µs")
    print(f"  legacy mode and PrometheusExporter  {both * 1e6:7.1f} µs")
    return verdict("legacy mode / peer", legacy / theirs, 1.0)


if __name__ == "__main__":
    sys.exit(not main())
