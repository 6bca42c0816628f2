"""`--fail-if`, on a comparison and on a report."""

import pytest

from report.diagnosed import cause, line, log, server

FAILED, WITHIN, UNCLEAR = (3, "failed"), (0, "within"), (0, "unclear")


def test_limits_on_a_change(run, compare):
    sides = run(fetch=10, predict=20)["json"], run(fetch=10, predict=30)["json"]
    expected = {
        "p95>+5%": FAILED,
        "p95>+60%": WITHIN,
        "mean>+33%": UNCLEAR,
        "mean>+8ms": FAILED,
        "mean>+0.012s": WITHIN,
        "predict.mean>+40%": FAILED,
        "predict.p90>+5000us": FAILED,
        "fetch.mean>+5%": WITHIN,
        "total.p50>35ms": FAILED,  # With no plus, it limits the later side's own time.
        "p50>45ms": WITHIN,
        " P95 > 5 % ": FAILED,
        "predict:median>=+5%": FAILED,
    }
    assert {limit: compare.limit(limit, *sides) for limit in expected} == expected
    assert compare.limit("p95>+5%", *reversed(sides)) == WITHIN


def test_one_failure_among_several_limits_fails(run, compare):
    sides = run(predict=20)["latency"], run(predict=30)["latency"]
    status, out, _ = compare.run(*sides, "--fail-if", "mean>+99%", "--fail-if", "p50>+5%")
    assert status == 3
    assert "Within: mean>+99% for m" in out
    assert "FAILED: p50>+5% for m" in out


@pytest.mark.parametrize("source", ["json", "latency", "scrape"])
def test_limits_on_a_report(run, compare, source):
    path = run(fetch=10, predict=20)[source]
    expected = {
        "p95>20ms": FAILED,
        "p95>0.2s": WITHIN,
        "mean>30ms": UNCLEAR,
        "predict.mean>15ms": FAILED,
        "fetch.mean>15ms": WITHIN,
    }
    assert {limit: compare.limit(limit, path, command="report") for limit in expected} == expected
    status, out, _ = compare.run(path, "--fail-if", "p95>20ms", command="report")
    assert (status, "FAILED: p95>20ms" in out, "bottleneck is predict" in out) == (3, True, True)


def test_limits_on_a_new_step_and_on_a_cause(run, compare, save):
    sides = run(predict=20)["json"], run(predict=20, audit=5)["json"]
    assert compare.limit("audit.mean>+2ms", *sides) == FAILED
    before = save(log(*[line(cause("running", 20))] * 50), "before")
    after = save(log(*[line(cause("running", 20), cause("gc", 9))] * 50))
    assert compare.limit("gc.mean>+5ms", before, after) == FAILED
    assert compare.limit("gc.mean>5ms", after, command="report") == FAILED
    assert compare.limit("gc.mean>5ms", before, command="report") == WITHIN


def test_a_limit_that_cannot_be_checked_does_not_pass(run, compare, recorded):
    few = run(30, predict=20)["json"]
    assert "at least 100 requests" in compare.error(few, few, "--fail-if", "p99>+5%")
    assert "Try: predict." in compare.error(few, few, "--fail-if", "predcit.mean>+5%")
    assert "takes stepwatch compare" in compare.error(few, "--fail-if", "p50>+5%", command="report")
    means = recorded / "torchserve-metrics.txt"
    assert "no percentiles" in compare.error(means, "--fail-if", "p50>1s", command="report")
    assert "how its requests ended" in compare.error(means, "--fail-if=errors>1%", command="report")
    assert "takes diagnosis" in compare.error(few, few, "--fail-if", "capacity<-10%")
    with_request = few, "--fail-if", "p50>1s", "--request", "req-1"
    assert "does not go with" in compare.error(*with_request, command="report")


def outcomes(outcome, every, count=1000):
    """Return lines of which every so many fail, and fast."""
    return log(
        *(line(ms=50) if n % every else line(ms=1, outcome=outcome) for n in range(1, count + 1))
    )


def test_limits_on_the_error_rate(compare, save):
    sides = save(outcomes("error", every=200), "before"), save(outcomes("error", every=10))
    expected = {
        "errors>1%": FAILED,
        "errors>10%": UNCLEAR,
        "errors>15%": WITHIN,
        "errors>+5%": FAILED,
        "errors>+12%": WITHIN,
        " Error Rate >= 1 % ": FAILED,
        "error_rate>0%": FAILED,
    }
    assert {limit: compare.limit(limit, *sides) for limit in expected} == expected
    assert compare.limit("errors>+0%", *reversed(sides)) == WITHIN
    assert compare.limit("errors>1%", sides[1], command="report") == FAILED
    assert "It is 10%, and at least 8.55%." in compare.run(*sides, "--fail-if", "errors>1%")[1]


@pytest.mark.parametrize("count", [3, 50])
def test_a_build_that_fails_every_request_fast(compare, save, count):
    before = save(outcomes("error", 999, 50), "before")
    assert compare.limit("errors>1%", before, save(outcomes("error", 1, count))) == FAILED
    assert compare.limit("errors>+1%", before, save(outcomes("error", 1, count))) == FAILED
    assert compare.limit("failures>1%", before, save(outcomes("client_error", 1, count))) == FAILED
    assert compare.limit("errors>0%", before, before) == UNCLEAR


def test_failures_under_a_name_that_the_earlier_side_lacks(compare, save):
    healthy = log(*[line(ms=50, model="a")] * 50)
    before = save(healthy + log(*[line(ms=50, model="b")] * 50), "before")
    after = save(healthy + log(*[line(ms=1, model="unknown", outcome="error")] * 50))
    assert compare.run(before, after, "--fail-if", "errors>10%")[0] == 3


def test_limits_on_capacity(compare, save):
    def side(ms):
        keys = {"needs": [{"kind": "event_loop", "seconds": ms / 1000}], "server": server()}
        return save(
            log(*(line(cause("blocked", ms), at=n / 5, **keys) for n in range(300))), str(ms)
        )

    sides = side(10), side(20)
    model = compare.model(*sides)
    capacities = [
        model[each]["capacity"]["max_requests_per_second"] for each in ("before", "after")
    ]
    assert capacities == pytest.approx([100, 50])
    assert "capacity, estimated 100 50 -50 -50%" in compare.run(*sides)[1]
    expected = {
        "capacity<-10%": FAILED,
        "capacity<-50%": UNCLEAR,
        "capacity<-70%": WITHIN,
        "capacity<-20/s": FAILED,
        "capacity<80/s": FAILED,
        "Capacity < 80": FAILED,
        "capacity<30rps": WITHIN,
    }
    assert {limit: compare.limit(limit, *sides) for limit in expected} == expected
    assert compare.limit("capacity<-10%", *reversed(sides)) == WITHIN
    assert compare.limit("capacity<80/s", sides[1], command="report") == FAILED
    assert "It is 50/s, and at most 57.2/s." in compare.run(*sides, "--fail-if", "capacity<80")[1]


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("p95", "Put it in quotes"),
        ("p95>200", "needs a unit"),
        ("p95>+5", "needs a unit"),
        *((each, "Write 'errors>1%'") for each in ("errors>1", "errors<1%", "errors>5ms")),
        ("errors>100%", "could never fail"),
        ("capacity>100/s", "Write 'capacity<100/s'"),
        ("capacity<10%", "as in 'capacity<-10%'"),
        ("errors>1%,p95>1s", "its own --fail-if"),
        ("p0>1s", "above 0"),
        ("p95>1min", "needs a unit"),
        ("'p95>+5%'", "quotes have become part"),
        *((each, "says when to fail") for each in ("p95<1s", "p95>-5%")),
        *((each, "its own --fail-if") for each in ("p95>1s,p99>2s", "p95>+5% or mean>1s")),
        *((each, "comes mean, median") for each in ("p999>1s", "avg>1s", "predict>+5%")),
        *((each, "is no limit such as") for each in ("p95>1,5s", "p95>nan%", "p95+5%", "")),
        pytest.param("a " * 9999 + ">", "is no limit such as", id="long"),
    ],
)
def test_a_bad_limit_is_refused_before_anything_is_read(compare, limit, message):
    status, out, err = compare.run("missing", "missing", "--fail-if", limit)
    assert (status, out) == (2, "")
    assert message in err
    assert ("in quotes" in err) == (limit in ("p95", ""))
