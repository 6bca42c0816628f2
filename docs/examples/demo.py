"""Finds the fault in untouched.py, applies the fix that the report advises, and shows the gain.

The app is served on loopback, and gets images that its model has not seen.
"""

import json
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx

# A shared machine's speed swings for seconds at a time, so a shorter run may prove nothing.
CLIENTS, SECONDS = 8, 15
STEPWATCH = [sys.executable, "-m", "stepwatch"]


@contextmanager
def serving(folder, log, workers, *, show_report):
    """Run the app during the block, and yield its URL. When it stops, it prints its report."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = f"run untouched:app --log {log} -- --workers {workers}"
    print(f"\n$ stepwatch {command}", flush=True)
    options = ["--port", str(port), "--app-dir", Path(__file__).parent, "--no-access-log"]
    with (
        (messages := Path(folder, "server.txt")).open("w") as errors,
        subprocess.Popen(
            [*STEPWATCH, *command.split(), *options],
            cwd=folder,
            stdout=None if show_report else subprocess.DEVNULL,
            stderr=errors,
        ) as server,
    ):
        try:
            deadline = time.monotonic() + 120
            # One worker alone opens its port only after its start-up.
            while (text := messages.read_text()).count(
                "startup complete"
            ) < workers or "running on" not in text:
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"The server did not start:\n{text}")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def send_images(url):
    def client(number):
        sent = 0
        while time.monotonic() < deadline:
            http.post(f"/classify/{-1 - (number * 37 + sent) % 300}").raise_for_status()
            sent += 1
        return sent

    # A connection for each request, so that every worker gets some.
    http = httpx.Client(base_url=url, headers={"connection": "close"}, timeout=60, trust_env=False)
    began = time.monotonic()
    deadline = began + SECONDS
    with http, ThreadPoolExecutor(CLIENTS) as clients:
        sent = sum(clients.map(client, range(CLIENTS)))
    rate = sent / (time.monotonic() - began)
    print(f"{CLIENTS} clients counted {rate:.0f} requests a second.\n", flush=True)


def main(folder):
    with serving(folder, "before.jsonl", 1, show_report=True) as url:
        send_images(url)

    command = [*STEPWATCH, "report", "--json", "before.jsonl"]
    printed = subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout
    fix = json.loads(printed)["models"][0]["fixes"][0]
    if fix["action"] != "add_workers":
        sys.exit("\nThis machine has no free core for a second worker, so the demo ends here.")
    with serving(folder, "after.jsonl", fix["count"], show_report=False) as url:
        send_images(url)

    print("$ stepwatch compare before.jsonl after.jsonl", flush=True)
    subprocess.run([*STEPWATCH, "compare", "before.jsonl", "after.jsonl"], cwd=folder, check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
