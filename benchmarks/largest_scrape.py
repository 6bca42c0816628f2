"""The size of a scrape under the default limits, when workers come and go with ever new labels."""

import multiprocessing
import os
import random
import tempfile
import time

from stepwatch import configure
from stepwatch.exporters import CauseRecord, PrometheusExporter, RequestRecord, StepRecord

MODELS, STEPS, WORKERS = 400, 400, 4
KSERVE_STEPS = "preprocess predict explain postprocess".split()
KSERVE_STEPS += "decode_request inference explain_handle encode_response".split()
CAUSES = "running blocked awaiting queue cpu_wait event_loop gil thread_pool gc unknown".split()
CAUSES += ["server_queue", "proxy_queue"]
OUTCOMES = "ok", "client_error", "error", "cancelled"
OPTIONAL = "queue first_chunk first_token time_per_token tokens server_queue proxy_queue loop_lag"
FORK = multiprocessing.get_context("fork")


def many_steps(labeler, labels, chance):
    """Yield the fields of one request that runs every step."""
    names = [labeler.step_names[f"step{n}"] for n in range(STEPS)]
    steps = [StepRecord(name=name, duration=0.01, labels=labels) for name in names]
    yield {"outcome": "ok", "steps": steps}


def every_label(labeler, labels, chance):
    """Yield the fields of requests that vary every label, and fill every optional metric."""
    names = [*KSERVE_STEPS, *(f"step{chance.randrange(STEPS)}" for _ in range(22))]
    for n, name in enumerate(map(labeler.step_names.__getitem__, names)):
        error = labeler.error_types[f"Error{chance.randrange(100)}"]
        yield {
            # Each successful route also gets a series at zero for its errors, so most succeed.
            "outcome": "ok" if n < 27 else OUTCOMES[n - 26],
            "method": chance.choice(["GET", "POST", "PUT"]),
            "route": labeler.routes[f"/route/{chance.randrange(600)}"],
            "status": chance.randrange(200, 600),
            "steps": [StepRecord(name=name, duration=0.01, labels=labels, error_type=error)],
            "causes": [CauseRecord(cause=cause, step=name, seconds=0.01) for cause in CAUSES],
            "_share_corrections": [(labels, name, 0.01), (labels, name, -0.01)],
            **dict.fromkeys([*OPTIONAL.split(), "request_bytes", "reply_bytes"], 1),
        }


def serve(recorder, traffic, seed):
    labeler, chance = recorder._pipeline.labeler, random.Random(seed)
    for model in range(MODELS):
        labels = labeler.labels((f"model{model}", "default"), ())
        for fields in traffic(labeler, labels, chance):
            common = {"request_id": "", "time": 0, "duration": 0.1, "inference": True}
            recorder.exporters[0].on_request(RequestRecord(labels=labels, **common, **fields))


def measure(traffic):
    recorder = configure(name="app", exporters=[exporter := PrometheusExporter()])
    for seed in range(WORKERS):
        in_a_child(serve, recorder, traffic, seed)
    exporter.render()  # This one merges the dead workers' files.
    began = time.process_time()
    body = exporter.render()
    seconds, lines = time.process_time() - began, body.count(b"\n")
    print(f"{traffic.__name__}: {len(body) / 1e6:.1f} MB, {lines:,} lines, {seconds:.2f} s of CPU")


def in_a_child(function, *arguments):
    child = FORK.Process(target=function, args=arguments)
    child.start(), child.join()
    assert child.exitcode == 0


if __name__ == "__main__":
    for each in (many_steps, every_label):
        # A process that uses the directory would put it back, so the work is done in a child.
        with tempfile.TemporaryDirectory() as os.environ["STEPWATCH_DIR"]:
            in_a_child(measure, each)
