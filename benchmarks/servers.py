"""Real servers, nginx, Prometheus and wrk, on loopback."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

UVICORN = "uvicorn {app} --port {port} --no-access-log --log-level warning"
SERVERS = {
    "uvicorn": UVICORN,
    "uvicorn-asyncio": f"{UVICORN} --loop asyncio --http h11",
    "hypercorn": "hypercorn {app} --bind 127.0.0.1:{port}",
    "granian": "granian {app} --interface asgi --port {port} --no-log",
    "gunicorn": "gunicorn {app} --bind 127.0.0.1:{port} -k uvicorn_worker.UvicornWorker",
}
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr crit;
events {{}}
http {{
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
  scgi_temp_path .;
  limit_req_zone $server_port zone=all:1m rate={rate}r/s;
  server {{
    listen 127.0.0.1:{port};
    location / {{
      set $arrived $msec;
      limit_req zone=all burst=100;
      proxy_set_header X-Request-Start "t=$arrived";
      proxy_set_header X-Forwarded-For 203.0.113.7;
      proxy_pass http://127.0.0.1:{upstream};
    }}
  }}
}}
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(command, port, **options):
    """Run a program during the block, from when it answers on this port."""
    with subprocess.Popen(command, **options) as process:
        try:
            for _ in range(600):
                with suppress(httpx.TransportError):
                    httpx.get(f"http://127.0.0.1:{port}/metrics", timeout=60, trust_env=False)
                    break
                assert process.poll() is None, f"{command} did not start"
                time.sleep(0.1)
            yield process
        finally:
            process.terminate()


@contextmanager
def serve(server, app, *options, env=None, log=subprocess.DEVNULL, stdout=None):
    """Serve `module:app` with one of `SERVERS`. Yields the process and its port."""
    port = free_port()
    command = [sys.executable, "-m", *SERVERS[server].format(app=app, port=port).split(), *options]
    env = {**os.environ, **(env or {})}
    with running(
        command, port, cwd=Path(__file__).parent, env=env, stderr=log, stdout=stdout
    ) as process:
        yield process, port


@contextmanager
def uvicorn(factory, *options, **keywords):
    """Serve the app that `module:function` returns. Yields the process and its URL."""
    with serve("uvicorn", factory, "--factory", *options, **keywords) as (process, port):
        yield process, f"http://127.0.0.1:{port}"


@contextmanager
def upstream(seconds):
    """Serve empty replies that each take this long. Yields the URL."""
    with serve("uvicorn", "servers:slow_reply", env={"REPLY_SECONDS": str(seconds)}) as (_, port):
        yield f"http://127.0.0.1:{port}/"


async def slow_reply(scope, receive, send):
    if scope["type"] == "http":
        await asyncio.sleep(float(os.environ["REPLY_SECONDS"]))
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})


@contextmanager
def nginx(folder, upstream, requests_a_second):
    """Run a proxy that lets requests through at a fixed rate. Yields its port."""
    port, config = free_port(), Path(folder, "nginx.conf")
    config.write_text(NGINX.format(port=port, upstream=upstream, rate=requests_a_second))
    with running(["nginx", "-p", folder, "-c", config, "-e", "stderr"], port):
        yield port


@contextmanager
def prometheus(folder, target, *flags):
    """Run a Prometheus that scrapes a `host:port` each second. Yields a function for queries."""
    port, config = free_port(), Path(folder, "prometheus.yml")
    job = {"job_name": "app", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
    config.write_text(json.dumps({"scrape_configs": [job]}))
    command = ["prometheus", f"--config.file={config}", f"--web.listen-address=127.0.0.1:{port}"]

    def query(promql):
        url = f"http://127.0.0.1:{port}/api/v1/query"
        reply = httpx.get(url, params={"query": promql}, timeout=60, trust_env=False)
        is_starting = reply.status_code == 503
        return [] if is_starting else reply.raise_for_status().json()["data"]["result"]

    with running(
        [*command, f"--storage.tsdb.path={folder}/data", "--log.level=error", *flags], port
    ):
        yield query


@contextmanager
def wrk(url, script, seconds, connections):
    """Run wrk with a Lua script, during the block or longer. Yields its process."""
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as file:
        file.write(script)
        file.flush()
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", "-s"]
        with subprocess.Popen(
            [*command, file.name, url], stdout=subprocess.PIPE, text=True
        ) as load:
            yield load
