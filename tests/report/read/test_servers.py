"""Scrapes of one server are subtracted, and those of different servers add up."""

import pytest
from pytest import approx  # noqa: PT013

from report.diagnosed import scrape
from stepwatch._cli import main

EARLY, LATE = [10] * 30, [10] * 30 + [40] * 20


def page(times, start=1000, host="h"):
    started = f"process_start_time_seconds {start}\n" if start else ""
    metrics = scrape(times, {"predict": times}).replace('hostname="h"', f'hostname="{host}"')
    return f"# TYPE stepwatch_request_duration_seconds histogram\n{metrics}{started}"


def read(report, save, *pages):
    found = report.json(*(save(text, f"page{at}") for at, text in enumerate(pages)))
    (model,) = found["models"]
    return model["requests"], model["total"]["mean_seconds"], " ".join(found["warnings"])


@pytest.mark.parametrize(
    "pages",
    [
        [page(EARLY), page(LATE)],
        [page(LATE), page(EARLY)],
        [page(EARLY), page(LATE), page(LATE[:40])],
        [page(EARLY) + page(LATE)],
        [page(EARLY, start=None), page(LATE, start=None)],
    ],
    ids=["in order", "reversed", "three", "in one file", "with no start time"],
)
def test_what_happened_between_scrapes_of_one_server(report, save, pages):
    requests, mean, warning = read(report, save, *pages)
    assert (requests, mean) == (20, approx(0.04))
    assert "what happened between them" in warning


@pytest.mark.parametrize(
    "other",
    [page(LATE, host="other"), page(LATE, start=2000), page([40] * 50, start=None)],
    ids=["another host", "a restart", "a restart that only the buckets show"],
)
def test_different_servers_add_up(report, save, other):
    requests, _, warning = read(report, save, page(EARLY), other)
    assert (requests, warning) == (80, "")


def test_each_replica_is_subtracted_by_itself(report, save):
    pages = (page(times, host=host) for times in (EARLY, LATE) for host in "ab")
    assert read(report, save, *pages)[:2] == (40, approx(0.04))


def test_two_copies_of_a_scrape_count_once(report, save):
    requests, _, warning = read(report, save, page(EARLY), page(EARLY))
    assert (requests, "no request between them" in warning) == (30, True)


def test_the_real_exporters_scrapes(traffic, report, save):
    traffic.serve(predict=10)
    first = traffic.scrape.read_text()
    traffic.serve(predict=40)
    assert read(report, save, first, traffic.scrape.read_text())[:2] == (1, approx(0.04))


def test_a_comparison_takes_the_earlier_scrape_out_of_the_later(save, capsys):
    assert main(["compare", str(save(page(EARLY), "early")), str(save(page(LATE)))]) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert "from 10.0 ms to 40.0 ms" in out
    assert "stands for what happened since" in out
