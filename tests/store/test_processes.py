"""Forks, spawns, names and directories, in fresh interpreters."""

import fcntl
import os
import subprocess
import sys
import textwrap

import pytest

from stepwatch import configure, request
from support import Scrape, free_port, run_script

PRELUDE = """
import multiprocessing, os, sys
from stepwatch import *

def work(name="work", times=1):
    for _ in range(times):
        with request() as id, step(name):
            pass
    return id

def show(recorder):
    print(recorder.exporters[0].render().decode())

def in_child(method, target, *args):
    child = multiprocessing.get_context(method).Process(target=target, args=args)
    child.start()
    child.join()
    assert child.exitcode == 0
"""
STEPS = "stepwatch_step_duration_seconds_count"


@pytest.fixture
def run(tmp_path):
    def run(source, check=True, **env):
        env = {"TMPDIR": str(tmp_path), **env}
        return run_script(tmp_path, PRELUDE + textwrap.dedent(source), env=env, check=check)

    return run


@pytest.mark.server
def test_a_step_before_two_forks_counts_once_and_ids_differ(run, tmp_path):
    result = run(
        """
        recorder = configure()
        work("before")
        for _ in range(2):
            if os.fork() == 0:
                print(work("child"), file=sys.stderr, flush=True)
                os._exit(0)
            os.wait()
        print(work("after"), file=sys.stderr)
        show(recorder)
    """,
        PYTHONWARNINGS="ignore::DeprecationWarning",
    )
    assert Scrape(result.stdout).by(STEPS, "step") == {"before": 1, "child": 2, "after": 1}
    assert len(set(result.stderr.split())) == 3
    assert list(tmp_path.glob("stepwatch-*/*")) == []


@pytest.mark.server
def test_a_pool_forked_in_mid_request_records_its_steps_with_no_id(run):
    result = run("""
        @timed_step
        def task(_):
            return current_request_id()

        recorder = configure()
        with request(), step("outer"), multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(task, range(5)) == [None] * 5
        show(recorder)
    """)
    page = Scrape(result.stdout)
    assert page.by(STEPS, "step") == {"task": 5, "outer": 1}
    assert page.total("stepwatch_requests_in_flight") == 0


@pytest.mark.server
@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_a_child_that_calls_configure_joins_its_parents_newest_recorder(run, method):
    result = run(f"""
        def child():
            configure()
            work("child")

        if __name__ == "__main__":
            configure(), work("other")
            recorder = configure()
            in_child({method!r}, child)
            show(recorder)
    """)
    assert Scrape(result.stdout).by(STEPS, "step") == {"child": 1}


@pytest.mark.server
def test_a_pools_task_may_call_configure_each_time(run):
    result = run("""
        def task(_):
            configure(), work()

        if __name__ == "__main__":
            recorder = configure()
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.map(task, range(5))
            show(recorder)
    """)
    assert Scrape(result.stdout).total(STEPS) == 5


@pytest.mark.server
def test_recorders_of_one_process_stay_apart_whichever_is_used_first(run):
    result = run("""
        first, second = configure(), configure()
        work("second")
        show(first)
    """)
    assert Scrape(result.stdout).by(STEPS, "step") == {}


@pytest.mark.server
def test_recorders_with_one_name_add_up(run):
    result = run("""
        def child(name):
            configure(name=name)
            work(name)

        if __name__ == "__main__":
            for name in ("a/b", "A/b", "a/b"):
                in_child("spawn", child, name)
            show(configure(name="a/b"))
    """)
    assert Scrape(result.stdout).by(STEPS, "step") == {"a/b": 2}


@pytest.mark.server
def test_another_program_that_we_start_is_another_server(run):
    result = run("""
        import subprocess
        recorder = configure()
        work(*sys.argv[1:])
        if not sys.argv[1:]:
            subprocess.check_output([sys.executable, __file__, "other"])
        show(recorder)
    """)
    assert Scrape(result.stdout).by(STEPS, "step") == {"work": 1}


@pytest.mark.server
def test_mounted_apps_built_in_different_orders_stay_apart(run):
    result = run(
        """
        import asyncio
        from starlette.applications import Starlette
        from support import call

        app = Starlette()
        for name in "ab":
            app.mount(f"/{name}", child := Starlette())
            child.add_middleware(StepwatchMiddleware, model_name=name)

        def get(*paths):
            return [asyncio.run(call(app, "POST", path)) for path in paths]

        in_child("fork", get, "/a/invocations", "/b/invocations")
        in_child("fork", get, "/b/invocations", "/a/invocations")
        print(asyncio.run(call(app, "GET", "/b/metrics")).body.decode())
        """,
        PYTHONPATH=os.path.dirname(os.path.dirname(__file__)),
    )
    assert Scrape(result.stdout).by("stepwatch_request_duration_seconds_count", "model_name") == {
        "b": 2
    }


@pytest.mark.server
def test_the_apps_own_metrics_across_processes(run):
    result = run("""
        recorder = configure()
        hits, sizes = recorder.counter("hits"), recorder.histogram("size", buckets=[1])
        gauges = [recorder.gauge(mode, mode=mode) for mode in ("sum", "max", "latest")]

        def update(value):
            hits.inc(value), sizes.observe(value)
            for gauge in gauges:
                gauge.set(value)

        def alive():
            update(5), ready.set(), done.wait()

        context = multiprocessing.get_context("fork")
        ready, done = context.Event(), context.Event()
        update(2)
        context.Process(target=alive).start(), ready.wait()
        in_child("fork", update, 100), in_child("fork", update, 1)
        show(recorder), done.set()
    """)
    page = Scrape(result.stdout)
    totals = [page.total(name) for name in ("hits_total", "size_count", "sum", "max", "latest")]
    assert totals == [108, 4, 7, 5, 1]


@pytest.mark.server
def test_prometheus_clients_own_multiprocess_metrics_stay_right(run, tmp_path):
    (tmp_path / "theirs").mkdir()
    result = run(
        """
        from prometheus_client import Counter
        theirs, recorder = Counter("theirs", "The app's."), configure()
        theirs.inc()
        in_child("fork", theirs.inc, 10)
        show(recorder)
        """,
        PROMETHEUS_MULTIPROC_DIR=str(tmp_path / "theirs"),
    )
    page = Scrape(result.stdout)
    assert (page.series("theirs_total"), page.total("python_info")) == ([({}, 11)], 1)


@pytest.mark.server
def test_the_limit_on_label_sets_holds_over_restarts(run):
    result = run("""
        recorder = configure(schema=DimensionSchema(max_label_sets=3, models=["declared"]))

        def serve(name):
            with request(model_name=name):
                pass

        for name in [*map(str, range(10)), "declared"]:
            in_child("fork", serve, name)
        show(recorder)
    """)
    page = Scrape(result.stdout)
    expected = {"0": 1, "1": 1, "2": 1, "_other": 7, "declared": 1}
    for name in ("ts_inference_requests_total", "stepwatch_request_duration_seconds_count"):
        assert page.by(name, "model_name") == expected
    assert page.total("stepwatch_dropped_total", reason="merged_series_folded") == 14


@pytest.mark.usefixtures("no_maintenance")
def test_bad_files_are_skipped_counted_once_and_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWATCH_DIR", str(tmp_path))
    recorders = []
    for _ in range(2):  # Two writers with one pid.
        recorders.append(recorder := configure(name="app"))
        with request():
            pass
    good = next(tmp_path.glob("*.worker")).read_bytes()
    contents = [
        b"",
        good[:100],
        good.replace(b"store 2", b"store 3"),
        good.replace(b"unknown", b"unknowm"),
    ]
    for n, content in enumerate(contents):
        (tmp_path / f"n-app~v2.{n:016x}.worker").write_bytes(content)
    os.mkfifo(tmp_path / f"n-app~v2.{'a' * 16}.worker")
    (tmp_path / f"n-app~v2.{'b' * 16}.worker").symlink_to("missing")
    (tmp_path / "counter_1.db").write_bytes(b"foreign")
    (tmp_path / "n-app~v2.merged").write_bytes(b"damaged")
    for _ in range(3):
        page = Scrape(recorder.exporters[0].render())
        assert page.total("ts_inference_requests_total") == 2
        assert page.total("stepwatch_dropped_total", reason="bad_file") == 8
    assert len(list(tmp_path.glob("*.worker"))) == 8


@pytest.mark.parametrize(("stem", "version"), [("n-app", b"1"), ("n-app~v3", b"3")])
@pytest.mark.usefixtures("no_maintenance")
def test_files_of_another_format_stay_until_their_server_stops(
    stem, version, tmp_path, monkeypatch
):
    def serve_one_request():
        with configure(name="app") as recorder, request():
            pass
        return Scrape(recorder.exporters[0].render())

    monkeypatch.setenv("STEPWATCH_DIR", str(tmp_path))
    content = b"stepwatch store " + version + b"\n" + bytes(range(256))
    theirs = [tmp_path / f"{stem}.{'a' * 16}.worker", tmp_path / f"{stem}.merged"]
    for path in theirs:
        path.write_bytes(content)
    with theirs[0].open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # as its worker would
        page = serve_one_request()
    assert page.total("ts_inference_requests_total") == 1
    assert page.by("stepwatch_dropped_total", "reason") == {"bad_file": 1, "store_full": 0}
    assert [path.read_bytes() for path in theirs] == [content] * 2

    (stopped := tmp_path / "stopped").mkdir(0o700)
    for path in theirs:
        (stopped / path.name).write_bytes(content)
    monkeypatch.setenv("STEPWATCH_DIR", str(stopped))
    assert serve_one_request().total("stepwatch_dropped_total") == 0
    assert list(stopped.glob(f"{stem}.*")) == []


def test_an_unusable_stepwatch_dir_is_a_start_up_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path)
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    causes = {
        "file": "not a directory",
        "file/sub": "not a directory",
        "link/": "a link",
        "open": "chmod 700",
    }
    for name, cause in causes.items():
        monkeypatch.setenv("STEPWATCH_DIR", f"{tmp_path}/{name}")
        with pytest.raises(ValueError, match=f"STEPWATCH_DIR.*{cause}"):
            configure()
    monkeypatch.setenv("STEPWATCH_DIR", str(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(ValueError, match="owned by another user"):
        configure()


@pytest.mark.server
def test_a_default_directory_that_is_a_link_is_passed_over(run, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / f"stepwatch-{os.geteuid()}").symlink_to("theirs")
    result = run("""
        recorder = configure()
        in_child("fork", work)
        show(recorder)
    """)
    assert (Scrape(result.stdout).total(STEPS), os.listdir(tmp_path / "theirs")) == (1, [])


@pytest.mark.server
@pytest.mark.parametrize(
    "obstacle",
    [
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))",
        "import stepwatch._store.server as server; server.SUPPORTED = False",
    ],
)
def test_with_nowhere_to_share_numbers_are_per_process_with_one_warning(run, obstacle):
    result = run(f"""
        {obstacle}
        configure(), work()
        recorder = configure()
        work(times=3)
        show(recorder)
    """)
    assert Scrape(result.stdout).total(STEPS) == 3
    assert result.stderr.count("this process alone") == 1


def test_stepwatch_dir_is_made_at_first_use(tmp_path, monkeypatch):
    """A preloading master may be root, and its workers another user."""
    monkeypatch.setenv("STEPWATCH_DIR", str(path := tmp_path / "new"))
    recorder = configure()
    assert not path.exists()
    with recorder:
        assert path.exists()


@pytest.mark.server
def test_cleaning_up_leaves_other_folders_alone(run, tmp_path):
    base = tmp_path / f"stepwatch-{os.geteuid()}"
    base.mkdir(0o700)
    (base / "mine").mkdir(), (base / ("a" * 24)).mkdir()
    run("configure(), work()")
    assert os.listdir(base) == ["mine"]


@pytest.mark.server
def test_a_master_that_calls_configure_first_adds_up_with_its_workers_app(run):
    result = run("""
        def worker():
            instrument(print)
            work("worker")

        recorder = configure()
        work("master")
        in_child("fork", worker)
        show(recorder)
    """)
    assert Scrape(result.stdout).by(STEPS, "step") == {"master": 1, "worker": 1}


@pytest.mark.server
def test_a_child_that_only_runs_steps_does_not_take_the_metrics_address(run):
    result = run(f"""
        import threading

        def child():
            with step("predict"):
                print("stepwatch-metrics" in [each.name for each in threading.enumerate()])

        instrument(print, metrics_address="127.0.0.1:{free_port()}")
        in_child("fork", child)
    """)
    assert result.stdout == "False\n"


@pytest.fixture
def on_a_small_disk(tmp_path):
    """Run on a real file system of 64 kB, where a sparse mapping would die of SIGBUS."""
    mount = f"mount -t tmpfs -o size=64k,mode=700 none {tmp_path}"
    unshare = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run(["env", *unshare, mount], capture_output=True).returncode:
        pytest.skip("cannot mount a small file system here")
    fill = """
        import gc, time
        # A collection's pause is an update too. On a full disk it could be dropped and counted,
        # or not, depending on when the collector and the maintenance thread happen to run.
        gc.disable()
        FILLER = os.environ["STEPWATCH_DIR"] + "/filler.lock"

        def fill():
            with open(FILLER, "wb", buffering=0) as filler:
                filler.write(bytes(2**20))

        def make_room():
            os.unlink(FILLER)
            while not has_recovered(recorder._pipeline.store):  # It tries again each second.
                time.sleep(0.01)

        def has_recovered(store):
            with store.lock:
                return not store._failed
    """

    def run(source):
        source = PRELUDE + textwrap.dedent(fill) + textwrap.dedent(source)
        command = [*unshare, f'{mount} && exec "$0" -c "$1"', sys.executable, source]
        env = {**os.environ, "STEPWATCH_DIR": str(tmp_path)}
        return Scrape(subprocess.check_output(command, env=env, timeout=60))

    return run


@pytest.mark.server
def test_a_full_disk_drops_new_series_counts_them_and_recovers(on_a_small_disk):
    page = on_a_small_disk("""
        recorder = configure()
        work("early"), fill()
        for n in range(150):
            work(f"step{n}")
        work("early"), make_room(), work("step149")
        show(recorder)
    """)
    steps = page.by(STEPS, "step")
    lost = page.total("stepwatch_dropped_total", reason="store_full")
    assert (steps["early"], steps["step149"], sum(steps.values()) + lost) == (2, 1, 153)
    assert lost > 0


@pytest.mark.server
def test_a_worker_that_starts_on_a_full_disk_serves_the_totals_and_recovers(on_a_small_disk):
    page = on_a_small_disk("""
        def late():
            work("lost")
            assert b'step="early"' in recorder.exporters[0].render()
            make_room(), work("late")

        recorder = configure()
        work("early"), fill(), in_child("fork", late)
        show(recorder)
    """)
    assert page.by(STEPS, "step") == {"early": 1, "late": 1}
    assert page.total("stepwatch_dropped_total", reason="store_full") > 0
    assert page.total("stepwatch_requests_in_flight") == 0


@pytest.mark.server
@pytest.mark.parametrize("preload", [[], ["__main__"], ["served"]])
def test_a_fork_servers_pool_joins_an_app_that_the_fork_server_made_too(run, preload, tmp_path):
    """The fork server imports what it preloads, which on Python 3.14 includes the main script."""
    source = "from stepwatch import *\napp = instrument(print, recorder=(recorder := configure()))"
    (tmp_path / "served.py").write_text(source)
    result = run(f"""
        {"from served import recorder" if preload == ["served"] else source.splitlines()[1]}

        if __name__ == "__main__":
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload({preload})
            with context.Pool(2, initializer=configure) as pool:
                pool.map(work, ["task"] * 5)
            show(recorder)
    """)
    assert Scrape(result.stdout).by(STEPS, "step") == {"task": 5}


@pytest.mark.server
def test_the_last_set_of_a_latest_gauge_wins_when_the_wall_clock_steps_back(run):
    result = run("""
        import time
        recorder = configure()
        gauge = recorder.gauge("version", mode="latest")
        in_child("fork", gauge.set, 1)
        wall = time.time
        time.time = lambda: wall() - 3600
        in_child("fork", gauge.set, 2)
        show(recorder)
    """)
    assert Scrape(result.stdout).total("version") == 2


@pytest.mark.server
def test_a_process_that_could_not_join_does_so_later_with_its_numbers(run):
    result = run("""
        import resource, time

        def child():
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            work("early", times=3)
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            joined.wait(60), work("early")

        recorder, context = configure(), multiprocessing.get_context("fork")
        joined, deadline = context.Event(), time.monotonic() + 30
        (process := context.Process(target=child)).start()
        while b"early" not in recorder.exporters[0].render() and time.monotonic() < deadline:
            time.sleep(0.05)
        joined.set(), process.join()
        show(recorder)
    """)
    page = Scrape(result.stdout)
    assert page.by(STEPS, "step") == {"early": 4}
    assert page.total("stepwatch_dropped_total", reason="not_shared") == 1


@pytest.mark.server
def test_a_raised_label_limit_applies_after_a_reload_and_moves_nothing(run):
    result = run("""
        def serve(limit, names):
            configure(name="app", schema=DimensionSchema(max_label_sets=limit))
            for name in names:
                with request(model_name=name):
                    pass

        recorder = configure(name="app")
        for limit, names in [(2, "ab"), (2, "cd"), (3, "cd"), (1, "ac")]:
            in_child("fork", serve, limit, names)
            recorder.exporters[0].render()
        show(recorder)
    """)
    counts = Scrape(result.stdout).by("ts_inference_requests_total", "model_name")
    assert counts == {"a": 2, "b": 1, "c": 1, "_other": 4}


@pytest.mark.server
def test_a_log_handler_that_records_cannot_deadlock_with_a_full_disk(on_a_small_disk):
    page = on_a_small_disk("""
        import logging, threading

        class Counting(logging.Handler):
            def emit(self, record):
                # If the store's lock were held for this call, the other thread could not finish.
                other = threading.Thread(target=logged.inc, daemon=True)
                other.start(), other.join(20)
                results.append(other.is_alive()), handled.set()

        recorder, results, handled = configure(), [], threading.Event()
        logged = recorder.counter("logged")
        logging.getLogger("stepwatch").addHandler(Counting())
        logged.inc(0), fill()
        for n in range(150):
            work(f"step{n}")
        assert handled.wait(30) and results == [False]
        show(recorder)
    """)
    assert page.total("logged_total") == 1
