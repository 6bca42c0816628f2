"""Real servers' totals through cleaners, reloads, junk names and full disks."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from stepwatch._store import FileLock
from support import Scrape, eventually, fetch, free_port, serve

pytestmark = pytest.mark.server

GUNICORN = "-m gunicorn trouble_app:app -b 127.0.0.1:{port} -k uvicorn_worker.UvicornWorker".split()
REQUESTS = "ts_inference_requests_total"
DROPPED = "stepwatch_dropped_total"


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    """Where the servers' directories go."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path / f"stepwatch-{os.geteuid()}"


def post(server, count=1, path="/v1/models/m:predict"):
    """Send requests, and return the pids that answered."""
    return {int(server.client.post(path).raise_for_status().text) for _ in range(count)}


def workers(server):
    return psutil.Process(server.process.pid).children()


def wait_for_workers(base, count):
    eventually(lambda: len(list(base.glob("*/*.worker"))) >= count, 60)


def post_to_each(server, count):
    """Have each worker answer `count` requests, by stopping the others meanwhile."""
    for chosen in workers(server):
        others = [each for each in workers(server) if each != chosen]
        for each in others:
            each.suspend()
        assert post(server, count) == {chosen.pid}
        for each in others:
            each.resume()


def replace_workers(server):
    """Reload gunicorn, and wait until the old workers have exited."""
    old = workers(server)
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: not any(each.is_running() for each in old), 60)


def wait_for_total(server, count):
    """A worker records a request just after it sends the reply's last byte."""
    eventually(lambda: server.scrape().total(REQUESTS) == count)


def wait_until_all_have_open(server, path):
    def has_it_open(worker):
        with suppress(FileNotFoundError):  # It has closed some other file meanwhile.
            return any(path.samefile(each) for each in Path(f"/proc/{worker.pid}/fd").iterdir())

    eventually(lambda: all(map(has_it_open, workers(server))))


def remove_tree(folder):
    """Remove it in one step. `rmtree` alone fails if a worker puts a file back meanwhile."""
    shutil.rmtree(folder.rename(folder.with_name("removed")))


def finished_files(folder):
    return sorted(path for path in folder.rglob("*") if path.suffix != ".new")


def drops(page):
    return {reason: count for reason, count in page.by(DROPPED, "reason").items() if count}


def test_whatever_a_cleaner_removes_comes_back_and_no_scrape_falls(base):
    with serve(*GUNICORN, "-w", "2") as server:
        wait_for_workers(base, 2)
        post(server, 30)
        replace_workers(server)
        post_to_each(server, 10)
        wait_for_total(server, 50)
        [directory], sent = base.iterdir(), 50
        everything = finished_files(directory)
        for pattern in ("*/*.worker", "*/*.merged", "*/*.drops", "*/*.lock", "*/*.owner", "*"):
            wait_until_all_have_open(server, next(directory.glob("*.merged")))
            target = next(base.glob(pattern))
            remove_tree(base) if target.is_dir() else target.unlink()
            assert [server.scrape().total(REQUESTS) for _ in range(6)] == [sent] * 6, pattern
            post_to_each(server, 5)
            wait_for_total(server, sent := sent + 10)
        eventually(lambda: finished_files(directory) == everything)
        assert drops(server.scrape()) == {}


def test_idle_workers_keep_their_files_fresh_and_put_them_back(base):
    address = f"127.0.0.1:{free_port()}"
    with serve(*GUNICORN, "-w", "2", env={"ADDRESS": address}) as server:
        wait_for_workers(base, 2)
        post_to_each(server, 5)
        eventually(lambda: list(base.glob("*/*.merged")))
        paths = [base, *finished_files(base)]
        for path in paths:
            os.utime(path, (0, 0))
        eventually(lambda: all(min(p.stat().st_mtime, p.stat().st_atime) > 0 for p in paths))
        remove_tree(base)
        eventually(lambda: all(path.exists() for path in paths))

        # The listener holds its lock again, so a new worker does not try to take its address.
        server.process.send_signal(signal.SIGTTIN)
        wait_for_workers(base, 3)
        eventually(lambda: server.log.count("Application startup complete") == 3)
        page = Scrape(fetch(f"http://{address}/metrics").text)
        assert (page.total(REQUESTS), drops(page)) == (10, {})


def test_a_worker_that_exits_just_after_a_cleaner_came_puts_everything_back(base):
    with serve(*GUNICORN) as server:
        post(server, 5)
        replace_workers(server)
        post(server, 3)
        wait_for_total(server, 8)
        [worker] = workers(server)
        remove_tree(base), worker.terminate()
        eventually(lambda: not worker.is_running())
        page = eventually(server.scrape)
        assert (page.total(REQUESTS), drops(page)) == (8, {})


def test_a_file_that_nobody_can_put_back_is_counted_as_lost(base):
    with serve(*GUNICORN) as server:
        post(server, 5)
        replace_workers(server)
        post(server, 3)
        wait_for_total(server, 8)
        [worker], [file] = workers(server), base.glob("*/*.worker")
        worker.suspend(), file.unlink(), worker.kill()
        for _ in range(2):
            page = eventually(server.scrape)
            assert (page.total(REQUESTS), drops(page)) == (5, {"lost_file": 1})
        eventually(lambda: "their numbers are lost" in server.log)


def test_a_reload_with_other_buckets_keeps_counts_and_sums_and_its_alert_clears(base, tmp_path):
    buckets = tmp_path / "buckets"
    buckets.write_text("5 20")
    histograms = "stepwatch_step_duration_seconds", "request_predict_seconds"

    def counts_and_sums(page):
        return tuple(page.total(name + part) for name in histograms for part in ("_count", "_sum"))

    with serve(*GUNICORN, env={"BUCKETS": str(buckets)}) as server:
        post(server, 50)
        wait_for_total(server, 50)

        buckets.write_text("1 10 20")
        server.process.send_signal(signal.SIGTTIN)  # One more worker, with the new buckets.
        wait_for_workers(base, 2)
        post_to_each(server, 5)
        wait_for_total(server, 60)
        seen = {}
        for other in workers(server):
            other.suspend()
            page = server.scrape()
            other.resume()
            seen[tuple(page.by("request_predict_seconds_bucket", "le"))] = counts_and_sums(page)
        [before] = set(seen.values())
        assert (len(seen), before[::2]) == (2, (60, 60))
        assert drops(server.scrape())["conflicting_family"] > 0

        replace_workers(server)
        first, page = server.scrape(), server.scrape()
        assert counts_and_sums(page) == pytest.approx(before)
        assert drops(first) == drops(page)
        for name in histograms:
            # All that is known of the 55 old observations is that they were under 5 seconds.
            assert page.by(f"{name}_bucket", "le") == {"1.0": 5, "10.0": 60, "20.0": 60, "+Inf": 60}


def test_junk_names_and_recycled_workers_never_inflate_a_rate(base):
    increase, last, sent = 0, {}, 0
    with serve(*GUNICORN, "-w", "2") as server:
        wait_for_workers(base, 2)
        for turn in range(6):
            for n in range(15):
                post(server, 2, f"/v1/models/junk-{turn}-{n % 12}:predict")
            wait_for_total(server, sent := sent + 30)
            if turn % 2:
                replace_workers(server)
            now = server.scrape().by(REQUESTS, "model_name")
            assert [name for name in last if now.get(name, 0) < last[name]] == []
            increase += sum(now[name] - last.get(name, 0) for name in now)
            last = now
        assert (increase, len(last)) == (sent, 20 + 1)
        assert drops(server.scrape())["merged_series_folded"] > 0


def test_a_server_that_swaps_models_neither_grows_nor_folds(base):
    with serve(*GUNICORN, "-w", "2") as server:
        wait_for_workers(base, 2)
        for turn in (1, 2):
            post_to_each(server, 1)
            for n in range(25):  # The limit is 20.
                post(server, 3, f"/v1/models/adapter-{turn}-{n}:predict")
                expected = {"m": 2 * turn, f"adapter-{turn}-{n}": 3}
                eventually(lambda e=expected: server.scrape().by(REQUESTS, "model_name") == e)
                post(server, 1, f"/unload/adapter-{turn}-{n}")
            if turn == 1:
                workers(server)[0].kill()
                eventually(lambda: server.log.count("Application startup complete") == 3)
            for other in workers(server):
                other.suspend()
                assert "adapter" not in server.scrape().text
                other.resume()
            eventually(lambda: server.scrape() and not list(base.glob("*/*removal*")))
        assert drops(server.scrape()) == {}
        eventually(lambda: all(b"adapter-1" not in f.read_bytes() for f in base.glob("*/*.worker")))
        assert b"adapter" not in next(base.glob("*/*.merged")).read_bytes()


def test_a_full_disk_with_recycled_workers_shows_in_every_scrape(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = f"mount -t tmpfs -o size=256k,mode=700 none {disk}"
    unshare = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run(["env", *unshare, mount], capture_output=True).returncode:
        pytest.skip("cannot mount a small file system here")
    command = [*unshare, f'{mount} && exec "$@"', "sh", sys.executable, *GUNICORN]
    options = "--preload", "--max-requests", "6"

    def scrape_after_a_new_worker():
        # A leaving worker closes connections that it has not read, so each call is retried.
        first = eventually(lambda: post(server))
        eventually(lambda: post(server) != first)
        return eventually(server.scrape)

    with serve(*command, *options, program="env", env={"STEPWATCH_DIR": str(disk)}) as server:
        server.client.post("/filler").raise_for_status()
        pages = [scrape_after_a_new_worker() for _ in range(3)]
        lost = [page.total(DROPPED, reason="store_full") for page in pages]
        assert 0 < lost[0] < lost[1] < lost[2]
        eventually(lambda: server.client.delete("/filler").is_success)
        frozen = pages[-1].total(REQUESTS)
        eventually(lambda: scrape_after_a_new_worker().total(REQUESTS) > frozen)
        assert eventually(server.scrape).total(DROPPED, reason="store_full") >= lost[2]


def test_a_reader_that_never_lets_go_of_the_lock_does_not_fail_scrapes(base):
    """This process stands for a worker that was stopped while it read the files."""
    with serve(*GUNICORN, "-w", "2") as server:
        wait_for_workers(base, 2)
        post_to_each(server, 3)
        wait_for_total(server, 6)
        lock = FileLock(next(base.glob("*/*~v2.lock")))
        eventually(lock.acquire)
        replace_workers(server)  # Nobody can merge their files now.
        post(server)
        wait_for_total(server, 7)
        assert len(list(base.glob("*/*.worker"))) > 2
        lock.release()
        page = server.scrape()
        assert (page.total(REQUESTS), page.total(DROPPED)) == (7, 0)
