"""`handler_app`, with handlers that need neither torch nor the `torchserve` package."""

import asyncio
import json
import re
import struct
import sys
import threading
import time
import uuid
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from stepwatch import configure, get_recorder
from stepwatch.exporters import PrometheusExporter
from stepwatch.torchserve import (
    PredictionException,
    TorchServeExporter,
    _jobs,
    _worker,
    handler_app,
)
from support import Reply, Scrape, call, http_scope

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"], ids=[""])]

URL = "/predictions/m"


@pytest.fixture(autouse=True)
def _isolated_imports(monkeypatch):
    monkeypatch.setenv("TS_DISABLE_SYSTEM_METRICS", "true")
    monkeypatch.setenv("TS_ENABLE_METRICS_API", "false")
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("my_handler", None)


@asynccontextmanager
async def running(handler, *, mode="prometheus", lifespan=True, **options):
    """Yield a client of the handler's app. `http.app` is the app."""
    if mode:
        options["exporter"] = TorchServeExporter(mode=mode, auto_detect=True)
    app = handler_app(handler, "m", **options)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://t") as http:
        http.app = app
        try:
            if lifespan:
                async with app.router.lifespan_context(app):
                    yield http
            else:
                yield http
                async with app.router.lifespan_context(app):  # Only to end the worker's thread.
                    pass
        finally:
            get_recorder(app).close()


async def scrape(http):
    return Scrape((await http.get("/metrics")).text)


async def until(check):
    async with asyncio.timeout(30):
        while not await check():
            await asyncio.sleep(0.005)


def for_each(work):
    """Return a handler that answers each row with `work(row, context, idx)`."""
    return lambda data, context: data and [work(row, context, i) for i, row in enumerate(data)]


class Stateful:
    """Keeps a call's rows on itself, as handlers do. `inference` waits for `gate`."""

    def __init__(self, clock=None):
        self.clock, self.calls, self.threads = clock, [], set()
        self.gate, self.entered = threading.Event(), threading.Event()
        self.gate.set()

    def initialize(self, context):
        self.context = context
        self.threads.add(threading.current_thread())
        self.inference()  # A warm-up

    def preprocess(self, data):
        self.rows = [row["body"] for row in data]
        self.calls.append(list(self.context.request_ids.values()))

    def inference(self):
        self.threads.add(threading.current_thread())
        self.entered.set()
        assert self.gate.wait(30)
        time.sleep(0.001)
        if self.clock:
            self.clock.advance(1)

    def handle(self, data, context):
        self.preprocess(data)
        self.inference()
        return self.rows


async def start_one_and_hold_it(http, handler):
    handler.gate.clear()
    handler.entered.clear()
    first = asyncio.create_task(http.post(URL, content="first"))
    assert await asyncio.to_thread(handler.entered.wait, 30)
    return first


async def queue_up(http, count, already=0):
    tasks = [asyncio.create_task(http.post(URL, content=str(n))) for n in range(count)]

    async def all_wait():
        return (await scrape(http)).total("stepwatch_requests_waiting") == already + count

    await until(all_wait)
    return tasks


def archive(folder="model", *, yaml="", source="", **model):
    Path(folder, "MAR-INF").mkdir(parents=True)
    model = {"handler": "my_handler.py", "configFile": "c.yaml", "modelVersion": "2.0", **model}
    Path(folder, "MAR-INF/MANIFEST.json").write_text(json.dumps({"model": model}))
    Path(folder, "c.yaml").write_text(yaml)
    Path(folder, "my_handler.py").write_text(source)
    return folder


@pytest.mark.parametrize("batch_size", [1, 3])
async def test_each_client_gets_its_own_answer_from_one_thread(batch_size):
    handler = Stateful()
    async with running(handler, batch_size=batch_size, max_batch_delay_ms=1) as http:
        replies = await asyncio.gather(*(http.post(URL, content=str(n)) for n in range(20)))
    assert [reply.text for reply in replies] == [str(n) for n in range(20)]
    assert len(handler.threads) == 1
    assert handler.threads.isdisjoint(threading.enumerate())


async def test_queue_time_is_the_wait_for_the_handler_and_the_queue_is_bounded(clock):
    handler = Stateful(clock)
    exporters = [TorchServeExporter(mode="prometheus"), PrometheusExporter(registry=None)]
    recorder = configure(exporters=exporters, clock=clock)
    async with running(handler, mode=None, recorder=recorder, job_queue_size=3) as http:
        tasks = [await start_one_and_hold_it(http, handler), *await queue_up(http, 3)]
        refused = await http.post(URL)
        assert (await http.get("/ping")).json() == {"status": "Healthy"}
        handler.gate.set()
        await asyncio.gather(*tasks)
        found = await scrape(http)
    assert (refused.status_code, refused.json()["type"]) == (503, "ServiceUnavailableException")
    assert found.total("ts_queue_latency_microseconds") == (1 + 2 + 3) * 1e6
    assert found.by("ts_inference_requests_total", "model_name") == {"m": 5}
    assert found.total("stepwatch_requests_waiting") == 0
    steps = found.by("stepwatch_step_duration_seconds_count", "step")
    assert steps == {"preprocess": 4, "inference": 4}  # Not the warm-up


async def test_a_full_batch_does_not_wait_and_is_logged_once():
    handler = Stateful()
    async with running(handler, mode="log", batch_size=3, max_batch_delay_ms=10**6) as http:
        await asyncio.gather(*(http.post(URL) for _ in range(3)))
    assert [len(ids) for ids in handler.calls] == [3]

    def names(log):
        lines = Path(f"logs/{log}_metrics.log").read_text().splitlines()
        return Counter(line.split()[2].partition(".")[0] for line in lines)

    once = "ts_handler_preprocess", "ts_handler_inference", "HandlerTime", "PredictionTime"
    assert names("model") == dict.fromkeys(once, 1)
    expected = {"WorkerLoadTime": 1, "WorkerThreadTime": 2, "QueueTime": 3, "Requests2XX": 3}
    assert names("ts").items() >= expected.items()


async def test_a_handler_never_gets_a_clients_id_and_logs_keep_it():
    def work(row, context, idx):
        own = context.get_request_id(idx)
        context.metrics.add_counter("ByPosition", 1, idx)
        context.metrics.add_metric_to_cache(f"ById{idx}", "count").add_or_update(1, [], own)
        return [own, context.get_request_header(idx, "x-request-id")]

    sent = [{"x-request-id": each} for each in ("../outside", "same", "same")] + [{}]
    async with running(for_each(work), mode="log", batch_size=4, max_batch_delay_ms=10**6) as http:
        replies = await asyncio.gather(*(http.post(URL, headers=each) for each in sent))
    in_handler, in_header = zip(*(reply.json() for reply in replies), strict=True)
    assert len({uuid.UUID(each) for each in in_handler}) == 4
    ids = ("../outside", "same", "same", in_handler[3])
    assert tuple(reply.headers["x-request-id"] for reply in replies) == in_header == ids
    links = [reply.headers.get("x-handler-request-id") for reply in replies]
    assert links == [*in_handler[:3], None]
    log = Path("logs/model_metrics.log").read_text()
    for name in ("ByPosition", "ById", "PredictionTime", "HandlerTime"):
        logged = ",".join(re.findall(rf" {name}.*requestID:(.*),timestamp", log))
        assert sorted(logged.split(",")) == sorted(ids)


def multipart(*parts, end=b"--b--\r\n"):
    lines = [b"--b\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n" % part for part in parts]
    return "multipart/form-data; boundary=b", b"".join(lines) + end


FORM = "application/x-www-form-urlencoded"
BODIES = {
    "no type": (("", b"\xff"), {"body": b"\xff"}),
    "json": (("application/json; charset=utf-8", b'{"a": 1}'), {"body": {"a": 1}}),
    "broken json": (("application/json", b"{"), {"body": b"{"}),
    "deep json": (("application/json", b"[" * 10**6), {"body": b"[" * 10**6}),
    "text": (("text/plain", "é".encode()), {"body": "é"}),
    "form": ((FORM.upper(), b"a=1&b=%FF+x&a=2&bare"), {"a": b"2", "b": b"\xff x"}),
    "form with no values": ((FORM, b"bare&&empty="), {"bare": b"", "empty": b""}),
    "multipart": (
        multipart(
            ('name="é"'.encode(), b"\xff"),
            (b'name="data"; filename="a"', b"\r\n--a\r\n"),
            (b'name="j"; filename="a"\r\nX-Empty: \r\nCONTENT-TYPE: application/json', b"[1]"),
            (b'name="empty"', b""),
        ),
        {"é": b"\xff", "data": b"\r\n--a\r\n", "j": [1], "empty": b""},
    ),
}


@pytest.mark.parametrize(("sent", "row"), BODIES.values(), ids=BODIES)
async def test_bodies_are_decoded_as_torchserve_does(sent, row):
    rows = []
    async with running(for_each(lambda row, *_: rows.append(row))) as http:
        await http.post(URL, headers={"content-type": sent[0]}, content=sent[1])
    assert rows == [row]


BAD_FORMS = {
    "more than 1000 fields": multipart(*[(b'name="a"', b"")] * 1001),
    "has more than 1000": (FORM, b"a=1&" * 1001),
    "ends before its last boundary": multipart((b'name="a"', b"1"), end=b""),
    "has no name": multipart((b'filename="a"', b"1")),
    "names no boundary": ("multipart/form-data", b""),
    "cannot be read": (multipart()[0], b"--b\r\n\x00\r\n\r\n"),
}


@pytest.mark.parametrize(("cause", "sent"), BAD_FORMS.items(), ids=BAD_FORMS)
async def test_a_bad_form_is_refused_with_its_cause(cause, sent):
    async with running(Stateful) as http:
        reply = await http.post(URL, headers={"content-type": sent[0]}, content=sent[1])
    assert reply.status_code == 400
    assert cause in reply.json()["message"]


async def test_routes_and_limits():
    handler = for_each(lambda row, context, idx: context.get_request_header(idx, "explain"))
    async with running(handler, max_request_bytes=3) as http:
        assert (await http.put(f"{URL}/1.0", content="abc")).text == "False"
        assert (await http.post("/explanations/m")).text == "True"
        assert (await http.post(URL, content="abcd")).status_code == 413
        missing = [await http.post(url) for url in ("/predictions/x", f"{URL}/2", "/models")]
        found = await scrape(http)
    assert [(reply.status_code, reply.json()["type"]) for reply in missing] == [
        (404, f"{what}NotFoundException") for what in ("Model", "ModelVersion", "Resource")
    ]
    assert found.by("ts_inference_requests_total", "model_version") == {"1.0": 1, "default": 2}


@pytest.mark.parametrize(
    ("url", "version", "from_query", "url_path"),
    [
        (f"{URL}?q=1", "default", {}, ""),
        (f"{URL}/1.0/v1/chat/completions/", "1.0", {}, "v1/chat/completions"),
        ("/invocations?body=1", "default", {}, None),
        ("/invocations?model_name=m&q", "default", {"model_name": b"m", "q": b""}, None),
        ("/models/m/invoke?q=1", "default", {"q": b"1"}, None),
        ("/m/predict?q=a+%C3%A9", "default", {"q": "a é".encode()}, None),
        ("/m/1.0/predict", "1.0", {}, None),
    ],
)
async def test_each_route_gives_the_handler_what_torchserves_does(
    url, version, from_query, url_path
):
    calls = []

    def work(row, context, idx):
        calls.append((row, context.get_request_header(idx, "url_path")))

    async with running(for_each(work)) as http:
        assert (await http.post(url, content="x")).status_code == 200
        for other in ("/invocations?model_name=x", "/models/x/invoke", "/m/2/predict"):
            assert (await http.post(other)).json()["type"].startswith("Model")
        [(labels, count)] = (await scrape(http)).series("ts_inference_requests_total")
    assert calls == [({**from_query, "body": b"x"}, url_path)]
    assert (labels["model_name"], labels["model_version"], count) == ("m", version, 1)


async def test_cors_headers_are_on_every_reply_unless_the_handler_sets_them(monkeypatch):
    monkeypatch.setenv("TS_CORS_ALLOWED_ORIGIN", "https://a.example")
    monkeypatch.setenv("TS_CORS_ALLOWED_METHODS", "GET, POST")
    origin = "Access-Control-Allow-Origin"
    handler = for_each(lambda row, context, idx: context.set_response_header(idx, origin, "*"))
    async with running(handler) as http:
        replies = [await http.post(URL), await http.options(URL), await http.get("/nothing")]
        found = await scrape(http)
    assert [(reply.status_code, reply.headers[origin]) for reply in replies] == [
        (200, "*"),
        (200, "https://a.example"),
        (404, "https://a.example"),
    ]
    for reply in replies:
        assert reply.headers["access-control-allow-methods"] == "GET, POST"
        assert "access-control-allow-headers" not in reply.headers
    assert found.total("ts_inference_requests_total") == 1

    monkeypatch.setenv("TS_CORS_ALLOWED_HEADERS", "a\nb")
    with pytest.raises(ValueError, match=r"TS_CORS_ALLOWED_HEADERS .*one line of ASCII"):
        handler_app(handler, "m")


async def test_a_header_that_is_not_latin_1_fails_no_request():
    handler = for_each(lambda row, context, i: context.set_response_header(i, "label", row["body"]))
    async with running(handler, batch_size=2, max_batch_delay_ms=10**6) as http:
        replies = await asyncio.gather(*(http.post(URL, json=text) for text in ("cat", "é 猫")))
    assert [dict(reply.headers.raw)[b"label"] for reply in replies] == [b"cat", b"\xe9 ?"]


async def test_each_request_of_a_batch_has_its_own_headers_and_status():
    def work(row, context, idx):
        if context.get_request_header(idx, "X-Bad"):
            context.set_response_status(422, "Bad", idx)
            return {"error": 1}
        context.set_response_content_type(idx, "text/csv")
        return "a,é"

    async with running(for_each(work), batch_size=2, max_batch_delay_ms=10**6) as http:
        good, bad = await asyncio.gather(http.post(URL), http.post(URL, headers={"x-bad": "1"}))
    assert (good.status_code, good.headers["content-type"], good.text) == (200, "text/csv", "a,é")
    assert (bad.status_code, bad.text) == (422, '{\n  "error": 1\n}')
    assert "content-type" not in bad.headers


@pytest.mark.parametrize(
    ("outcome", "status", "message"),
    [
        (PredictionException("x", 513), 513, "x"),
        (PredictionException("x", 99), 503, "Prediction failed"),
        (MemoryError(), 507, "Out of resources"),
        (RuntimeError("CUDA out of memory"), 507, "Out of resources"),
        (KeyError("a secret"), 503, "Prediction failed"),
        (SystemExit(), 503, "Prediction failed"),
        ("no list", 503, "Invalid model predict output"),
        ([1, 2], 503, "number of batch response mismatched"),
        ([object()], 503, "Unsupported model output data type."),
    ],
)
async def test_a_failure_has_torchserves_status_and_serving_goes_on(
    outcome, status, message, caplog
):
    outcomes = iter([None, outcome, ["fine"]])  # The first call initializes a function.

    def handle(data, context):
        if isinstance(result := next(outcomes), BaseException):
            raise result
        return result

    async with running(handle) as http:
        reply = await http.post(URL, headers={"x-request-id": "abc"})
        assert (await scrape(http)).by("ts_inference_requests_total", "model_name") == {"m": 1}
        assert (await http.post(URL)).text == "fine"
    assert reply.status_code == status
    assert reply.json() == {"code": status, "type": "InternalServerException", "message": message}
    assert "failed for the requests abc" in caplog.text


def send_chunk(context, text, code=200, message=""):
    """Write what `send_intermediate_predict_response` writes for one chunk."""

    def string(text):
        return struct.pack("!i", len(text)) + text.encode()

    status, end = struct.pack("!i", code) + string(message), struct.pack("!i", -1)
    entry = string(context.get_request_id()) + string("") + status + bytes(4) + string(text)
    context.cl_socket.sendall(status + entry + end)


async def test_a_stream_that_fails_breaks_the_connection():
    def work(row, context, idx):
        send_chunk(context, "one")
        raise KeyError

    reply = Reply()
    async with running(for_each(work)) as http:
        # Older Starlettes wrap the error in a group.
        with pytest.raises((RuntimeError, ExceptionGroup)):
            await call(http.app, "POST", URL, reply=reply)
    assert (reply.status, reply.body, reply.messages[-1]["more_body"]) == (200, b"one", True)


async def test_a_chunk_with_another_status_is_an_error_and_the_handler_goes_on():
    went_on = []

    def work(row, context, idx):
        send_chunk(context, "one", 429, "Slow down")
        went_on.append(True)
        return "two"

    async with running(for_each(work)) as http:
        reply = await http.post(URL)
    assert (reply.status_code, reply.json()["message"], went_on) == (429, "Slow down", [True])


class Broken:
    def initialize(self, context):
        raise OSError("no weights")

    def handle(self, data, context):
        return data


async def test_a_model_that_cannot_load_stops_the_start_up():
    with pytest.raises(RuntimeError, match="no weights"):
        async with running(Broken):
            pass


async def test_without_a_lifespan_the_first_request_loads_the_model():
    async with running(Stateful, lifespan=False) as http:
        assert (await http.post(URL, content="a")).text == "a"
    with pytest.raises(RuntimeError, match="no weights"):
        async with running(Broken, lifespan=False) as http:
            statuses = [(await http.post(url)).status_code for url in (URL, "/ping")]
    assert statuses == [503, 500]


async def test_an_app_can_be_started_again():
    async with running(Stateful) as http:
        pass
    async with (
        http.app.router.lifespan_context(http.app),
        httpx.AsyncClient(transport=httpx.ASGITransport(http.app)) as again,
    ):
        assert (await again.post(f"http://t{URL}", content="a")).text == "a"
    get_recorder(http.app).close()


DESCRIBES_ITS_CONTEXT = """
class Handler:
    def initialize(self, context):
        self.seen = [context.system_properties, context.manifest, context.model_yaml_config]

    def handle(self, data, context):
        return [self.seen]
"""


@pytest.mark.parametrize("save", [str, lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n")])
async def test_an_archive_names_the_handler_and_configures_it(save):
    folder = archive(yaml=save("batchSize: 4\nmaxBatchDelay: 1\n"), source=DESCRIBES_ITS_CONTEXT)
    path = Path(folder, "MAR-INF/MANIFEST.json")
    path.write_text(save(json.dumps(json.loads(path.read_text()), indent=1)))
    async with running(None, model_dir=folder) as http:
        properties, manifest, config = (await http.post(f"{URL}/2.0")).json()
        assert (await scrape(http)).series("WorkerLoadTime", WorkerName="W-9000-m_2.0")
    assert (properties["model_dir"], properties["batch_size"]) == (str(Path.cwd() / folder), 4)
    assert manifest["model"]["handler"] == "my_handler.py"
    assert config == {"batchSize": 4, "maxBatchDelay": 1}


async def test_a_second_archive_never_gets_the_first_ones_handler():
    async with running(None, model_dir=archive("a", source=DESCRIBES_ITS_CONTEXT)):
        with pytest.raises(RuntimeError, match="a process of its own"):
            async with running(None, model_dir=archive("b")):
                pass


MODELS = '{"m": {"2.0": {"batchSize": 3, "maxBatchDelay": 1}}}'


@pytest.mark.parametrize(
    ("properties", "yaml", "options", "size"),
    [
        (f"models={MODELS}", "", {}, 3),
        (f'model_snapshot={{"models": {MODELS}}}', "batchSize: 0", {}, 3),
        (f"models={MODELS}", "batchSize: 4", {}, 4),
        (f"models={MODELS}", "batchSize: 4", {"batch_size": 5}, 5),
    ],
)
async def test_an_option_wins_over_the_yaml_and_that_over_the_properties(
    properties, yaml, options, size
):
    Path("config.properties").write_text(f"enable_envvars_config=true\n{properties}")
    folder = archive(yaml=yaml, source=DESCRIBES_ITS_CONTEXT)
    async with running(None, mode=None, model_dir=folder, **options) as http:
        assert (await http.post(URL)).json()[0]["batch_size"] == size


@pytest.mark.parametrize(
    ("properties", "yaml", "options", "message"),
    [
        ("", "", {"batch_size": 0}, "batch_size is 0. Write a whole number"),
        ("", "", {"model_dir": "model/c.yaml"}, "not a folder. Unpack a .mar"),
        ("", "batchSize: [", {}, "c.yaml is not valid YAML"),
        ("", "batchSize: 1.5", {}, "batchSize in the model's YAML is 1.5"),
        ("", "continuousBatching: true", {}, "sets continuousBatching"),
        ("service_envelope=kserve", "", {}, "line 2: service_envelope is set"),
        ("models=[]", "", {}, "models must be JSON"),
        ("job_queue_size=many", "", {}, "job_queue_size is 'many'"),
    ],
)
async def test_what_cannot_be_followed_is_refused_at_once(properties, yaml, options, message):
    Path("config.properties").write_text(f"enable_envvars_config=true\n{properties}")
    with pytest.raises(ValueError, match=message):
        handler_app(None, "m", **{"model_dir": archive(yaml=yaml), **options})


TOKENS = "asks for token authorization.*then set disable_token_authorization=true"
FALSE_IN_VARIABLE = {"TS_DISABLE_TOKEN_AUTHORIZATION": "false"}


@pytest.mark.parametrize("own_exporter", [False, True])
@pytest.mark.parametrize(
    ("properties", "variables", "message"),
    [
        ("disable_token_authorization=false", {}, f"line 1: disable_token_authorization {TOKENS}"),
        ("\ufeffDisable_Token_Authorization = FALSE \r\n", {}, TOKENS),
        ("disable_token_authorization=yes", {}, TOKENS),
        ("disable_token_authorization=$$OFF$$", {"OFF": "false"}, TOKENS),
        ("token_expiration_min=60", {}, f"token_expiration_min {TOKENS}"),
        (None, FALSE_IN_VARIABLE, f"TS_DISABLE_TOKEN_AUTHORIZATION {TOKENS}"),
        ("", FALSE_IN_VARIABLE, TOKENS),
        ("enable_envvars_config=true\ndisable_token_authorization=true", FALSE_IN_VARIABLE, TOKENS),
        ("inference_address=https://0.0.0.0:$$NOT_SET$$", {}, "is https.*--ssl-certfile"),
        ("inference_address=$$ADDRESS$$", {"ADDRESS": "HTTPS://0.0.0.0:8443"}, "is https"),
        ("blacklist_env_vars=*KEY*", {}, "line 1: blacklist_env_vars is .*Write a regular"),
    ],
)
async def test_a_protection_that_cannot_be_given_is_refused(
    properties, variables, message, own_exporter, monkeypatch
):
    if properties is not None:
        Path("config.properties").write_bytes(properties.encode())
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        handler_app(Stateful, "m", exporter=TorchServeExporter() if own_exporter else None)


@pytest.mark.parametrize(
    ("properties", "warnings"),
    [
        ("disable_token_authorization=true\ntoken_expiration_min=60", []),
        ("inference_address=http://0.0.0.0:$$NOT_SET$$", ["leaves token authorization on"]),
        ("disable_token_authorisation=false", ["Did you mean", "leaves token authorization on"]),
    ],
)
async def test_a_file_that_is_silent_on_tokens_gets_a_warning(properties, warnings, caplog):
    Path("config.properties").write_text(f"enable_envvars_config=true\n{properties}")
    handler_app(Stateful, "m")
    assert all(part in line for part, line in zip(warnings, caplog.messages, strict=True))


async def test_blacklisted_variables_are_gone_before_the_handler_is_imported(monkeypatch):
    for name in ("MY_SECRET", "MY_SECRET_COUNT", "MY_KEY"):
        monkeypatch.setenv(name, "1")
    Path("config.properties").write_text(
        "enable_envvars_config=true\nblacklist_env_vars=.*SECRET|MY_KEY"
    )
    source = (
        "import os\nseen = [name for name in os.environ if name.startswith('MY_')]\n"
        "def handle(data, context): return [seen]"
    )
    async with running(None, mode=None, model_dir=archive(source=source)) as http:
        assert (await http.post(URL)).json() == ["MY_SECRET_COUNT"]


@pytest.mark.parametrize(("line", "limited"), [("", True), ("limit_max_image_pixels=false", False)])
async def test_the_handler_is_told_whether_to_limit_pixels(line, limited):
    Path("config.properties").write_text(f"enable_envvars_config=true\n{line}")
    async with running(None, mode=None, model_dir=archive(source=DESCRIBES_ITS_CONTEXT)) as http:
        assert (await http.post(URL)).json()[0]["limit_max_image_pixels"] is limited


async def test_max_response_size_is_honoured(monkeypatch):
    monkeypatch.setenv("TS_MAX_RESPONSE_SIZE", "3")
    async with running(Stateful) as http:
        fits, too_large = [await http.post(URL, content=text) for text in ("abc", "abcd")]
    assert (fits.text, too_large.status_code) == ("abc", 500)
    assert "max_response_size" in too_large.json()["message"]


async def test_with_job_tickets_a_request_never_waits():
    handler = Stateful()
    async with running(handler, model_dir=archive(yaml="useJobTicket: true")) as http:
        first = await start_one_and_hold_it(http, handler)
        refused = await http.post(URL)
        handler.gate.set()
        replies = [await first, refused, await http.post(URL)]
    assert [reply.status_code for reply in replies] == [200, 503, 200]


@pytest.fixture
def handler_clock(monkeypatch, clock):
    """The clock that the timeouts follow."""
    for module in (_jobs, _worker):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=clock, perf_counter=clock))
    return clock


async def test_a_request_that_waited_past_the_clients_timeout_is_not_run(handler_clock):
    handler, exporters = Stateful(handler_clock), [PrometheusExporter(registry=None)]
    folder = archive(yaml="clientTimeoutInMills: 1500")
    async with running(handler, model_dir=folder, exporters=exporters) as http:
        tasks = [await start_one_and_hold_it(http, handler), *await queue_up(http, 2)]
        handler.gate.set()
        replies = await asyncio.gather(*tasks)  # They have waited for 0, 1 and 2 seconds.
    assert [reply.status_code for reply in replies] == [200, 200, 503]
    assert len(handler.calls) == 2


@pytest.mark.parametrize(
    ("properties", "yaml", "options", "seconds"),
    [
        ("", "", {}, 120),
        ("default_response_timeout=50", "", {}, 50),
        ('default_response_timeout=50\nmodels={"m": {"2.0": {"responseTimeout": 60}}}', "", {}, 60),
        ('models={"m": {"2.0": {"responseTimeout": 60}}}', "responseTimeout: 70", {}, 70),
        ("", "responseTimeout: 70", {"response_timeout_seconds": 80}, 80),
    ],
)
async def test_it_is_unhealthy_from_the_timeout_until_the_call_returns(
    properties, yaml, options, seconds, handler_clock
):
    Path("config.properties").write_text(f"enable_envvars_config=true\n{properties}")
    handler = Stateful()
    async with running(handler, mode=None, model_dir=archive(yaml=yaml), **options) as http:
        held = await start_one_and_hold_it(http, handler)
        handler_clock.advance(seconds - 1)
        assert (await http.get("/ping")).status_code == 200
        handler_clock.advance(1)
        assert (await http.get("/ping")).json() == {"status": "Unhealthy"}
        assert (await http.post(URL)).json()["message"] == "The handler is not responding."
        handler.gate.set()
        await held  # Its reply may be the timeout's error, which comes before the call returns.

        async def is_healthy():
            return (await http.get("/ping")).status_code == 200

        await until(is_healthy)
        assert (await http.post(URL, content="again")).text == "again"
    assert len(handler.calls) == 2


async def test_each_chunk_of_a_stream_restarts_the_timeout(handler_clock):
    sent, gate = threading.Event(), threading.Event()

    def work(row, context, idx):
        handler_clock.advance(100)
        send_chunk(context, "one")
        handler_clock.advance(100)
        sent.set()
        assert gate.wait(30)
        return "two"

    async with running(for_each(work)) as http:
        stream = asyncio.create_task(http.post(URL))
        assert await asyncio.to_thread(sent.wait, 30)
        ping = await http.get("/ping")
        gate.set()
        assert (ping.status_code, (await stream).text) == (200, "onetwo")


async def test_a_request_whose_client_has_left_is_not_run_and_frees_its_place(seen):
    handler, left = Stateful(), asyncio.Event()
    messages = [{"type": "http.request", "body": b"left"}]

    async def receive():
        if messages:
            return messages.pop()
        await left.wait()
        return {"type": "http.disconnect"}

    async def send(message):
        pass

    exporters = [PrometheusExporter(registry=None), seen]
    async with running(handler, job_queue_size=1, exporters=exporters) as http:
        first = await start_one_and_hold_it(http, handler)
        leaving = asyncio.create_task(http.app(http_scope("POST", URL), receive, send))
        await queue_up(http, 0, already=1)
        left.set()
        await leaving
        [last] = await queue_up(http, 1)
        handler.gate.set()
        assert [reply.text for reply in await asyncio.gather(first, last)] == ["first", "0"]
    assert len(handler.calls) == 2
    assert [record.outcome for record in seen.requests] == ["cancelled", "ok", "ok"]


async def test_a_misspelled_key_in_the_yaml_gets_a_warning(caplog):
    handler_app(None, "m", model_dir=archive(yaml="batchsize: 4"))
    assert caplog.messages == [
        "'batchsize' in the model's YAML is ignored. Did you mean batchSize?"
    ]


@pytest.mark.server
@pytest.mark.realtime
async def test_diagnosis_tells_the_queue_from_the_handlers_own_code(seen):
    class Sleepy(Stateful):
        def inference(self):
            time.sleep(0.2)

    async with running(Sleepy, exporters=[seen], diagnose=True) as http:
        await asyncio.gather(http.post(URL), http.post(URL))
    longest = sorted(seen.requests[1].causes, key=lambda each: each.seconds)[-2:]
    assert {(each.cause, each.step) for each in longest} == {
        ("queue", None),
        ("blocked", "inference"),
    }
