"""Finding the model in a body, however it is cut into chunks."""

import itertools
import json
import random

import pytest

from stepwatch import instrument
from stepwatch.exporters import PrometheusExporter
from support import answer, call, data_kept_by, scrape

pytestmark = pytest.mark.anyio


async def drain(scope, receive, send):
    while (await receive())["more_body"]:
        pass
    await answer(send)


def any_json(rng, depth=0):
    def text():
        return "".join(rng.choices(['"', "\\", "{", "]", "é", "\n", '"model": "no"'], k=3))

    kind = rng.randrange(4 if depth < 3 else 2)
    if kind < 2:
        return text() * rng.choice([1, 1, 200]) if kind else 7
    items = [any_json(rng, depth + 1) for _ in range(rng.randrange(4))]
    return items if kind == 2 else {rng.choice(["model", text()]): each for each in items}


async def test_it_is_the_field_that_a_json_parser_finds(seen):
    rng, app, expected = random.Random(0), instrument(drain, exporters=[seen]), []
    for _ in range(300):
        fields = [(f'k{n}\\"model', any_json(rng)) for n in range(rng.randrange(4))]
        expected.append(name := rng.choice(["unknown", "m", 'é"\\']))
        if name != "unknown":
            fields.insert(rng.randint(0, len(fields)), ("model", name))
        options = {"indent": rng.choice([None, 2]), "ensure_ascii": rng.random() < 0.5}
        body = json.dumps(dict(fields), **options).encode()
        cuts = sorted(rng.choices(range(len(body)), k=rng.choice([0, 3, 50])))
        chunks = [body[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        await call(app, "POST", "/v1/embeddings", body=chunks)
    assert [record.model_name for record in seen.requests] == expected


@pytest.mark.parametrize("filler", [b"[],", b'"[",', b'{"model":"x"},'])
async def test_the_search_gives_up_and_keeps_none_of_the_body(filler, seen):
    async def drain_and_measure(scope, receive, send):
        for number in itertools.count():
            if not (await receive())["more_body"]:
                break
            if number % 20 == 1:
                assert data_kept_by(receive) < len(filler) * 5000  # Less than one chunk.
        await answer(send)

    app = instrument(drain_and_measure, exporters=[seen, PrometheusExporter()])
    chunks = [b'{"input": [', *(filler * 5000 for _ in range(200)), b'0], "model": "m"}']
    await call(app, "POST", "/v1/embeddings", body=chunks)
    assert seen.requests[-1].model_name == "unknown"
    assert (await scrape(app)).total("stepwatch_dropped_total", reason="body_too_large") == 1
