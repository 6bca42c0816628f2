"""Serves digits.py with two workers on loopback, sends it images, and shows what Stepwatch saw."""

import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from sklearn.datasets import load_digits

SHOWN = ("ts_", "request_predict_seconds_count", "stepwatch_step_duration_seconds_sum")


def wait_for(server, log):
    deadline = time.monotonic() + 120
    while log.read_text().count("startup complete") < 2:
        if server.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"The server did not start:\n{log.read_text()}")
        time.sleep(0.2)


def show(client, log):
    digits = load_digits()
    images, labels = digits.data[-300:].tolist(), digits.target[-300:].tolist()

    def classify(image):
        return client.post("/v1/models/digits:predict", json={"instances": [image]})

    with ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(classify, images))
    guesses = [reply.raise_for_status().json()["predictions"][0] for reply in replies]
    right = sum(guess == label for guess, label in zip(guesses, labels, strict=True))
    print(f"Sent {len(images)} images that the model had not seen. It got {right} right.")

    request_id = replies[-1].headers["x-request-id"]
    print(f"\nThe last reply's id:\nx-request-id: {request_id}")
    time.sleep(0.2)  # A request is recorded just after its reply.
    print("\nIts latency line:")
    print(*(line for line in log.read_text().splitlines() if request_id in line))
    print("\nFrom /metrics, which either worker answers with the totals of both:")
    lines = client.get("/metrics").text.splitlines()
    print(*(line for line in lines if line.startswith(SHOWN)), sep="\n")
    print(f"\n$ stepwatch report {log.name}", flush=True)
    subprocess.run(
        [sys.executable, "-m", "stepwatch", "report", log.name], cwd=log.parent, check=True
    )


def main():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = f"-m uvicorn digits:app --port {port} --workers 2 --no-access-log".split()
    with (
        tempfile.TemporaryDirectory() as folder,
        (log := Path(folder, "server.log")).open("w") as output,
        subprocess.Popen(
            [sys.executable, *command], cwd=Path(__file__).parent, stderr=output
        ) as server,
        # A connection for each request, so that both workers get some.
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers={"connection": "close"}, trust_env=False
        ) as client,
    ):
        try:
            wait_for(server, log)
            show(client, log)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
