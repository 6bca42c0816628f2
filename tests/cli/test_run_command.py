"""`stepwatch run`, with real servers and real signals."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest

from stepwatch._cli import main
from support import eventually, free_port, serve

APP = """
import asyncio, contextlib, time
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

def encode():
    time.sleep(0.01)
    return "first"

encode()  # To warm up.

async def predict(request):
    return JSONResponse(encode())

async def hang(request):
    print("hanging")
    time.sleep(100)

@contextlib.asynccontextmanager
async def lifespan(app):
    yield
    print("the app has shut down")

app = Starlette(routes=[Route("/predict", predict), Route("/hang", hang)], lifespan=lifespan)

def make():
    asyncio.get_running_loop()
    return app
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "main.py").write_text(APP)
    (tmp_path / "temporary").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setattr("tempfile.tempdir", None)
    return tmp_path


@contextmanager
def run(folder, arguments, start=("-m", "stepwatch")):
    with serve(*start, "run", *arguments.split(), "--port", "{port}", cwd=folder) as server:
        yield server
    assert not temporary_logs(folder)


def temporary_logs(folder):
    return list(folder.glob("temporary/stepwatch-run-*"))


def stopped(server, number):
    """Signal the command's process group, as a terminal does, and return all that it printed."""
    os.killpg(server.process.pid, number)
    assert server.process.wait(60) == 0
    assert "Traceback" not in server.log
    return server.log


@pytest.mark.server
def test_the_served_app_gets_none_of_the_reports_packages(folder):
    (folder / "modules.py").write_text(
        "import sys\nfrom starlette.responses import JSONResponse\n"
        "async def app(scope, receive, send):\n"
        "    await JSONResponse(list(sys.modules))(scope, receive, send)\n"
    )
    with run(folder, "modules:app --lifespan off") as server:
        modules = set(server.client.get("/predict").json())
        stopped(server, signal.SIGINT)
    assert modules & {"stepwatch", "numpy", "jinja2", "rich"} == {"stepwatch"}


@pytest.mark.server
@pytest.mark.parametrize("by_variables", [False, True], ids=["options", "variables"])
def test_ctrl_c_prints_the_report_of_this_run(folder, monkeypatch, by_variables):
    (folder / "kept.jsonl").write_text("an earlier line\n")
    arguments = "main:app --model-name m"
    if by_variables:
        monkeypatch.setenv("STEPWATCH_STEPS", "main:encode,main:hang")
        monkeypatch.setenv("STEPWATCH_LOG", "kept.jsonl")
    else:
        arguments += " --step main:encode,main:hang --log kept.jsonl"
    with run(folder, arguments) as server:
        ids = [server.client.get("/predict").headers["x-request-id"] for _ in range(20)]
        eventually(lambda: "press Ctrl-C" in server.log)
        output = stopped(server, signal.SIGINT)
    assert "metrics at /metrics. Its steps: encode, hang." in output
    assert re.findall(r"No request has the step (\w+)", output) == ["hang"]
    assert "stepwatch report kept.jsonl --html" in output
    assert "Nothing is recorded" not in output
    assert "the app has shut down" in output
    assert re.search(r"(?m)^m  20 requests", output)
    assert re.search(r"(?m)^ encode +20 ", output)
    earlier, *lines = (folder / "kept.jsonl").read_text().splitlines()
    assert (earlier, [json.loads(line)["request_id"] for line in lines]) == ("an earlier line", ids)


@pytest.mark.server
def test_sigterm_with_workers_a_factory_and_no_room_in_any_file(folder):
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
    small = "from stepwatch._cli import inbox, main; inbox.MAX_HELD_BYTES = 2000; exit(main())"
    arguments = "main:make -- --factory --workers 2 --no-access-log"
    with run(folder, arguments, start=("-B", "-c", f"{no_room}; {small}")) as server:
        for _ in range(40):
            server.client.get("/predict").raise_for_status()
        output = stopped(server, signal.SIGTERM)
    assert output.count("press Ctrl-C") == 1
    assert " 40 requests" in output
    assert "as in --step main:Model.encode" in output


SCRIPT = """
if __name__ == "__main__":
    import sys, uvicorn
    uvicorn.run(app, port=int(sys.argv[1]))
"""
GUNICORN = "-m gunicorn -b 127.0.0.1:{port} -w 2"


@pytest.mark.server
@pytest.mark.parametrize(
    "command",
    [
        "main.py {port}; true",  # A shell that stays, and that passes no signal on.
        "-m hypercorn -b 127.0.0.1:{port} main:app",
        f"{GUNICORN} -k uvicorn_worker.UvicornWorker --preload main:app",
        f"{GUNICORN} -k asgi main:app",
    ],
    ids=["script", "hypercorn", "gunicorn", "gunicorn's own worker"],
)
def test_a_servers_own_command(folder, command):
    (folder / "main.py").write_text(APP + SCRIPT)
    shell = "sh", "-c", f"{'' if ';' in command else 'exec'} {sys.executable} {command}"
    start = "-m", "stepwatch", "run", "--step", "main:encode", "--"
    with serve(*start, *shell, cwd=folder, env={"HOME": str(folder)}) as server:
        assert all(server.client.get("/predict").headers["x-request-id"] for _ in range(10))
        output = stopped(server, signal.SIGTERM)
    assert "the app has shut down" in output
    assert re.search(r"(?m)^ encode +10 ", output)


SIGNALLED = """
import os, signal, sys
print("inherited", signal.getsignal(signal.SIGHUP).name)
for name in sys.argv[2:]:
    line = f"received {name}.\\n".encode()
    signal.signal(signal.Signals[name], lambda *_, line=line: os.write(1, line))
"""


@pytest.mark.server
@pytest.mark.parametrize("inherited", ["SIG_DFL", "SIG_IGN"], ids=["plain", "nohup"])
def test_a_servers_own_signals_reach_it_unchanged(folder, inherited):
    names = "SIGUSR1 SIGUSR2 SIGTTIN SIGTTOU SIGWINCH SIGHUP SIGHUP SIGHUP SIGQUIT".split()
    (folder / "main.py").write_text(APP + SIGNALLED + SCRIPT)
    start = f"import signal; signal.signal(signal.SIGHUP, signal.{inherited})"
    start = "-c", f"{start}; from stepwatch._cli import main; exit(main())"
    with serve(
        *start, "run", "--", sys.executable, "main.py", "{port}", *names, cwd=folder
    ) as server:
        eventually(lambda: "press Ctrl-C" in server.log)

        def received():
            return re.findall(r"received (SIG\w+)\.", server.log)

        for count, name in enumerate(names, 1):
            server.process.send_signal(signal.Signals[name])
            eventually(lambda count=count: len(received()) == count)
        assert server.client.get("/predict").json() == "first"
        output = stopped(server, signal.SIGTERM)
        assert received() == names
    assert f"inherited {inherited}" in output
    assert "the app has shut down" in output


def output_of(*command, **keywords):
    env = os.environ | keywords.pop("env", {})
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60, **keywords)


LAUNCHER = sys.executable, "-m", "stepwatch", "run"
STATE = """
import os, sys
third_party = {name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names
state = [sys.path, sys.argv[1:], sys.modules["sitecustomize"].OWNER]
"""


@pytest.fixture
def other_sitecustomize(folder, monkeypatch):
    (folder / "other").mkdir()
    (folder / "other" / "sitecustomize.py").write_text("OWNER = 'theirs'")
    monkeypatch.setenv("PYTHONPATH", str(folder / "other"), prepend=os.pathsep)


@pytest.mark.server
def test_a_process_that_serves_nothing_is_left_alone(other_sitecustomize):
    source = STATE + "print(state, sorted({*sys.modules} - {'__future__'}))"
    command = sys.executable, "-c", source, "--log", "theirs", "--", "-h"
    result = output_of(*LAUNCHER, "--step", "main:encode", "--", *command)
    assert result.stdout == output_of(*command, check=True).stdout
    assert (result.returncode, "served no ASGI app" in result.stderr) == (1, True)


@pytest.mark.server
def test_the_app_is_imported_as_it_is_without_us(folder, other_sitecustomize):
    ending = """
import logging, threading
state += [os.environ["PYTHONPATH"], logging.root.handlers, threading.active_count()]
print(state, sorted(third_party - {"stepwatch"}), flush=True)
os._exit(0)
"""
    (folder / "probe.py").write_text(STATE + ending)
    arguments = "probe:app", "--port", "0"
    uvicorn = sys.executable, "-P", "-m", "uvicorn"
    expected = output_of(*uvicorn, *arguments, check=True).stdout
    assert output_of(*LAUNCHER, "--step", "main:encode", *arguments).stdout == expected
    variables = {"STEPWATCH_APP": "probe:app", "STEPWATCH_STEPS": "main:encode"}
    auto = output_of(*uvicorn, "stepwatch.auto:app", "--port", "0", env=variables).stdout
    assert auto == expected.replace("probe:app", "stepwatch.auto:app")


@pytest.mark.server
def test_an_inherited_socket_and_an_app_that_has_stepwatch_already(folder):
    ending = "import stepwatch\napp = stepwatch.instrument(app, model_name='own')"
    route = '"/v1/models/m:predict", predict, methods=["POST"]'
    (folder / "main.py").write_text(APP.replace('"/predict", predict', route) + ending)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [*LAUNCHER, "main:app", "--fd", str(listener.fileno())]
        keywords = {"pass_fds": [listener.fileno()], "stdout": subprocess.PIPE, "text": True}
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/models/m:predict"
        with subprocess.Popen(command, **keywords) as process:
            try:
                httpx.post(url, timeout=60, trust_env=False).raise_for_status()
            finally:
                process.terminate()
            assert re.search(r"(?m)^own  1 request", process.communicate(timeout=60)[0])


@pytest.mark.server
def test_a_reload_keeps_the_requests_before_it(folder):
    with run(folder, "--reload main.py --step main:encode") as server:
        count = 0

        def has_reloaded():
            nonlocal count
            (folder / "main.py").write_text(APP.replace("first", "the second"))
            answer = server.client.get("/predict").json()
            count += 1
            return answer == "the second"

        server.client.get("/predict")
        eventually(lambda: "Reloading" in server.log or has_reloaded())
        eventually(lambda: server.log.count("startup complete") >= 2)
        assert server.client.get("/predict").json() == "the second"
        output = stopped(server, signal.SIGINT)
    assert re.search(rf"(?m)^ encode +{count + 2} ", output)


@pytest.mark.server
def test_a_third_ctrl_c_ends_a_server_that_is_stuck(folder):
    with run(folder, "main:app") as server:
        with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
            connection.sendall(b"GET /hang HTTP/1.1\r\nhost: app\r\n\r\n")
            eventually(lambda: "hanging" in server.log)
            eventually(
                lambda: (
                    server.process.send_signal(signal.SIGINT) or server.process.poll() is not None
                )
            )
        assert re.search("stepwatch: (No request finished|To keep the requests)", server.log)


@pytest.mark.server
def test_killing_the_command_leaves_no_server_and_no_log(folder):
    with run(folder, "main:app") as server:
        assert temporary_logs(folder)
        os.killpg(server.process.pid, signal.SIGKILL)
        eventually(lambda: "the app has shut down" in server.log)


@pytest.mark.server
@pytest.mark.parametrize(
    ("arguments", "ending", "expected"),
    [
        ("--step main:encod --reload", "", "main has no encod. Did you mean main:encode?\n"),
        ("--workers 2", "1 / 0", "ZeroDivisionError: division by zero\nstepwatch: the app could"),
    ],
)
def test_a_failure_to_load_stops_the_server_and_is_shown_once(
    folder, capfd, arguments, ending, expected
):
    (folder / "main.py").write_text(APP + ending)
    assert main(["run", "main:app", "--port", str(free_port()), *arguments.split()]) == 1
    printed = capfd.readouterr().err
    assert printed.count(expected) == 1
    assert "importlib" not in printed
    assert not temporary_logs(folder)


def test_a_port_in_use(capsys):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        assert main(["run", "main:app", "--port", str(port)]) == 1
    assert capsys.readouterr().err.startswith(f"stepwatch: port {port} is in use.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name the app to serve"),
        ("main:app --workers many", "'many' is not a valid integer"),
        ("main:app --stepp main:f", "--stepp"),
        ("python main.py", "A command needs -- before it."),
        ("-- main:app --port many", "'many' is not a valid integer"),
        ("-- no-such-server --port 1", "cannot run no-such-server: No such file"),
        ("--step encode -- true", "needs a module, a colon and a name"),
        ("--log missing/log -- true", "cannot write the log missing/log"),
        ("main:app --port 70000", "--port must be from 0 to 65535"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    assert main(["run", *arguments.split()]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("missing", ["uvicorn", "rich"])
def test_a_missing_package_names_the_extra(capsys, monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    assert main(["run", "main:app"]) == 1
    assert 'pip install ".[cli]"' in capsys.readouterr().err
