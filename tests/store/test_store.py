"""The store against a plain model, with threads, kills and merges."""

import gc
import multiprocessing
import os
import random
import struct
import threading
import zlib
from bisect import bisect_left
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from stepwatch._store import Limit, Spec, Store, files, identify, totals

# A store must survive forks made while its threads run.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

COUNTER = Spec("c", "counter", labels=("key",))
GAUGE = Spec("g", "sum", labels=("key",))
HISTOGRAM = Spec("h", "histogram", labels=("key",), bounds=(0.25, 0.5))


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWATCH_DIR", str(tmp_path))
    return Store(identify("test"), print)


def updates(seed):
    chance = random.Random(seed)
    return [((f"key-{chance.randrange(150)}",), chance.random()) for _ in range(200)]


def apply(store, seed):
    for key, value in updates(seed):
        with store.lock:
            store.table(COUNTER)[key][0] += value
            store.table(GAUGE)[key][0] += 1
            store.table(HISTOGRAM).observe(key, value)


def worker(store, pipe):
    with ThreadPoolExecutor(3) as pool:
        while pipe.poll(60):
            pipe.send(list(pool.map(lambda seed: apply(store, seed), pipe.recv())))


def lasting_cells(snapshot):
    return {
        (spec.name, key, at): cell
        for spec in (COUNTER, HISTOGRAM)
        for key, cells in snapshot.get(spec, {}).items()
        for at, cell in enumerate(cells)
    }


@pytest.mark.parametrize("seed", range(3))
def test_totals_match_a_plain_model_and_never_fall(store, seed, tmp_path):
    chance, context = random.Random(seed), multiprocessing.get_context("fork")
    model, live, falls, stop = Counter(), [], [], threading.Event()

    def keep_reading():
        last = {}
        while not stop.wait(0.005):
            now = lasting_cells(store.read())
            falls.extend(key for key in last if now.get(key, -1) < last[key])
            last = now

    with ThreadPoolExecutor(1) as reader:
        reading = reader.submit(keep_reading)
        try:
            for _ in range(40):
                if not live or (len(live) < 4 and chance.random() < 0.4):
                    ours, theirs = context.Pipe()
                    live.append(
                        (context.Process(target=worker, args=(store, theirs)), ours, Counter())
                    )
                    live[-1][0].start()
                process, pipe, gauge = chosen = chance.choice(live)
                seeds = [chance.getrandbits(32) for _ in range(3)]
                pipe.send(seeds)
                assert pipe.poll(30)
                pipe.recv()
                for key, value in (each for seed in seeds for each in updates(seed)):
                    model["c", key, 0] += value
                    model["h", key, bisect_left(HISTOGRAM.bounds, value)] += 1
                    model["h", key, 3] += value
                    gauge[key] += 1
                if chance.random() < 0.4:
                    process.kill(), process.join(), live.remove(chosen)

                snapshot = store.read()
                cells = {key: cell for key, cell in lasting_cells(snapshot).items() if cell}
                assert cells == pytest.approx(dict(model), rel=1e-12)
                gauges = {key: cell for key, [cell] in snapshot.get(GAUGE, {}).items()}
                assert gauges == sum((gauge for _, _, gauge in live), Counter())
                assert len(list(tmp_path.glob("*.worker"))) <= len(live) + 1
        finally:
            stop.set()
            for process, _, _ in live:
                process.kill(), process.join()
        reading.result()
    assert falls == []


def test_a_kill_at_any_moment_leaves_a_whole_file(store):
    chance, context = random.Random(0), multiprocessing.get_context("fork")

    def churn(done):
        for n in range(10**6):
            with store.lock:
                store.table(COUNTER)[(f"{os.getpid()}-{n % 300}",)][0] += 1
            done.value += 1

    finished = 0
    for kills in range(1, 16):
        done = context.RawValue("q")
        process = context.Process(target=churn, args=(done,))
        process.start()
        while kills == 15 and not done.value and process.is_alive():
            process.join(0.01)  # On a busy machine, all the others may die before they count.
        process.join(chance.uniform(0, 0.03))
        process.kill(), process.join()
        finished += done.value
        snapshot = store.read()
        assert finished <= sum(lasting_cells(snapshot).values()) <= finished + kills
    assert finished > 0


def test_merging_never_lowers_a_total_in_the_last_digit():
    chance = random.Random(0)
    for _ in range(2000):
        parts = [
            {COUNTER: {("k",): [chance.random() * 10 ** chance.randrange(9)]}} for _ in range(4)
        ]
        before = totals.total(parts)[COUNTER]["k",]
        assert totals.total([totals.merge(parts[:3]), parts[3]])[COUNTER]["k",] >= before


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.usefixtures("no_maintenance")
def test_no_series_falls_or_moves_whatever_the_workers_limits(store, seed):
    chance, workers, last = random.Random(seed), [], {}
    for sent in range(1, 150):
        if not workers or (len(workers) < 4 and chance.random() < 0.2):
            limits = Limit(("a",), chance.randrange(2, 9), (("0",),)), Limit(("b",), 3)
            worker = Store(identify("test"), print)
            workers.append((worker, worker.table(Spec("c", "counter", "", ("a", "b"), (), limits))))
        worker, table = chance.choice(workers)
        with worker.lock:
            table[str(chance.randrange(20)), str(chance.randrange(6))][0] += 1
        if chance.random() < 0.1:
            workers = [each for each in workers if each[0] is not worker]
            worker = table = None
            gc.collect()  # A store's lock ends with it, as with its process.
        if chance.random() < 0.5:
            [family] = [series for spec, series in store.read().items() if spec.name == "c"]
            now = {key: count for key, [count] in family.items()}
            assert [key for key in last if now.get(key, 0) < last[key]] == []
            assert sum(now.values()) == sent
            last = now
    assert len({a for a, _ in last} - {"0", "_other"}) <= 8
    assert len({b for _, b in last} - {"_other"}) == 3


@pytest.mark.usefixtures("no_maintenance")
def test_an_earliest_gauge_keeps_a_dead_process_and_ignores_one_that_has_not_set_it(
    store, tmp_path
):
    started = Spec("started", "earliest")
    store.open()
    for n, time in enumerate([20, 0, 10]):
        files.write(tmp_path / f"n-test~v2.{n:016x}.worker", {started: {(): [time]}})
    with store.lock:
        store.table(started).set((), 30)
    assert [store.read()[started] for _ in range(2)] == [{(): [10]}] * 2


@pytest.mark.usefixtures("no_maintenance")
def test_a_crash_in_mid_merge_counts_nothing_twice(store, tmp_path):
    dead = tmp_path / f"n-test~v2.{0:016x}.worker"
    store.open()
    for _ in range(2):  # The second time is the file that the crash did not remove.
        files.write(dead, {COUNTER: {("k",): [5]}})
        assert store.read()[COUNTER] == {("k",): [5]}
    assert not dead.exists()


def test_a_version_2_file_opens(tmp_path):
    """Built from the documented layout, and not by our writer."""

    def entry(family, text, *cells):
        text += b" " * (-len(text) % 8)
        return struct.pack(
            f"=QII{len(text)}s{len(cells)}d", family, len(text), zlib.crc32(text), text, *cells
        )

    spec = b'{"name":"h","kind":"histogram","help":"","labels":["key"],"bounds":[0.25,0.5],'
    spec += b'"limits":[{"labels":["key"],"max_combinations":5,"reserved":[["a"]]}],'
    spec += b'"group":"","width":1,"exponential":false}'
    body = entry(0, spec) + entry(32, b'["k"]', 1, 0, 2, 7.5)
    header = struct.pack("=24sQ", b"stepwatch store 2\n", 32 + len(body))
    (tmp_path / "file").write_bytes(header + body + bytes(64))
    assert files.read(tmp_path / "file") == {HISTOGRAM: {("k",): [1, 0, 2, 7.5]}}


def test_any_damage_is_either_harmless_or_refused(tmp_path):
    chance, path = random.Random(0), tmp_path / "file"
    files.write(path, {HISTOGRAM: {("k",): [1, 0, 2, 7.5]}, COUNTER: {("a",): [1], ("b",): [2]}})
    whole, refused = path.read_bytes(), 0
    for _ in range(2000):
        data = bytearray(whole[: chance.choice([None, chance.randrange(1, len(whole))])])
        data[chance.randrange(len(data))] = chance.randrange(256)
        path.write_bytes(data)
        try:
            assert (
                min(lasting_cells(totals.total([files.read(path)] * 2)).values(), default=0) >= -15
            )
        except files.BadFileError:
            refused += 1
    assert refused > 1500


def test_a_reader_follows_a_growing_file_and_checks_its_numbers_each_time(tmp_path):
    writer = files.Writer(tmp_path / "file")
    writer.publish()
    first, reader = writer.add(COUNTER, ("a",)), files.Reader(writer.path)
    assert reader.read() == {COUNTER: {("a",): [0]}}
    first[0] = 2
    writer.add(GAUGE, ("b",))[0] = -1
    assert reader.read() == {COUNTER: {("a",): [2]}, GAUGE: {("b",): [-1]}}
    for damage in (-1, float("inf"), float("nan")):
        first[0] = damage
        with pytest.raises(files.BadFileError):
            reader.read()
    first[0] = 3
    assert reader.read()[COUNTER] == {("a",): [3]}
