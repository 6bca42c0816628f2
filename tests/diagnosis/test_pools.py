"""Contention for the connection pools of real clients, and slow servers that are not that."""

import asyncio
import inspect
import os
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from typing import Annotated

import aiohttp
import asyncpg
import httpx
import pytest
import redis
import redis.asyncio
import requests
import sqlalchemy
import urllib3
from diagnosis.stage import ON_LINUX, hold
from fastapi import Depends
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from support import eventually, free_port, require

pytestmark = [pytest.mark.anyio, ON_LINUX]
SLEEP = "select pg_sleep(60)"
PATIENT = {"timeout": 60, "socket_timeout": 60}


@contextmanager
def running(command, is_ready, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, **options) as process:
        try:
            eventually(lambda: process.poll() is not None or is_ready())
            assert process.poll() is None, "the server did not start"
            yield
        finally:
            process.send_signal(
                signal.SIGINT
            )  # On this, both servers end without waiting for clients.


@pytest.fixture(scope="module")
def postgres_port():
    initdb, postgres, port = require("initdb"), require("postgres"), free_port()

    def is_ready():
        try:
            asyncio.run(connect_once())
        except asyncpg.CannotConnectNowError:
            return False
        return True

    async def connect_once():
        await (await asyncpg.connect(f"postgresql://test@127.0.0.1:{port}/postgres")).close()

    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder}
        if os.getuid() == 0:  # PostgreSQL refuses to run as root.
            os.chown(folder, 65534, -1)
            options["user"] = 65534
        create = [initdb, "--no-sync", "--auth=trust", "--username=test", "data"]
        subprocess.run(create, check=True, stdout=subprocess.DEVNULL, timeout=120, **options)
        start = [postgres, "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        with running(start, is_ready, **options):
            yield port


@pytest.fixture
def redis_port(tmp_path):
    def is_ready():
        with socket.create_connection(("127.0.0.1", port)):
            return True

    port = free_port()
    command = [require("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with running(command, is_ready, cwd=tmp_path):
        yield port


async def assert_pool_of_two(stage, endpoint, line):
    """Two requests wait for the server, which is no contention. Three more then wait for them."""
    holders = {("awaiting" if inspect.iscoroutinefunction(endpoint) else "blocked", "fetch"): 2}
    stage.request(endpoint, 2)
    await stage.shows(holders)
    stage.request(endpoint, 3)
    await stage.shows(holders | {("contention", "fetch"): 3}, ("connection_pool", 2, line))


# Each of these returns an endpoint that uses a pool of two connections, and its waiting line.


async def with_httpx(stage, url):
    async def fetch():
        await client.get(url)

    client = httpx.AsyncClient(limits=httpx.Limits(max_connections=2), timeout=60, trust_env=False)
    stage.cleanup.push_async_callback(client.aclose)
    return fetch, "await client.get(url)"


async def with_sync_httpx(stage, url):
    def fetch():
        client.get(url)

    client = httpx.Client(limits=httpx.Limits(max_connections=2), timeout=60, trust_env=False)
    stage.cleanup.callback(client.close)
    return fetch, "client.get(url)"


async def with_aiohttp(stage, url, **limits):
    async def fetch():
        async with session.get(url) as reply:
            await reply.read()

    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(**limits or {"limit": 2}))
    stage.cleanup.push_async_callback(session.close)
    return fetch, "async with session.get(url) as reply:"


async def with_aiohttp_per_host(stage, url):
    return await with_aiohttp(stage, url, limit_per_host=2)


async def with_aiohttp_both_limits(stage, url):
    return await with_aiohttp(stage, url, limit=2, limit_per_host=5)


async def with_urllib3(stage, url):
    def fetch():
        pools.request("GET", url)

    pools = urllib3.PoolManager(maxsize=2, block=True, retries=False, timeout=60)
    stage.cleanup.callback(pools.clear)
    return fetch, 'pools.request("GET", url)'


async def with_requests(stage, url):
    def fetch():
        session.get(url, timeout=60)

    session = stage.cleanup.enter_context(requests.Session())
    session.trust_env = False
    session.mount(url, requests.adapters.HTTPAdapter(pool_maxsize=2, pool_block=True))
    return fetch, "session.get(url, timeout=60)"


@pytest.mark.parametrize(
    "client",
    [
        *(with_httpx, with_sync_httpx, with_urllib3, with_requests),
        *(with_aiohttp, with_aiohttp_per_host, with_aiohttp_both_limits),
    ],
)
async def test_a_full_http_pool_is_told_from_a_slow_server(stage, client):
    url = "http://{}:{}/".format(*stage.mute_address)
    await assert_pool_of_two(stage, *await client(stage, url))


@pytest.mark.parametrize("client", [with_httpx, with_aiohttp])
async def test_a_slow_tls_handshake_is_no_contention(stage, client):
    endpoint, _ = await client(stage, "https://{}:{}/".format(*stage.mute_address))
    stage.request(endpoint, 2)
    await stage.shows({("awaiting", "fetch"): 2})


async def test_a_pool_that_does_not_block_is_never_full(stage):
    def fetch():
        pool.request("GET", "/")

    pool = urllib3.HTTPConnectionPool(*stage.mute_address, maxsize=1, retries=False, timeout=60)
    stage.cleanup.callback(pool.close)
    stage.request(fetch, 4)
    await stage.shows({("blocked", "fetch"): 4})


async def test_calls_in_gather_wait_at_its_line(stage):
    async def fetch():
        await asyncio.gather(client.get(url), client.get(url))

    url = "http://{}:{}/".format(*stage.mute_address)
    client = httpx.AsyncClient(limits=httpx.Limits(max_connections=2), timeout=60, trust_env=False)
    stage.cleanup.push_async_callback(client.aclose)
    stage.request(fetch, 3)
    resource = "connection_pool", 2, "await asyncio.gather(client.get(url), client.get(url))"
    await stage.shows({("awaiting", "fetch"): 1, ("contention", "fetch"): 2}, resource)


@pytest.fixture
def engine(stage, tmp_path):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/db", pool_size=1, max_overflow=1)
    stage.cleanup.callback(engine.dispose)
    return engine


async def test_sqlalchemys_pool_includes_its_overflow(stage, engine):
    def fetch():
        with engine.connect():
            stage.block()

    await assert_pool_of_two(stage, fetch, "with engine.connect():")


async def test_the_holder_of_a_dependencys_connection_is_unknown(stage, engine):
    def connect():
        with engine.connect() as connection:
            yield connection

    def fetch(connection: Annotated[object, Depends(connect)]):
        stage.block()

    stage.request(fetch, 3)
    causes = {("blocked", "fetch"): 2, ("contention", None): 1}
    await stage.shows(causes, ("connection_pool", 2, "with engine.connect() as connection:"))


async def test_the_holder_of_an_async_dependencys_slot_is_unknown(stage):
    async def take_a_slot():
        async with slots:
            yield

    async def fetch(slot: Annotated[None, Depends(take_a_slot)]):
        await hold()

    slots = asyncio.Semaphore(2)
    stage.request(fetch, 3)
    causes = {("awaiting", "fetch"): 2, ("contention", None): 1}
    await stage.shows(causes, ("semaphore", None, "async with slots:"))


@pytest.mark.server
async def test_sqlalchemys_async_pool_is_seen_through_its_greenlets(postgres_port, stage):
    async def fetch():
        async with AsyncSession(engine) as session:
            await session.execute(sqlalchemy.text(SLEEP))

    url = f"postgresql+asyncpg://test@127.0.0.1:{postgres_port}/postgres"
    engine = create_async_engine(url, pool_size=2, max_overflow=0)
    stage.cleanup.push_async_callback(engine.dispose)
    await assert_pool_of_two(stage, fetch, "await session.execute(sqlalchemy.text(SLEEP))")


@pytest.mark.server
@pytest.mark.parametrize("timeout", [None, 60])
async def test_asyncpgs_pool(postgres_port, stage, timeout):
    async def fetch():
        async with pool.acquire(timeout=timeout) as connection:
            await connection.fetch(SLEEP)

    url = f"postgresql://test@127.0.0.1:{postgres_port}/postgres"
    pool = await asyncpg.create_pool(url, min_size=2, max_size=2)
    stage.cleanup.callback(pool.terminate)
    await assert_pool_of_two(
        stage, fetch, "async with pool.acquire(timeout=timeout) as connection:"
    )


@pytest.mark.parametrize("library", ["asyncpg", "sqlalchemy", "redis"])
async def test_connecting_to_a_database_is_no_contention(stage, library):
    async def fetch():
        await connect()

    address = "{}:{}".format(*stage.mute_address)
    if library == "asyncpg":
        connect = (await asyncpg.create_pool(f"postgresql://test@{address}", min_size=0)).acquire
    elif library == "sqlalchemy":
        connect = create_async_engine(f"postgresql+asyncpg://test@{address}").connect
    else:
        pool = redis.asyncio.BlockingConnectionPool.from_url(f"redis://{address}", **PATIENT)
        stage.cleanup.push_async_callback(pool.aclose)
        connect = redis.asyncio.Redis(connection_pool=pool).ping
    stage.request(fetch, 2)
    await stage.shows({("awaiting", "fetch"): 2})


@pytest.mark.server
async def test_rediss_async_pool(redis_port, stage):
    async def fetch():
        await client.blpop("jobs", 60)

    url = f"redis://127.0.0.1:{redis_port}"
    pool = redis.asyncio.BlockingConnectionPool.from_url(url, max_connections=2, **PATIENT)
    client = redis.asyncio.Redis(connection_pool=pool)
    stage.cleanup.push_async_callback(pool.aclose)
    await assert_pool_of_two(stage, fetch, 'await client.blpop("jobs", 60)')


@pytest.mark.server
async def test_rediss_pool(redis_port, stage):
    def fetch():
        client.blpop("jobs", 60)

    url = f"redis://127.0.0.1:{redis_port}"
    pool = redis.BlockingConnectionPool.from_url(url, max_connections=2, **PATIENT)
    client = redis.Redis(connection_pool=pool)
    stage.cleanup.callback(pool.disconnect)
    try:
        await assert_pool_of_two(stage, fetch, 'client.blpop("jobs", 60)')
    finally:
        with redis.Redis.from_url(url) as other:
            other.rpush("jobs", *range(5))
