"""Checks the report's capacity, its advice and its target rate against what clients get.

python benchmarks/advice.py [CASE]...

For each case of limits.py, eight clients saturate the server. Each advised fix is then applied, and
the clients are asked again. Some cases also get light traffic, whose report must give the capacity
and a rate for a target, and are then sent that rate. Cases that lack their packages are skipped.
The case `demo` is `make demo`, whose comparison must show the gain.
"""

import asyncio
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from diagnosis import Case, client, load

from servers import serve, upstream

SECONDS, LIGHT_SECONDS, TARGET_SECONDS = 4, 8, 60  # A busy queue's p95 takes long to settle.
TARGET_P95 = 0.2
# The aim is a p95 within a third of the target. From light traffic it is often lower than that,
# which is printed as missed. The script fails only if it is higher, or under today's figures.
MIN_P95 = 0.08
# Each request has a new connection, so that every worker gets some.
CLIENTS = Case("", "/predict", None, keep_alive=False)

CASES = "sleep python native forest semaphore lock thread_pool httpx_pool c_function torch".split()
CASES += "forest_in_threads batcher new_client minilm minilm_on_all_cores demo".split()
WITH_NOTHING_TO_FIX = ["slow_upstream", "own_thread"]  # Eight clients cannot saturate these.
WITH_LIGHT_TRAFFIC = "sleep python native forest thread_pool c_function minilm".split()
WITH_A_TARGET = "sleep python thread_pool c_function".split()
PACKAGES = {
    "forest": "sklearn",
    "demo": "sklearn",
    "torch": "torch",
    "minilm": "sentence_transformers",
}
DEMO = Path(__file__).parent.parent / "docs" / "examples" / "demo.py"


class Server:
    def __init__(self, port, log):
        self._port, self._log = port, log

    def saturate(self):
        """Return the requests a second that the clients get."""
        self._forget()
        began = time.perf_counter()
        return len(asyncio.run(load(self._port, CLIENTS, SECONDS))) / (time.perf_counter() - began)

    def send_at_random(self, rate, seconds):
        """Return the latencies of requests that arrive at random, whether or not others ended."""

        async def one(delay):
            await asyncio.sleep(delay)
            await client(self._port, "/predict", CLIENTS, None, times)

        async def send():
            chance = random.Random(0)
            delays = [chance.uniform(0, seconds) for _ in range(round(rate * seconds))]
            await asyncio.wait_for(asyncio.gather(*map(one, delays)), seconds + 60)

        self._forget()
        times = []
        asyncio.run(send())
        return times

    def report(self):
        time.sleep(0.3)
        target = f"p95<{TARGET_P95}s"
        command = [sys.executable, "-m", "stepwatch", "report", "--json", "--target", target]
        printed = subprocess.run([*command, self._log], capture_output=True, check=True).stdout
        return json.loads(printed)["models"][0]

    def _forget(self):
        time.sleep(0.3)
        self._log.unlink(missing_ok=True)


@contextmanager
def serving(case, upstream_url, fix=None):
    action, count = (fix["action"], str(fix["count"])) if fix else ("", "")
    options = ["--workers", count] if action == "add_workers" else []
    with tempfile.TemporaryDirectory() as folder:
        log, errors = Path(folder, "requests.jsonl"), Path(folder, "errors")
        env = {"CASE": case, "FIX": action, "COUNT": count, "UPSTREAM": upstream_url}
        env["LOG_FILE"] = str(log)
        options += ["--log-level", "info"]
        with (
            errors.open("w") as output,
            serve("uvicorn", "limits:app", *options, env=env, log=output) as (_, port),
        ):
            workers, deadline = int(count) if action == "add_workers" else 1, time.time() + 120
            while errors.read_text().count("startup complete") < workers and time.time() < deadline:
                time.sleep(0.1)
            asyncio.run(load(port, CLIENTS, 1))  # This warms it up.
            yield Server(port, log)


def within(what, ours, theirs, tolerance):
    is_met = ours is not None and abs(ours / theirs - 1) <= tolerance
    print(f"  {what:44}{ours or 0:7.1f}{theirs:9.1f}", "" if is_met else "MISSED", flush=True)
    return is_met


def check_capacity(case, server):
    """Return the clients' rate, the advised fixes, and whether each figure was close enough."""
    rate, report = server.saturate(), server.report()
    print(f"{case}: {report['verdict']['sentence']}")
    if case in WITH_NOTHING_TO_FIX:
        return rate, report["fixes"], [not report["fixes"]]
    capacity = report["capacity"]
    what = f"capacity, limited by {(capacity['limit'] or {}).get('kind')}"
    met = [within(what, capacity["max_requests_per_second"], rate, 0.2), bool(report["fixes"])]
    if case in WITH_LIGHT_TRAFFIC:
        server.send_at_random(rate / 5, LIGHT_SECONDS)
        light = server.report()["capacity"]
        met.append(within("  from light traffic", light["max_requests_per_second"], rate, 0.25))
    if case in WITH_A_TARGET:
        target_rate = light["target"]["requests_per_second"]
        p95 = statistics.quantiles(server.send_at_random(target_rate, TARGET_SECONDS), n=20)[-1]
        what = f"p95 in ms, at {target_rate:.0f} a second"
        is_close = within(what, p95 * 1000, TARGET_P95 * 1000, 1 / 3)
        met.append(is_close or MIN_P95 < p95 < TARGET_P95)
    return rate, report["fixes"], met


def check_demo():
    printed = subprocess.run([sys.executable, DEMO], capture_output=True, text=True, check=True)
    verdict = re.search(r"after: .*\n(.*?\))", printed.stdout)[1]
    print(f"demo: {verdict}", "" if verdict.startswith("Faster") else "MISSED")
    return verdict.startswith("Faster")


def check(case, upstream_url):
    if (package := PACKAGES.get(case.partition("_")[0])) and not find_spec(package):
        print(f"{case}: skipped, because it needs {package}")
        return True
    if case == "demo":
        return check_demo()
    with serving(case, upstream_url) as server:
        before, fixes, met = check_capacity(case, server)
    for rank, fix in enumerate(fixes):
        if fix["action"] == "add_cores" or (rank and fix["action"] == "do_less"):
            continue  # The machine has no more cores, and less work cannot be slower.
        with serving(case, upstream_url, fix) as server:
            after = server.saturate()
        what, predicted = (
            f"{fix['action']}: {after / before:.2f} times",
            fix["max_requests_per_second"],
        )
        met.append(after >= (1.0 if rank else 1.3) * before)
        what += "" if met[-1] else ", TOO LITTLE"
        if predicted:
            met.append(within(what, predicted, after, 0.3))
        else:
            print(f"  {what}, with no prediction")
    return all(met)


def main(*cases):
    print(f"{'requests a second':46}{'report':>7}{'clients':>9}")
    with upstream(0.04) as url:
        return all([check(case, url) for case in cases or CASES + WITH_NOTHING_TO_FIX])  # noqa: C419


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
