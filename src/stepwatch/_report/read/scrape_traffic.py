"""Turns a scrape's series into each model's `Traffic`."""

from collections import Counter, defaultdict
from dataclasses import replace

from ..._asgi.paths import is_health_check
from ..model.notes import Caveat
from ..model.parts import BEFORE_STEPS, PROXY_QUEUE, QUEUE, SERVER_QUEUE, WORKER, Part, is_step
from ..model.request import OUTPUT_TIMES, Model
from ..model.times import BucketedTimes
from ..model.traffic import (
    Extent,
    Outputs,
    PartTimes,
    Source,
    Traffic,
    in_request_order,
    largest_routes,
    only_mean,
)
from . import scrape as families
from .choice import worth_showing
from .scrape import Scrape, Series, classic_buckets, exponential_buckets
from .scrape_causes import ServerSignals
from .scrape_load import scrape_load
from .waits import WaitCoverage

_STEPWATCH = Source("metrics", lists_requests=False, can_diagnose=True, shows_loop_lag=True)
_STEPS_ALONE = Source("metrics", lists_requests=False, extent=Extent.IN_STEPS)
_KSERVE = Source("KServe's metrics", lists_requests=False, extent=Extent.IN_STEPS)
_TORCHSERVE = Source("TorchServe's metrics", lists_requests=False, has_own_frontend=True)

_BUCKETS_PER_BAR = 8  # A chart's bars are then about as wide as those from logs.
_NEGLIGIBLE_WAITS = 0.1  # Of the time in the app. With no more, its percentiles are the total's.


class _ModelSeries(defaultdict[str, dict[tuple[str, str], Series]]):
    """One model's series, by family and then by the two labels of their `SeriesKey`."""

    def __init__(self) -> None:
        super().__init__(dict)

    def single(self, family: str) -> Series:
        """Return the series of a family that has no labels. It is empty if there is none."""
        return self[family].get(("", "")) or Series()


def scrape_traffic(scrape: Scrape) -> list[Traffic]:
    """Return the traffic of each model that has served a request or run a step."""
    models: defaultdict[Model, _ModelSeries] = defaultdict(_ModelSeries)
    for (model, family, label, second_label), series in scrape.series.items():
        if model[0] or family != families.REQUEST_DURATION or not is_health_check(second_label):
            models[model][family][label, second_label] = series
    signals = ServerSignals(scrape)
    # Stepwatch also exports its requests under KServe's and TorchServe's names. Those are ignored.
    own_families = families.STEP_DURATION, families.REQUEST_DURATION
    instrumented = {key.model[0] for key in scrape.series if key.family in own_families}
    found = []
    for model, its_series in models.items():
        if model[0] in instrumented:
            found.append(_with_evidence(_stepwatch(model, its_series), its_series, signals))
        elif model[0]:
            steps = models.get((model[0], ""), _ModelSeries())  # TorchServe's have no version.
            torchserve = _with_handler_steps(_torchserve(model, its_series), steps)
            found += [_kserve(model, its_series), torchserve]
    load = scrape_load(scrape, found)
    diagnosed = sum(each.requests or 0 for each in found if each.causes)
    found = [
        replace(each, load=load, load_share=(each.requests or 0) / diagnosed)
        if load and each.causes
        else each
        for each in found
    ]
    routes = [each for each in found if not each.inference and each.requests]
    served = [each for each in found if each.inference and (each.requests or each.parts)]
    return served + worth_showing(routes, served)


def _stepwatch(model: Model, series: _ModelSeries) -> Traffic:
    outcomes: Counter[str] = Counter()
    by_route: defaultdict[str, list[Series]] = defaultdict(list)
    for (outcome, route), histogram in series[families.REQUEST_DURATION].items():
        if histogram.count:
            outcomes[outcome] += int(histogram.count)
            by_route[route].append(histogram)
    requests = outcomes.total()
    histograms: dict[Part, Series] = {
        step: histogram for (step, _), histogram in series[families.STEP_DURATION].items()
    }
    parts = _parts(histograms | {QUEUE: series.single(families.QUEUE_DURATION)}, requests)
    traffic = Traffic(_STEPS_ALONE, model, inference=bool(model[0]), outputs=_outputs(series))
    if not requests:
        traffic = replace(traffic, parts=in_request_order(parts))
        return traffic.with_notes(Caveat.STEPS_WITHOUT_REQUESTS())

    total = _times(*series[families.REQUEST_DURATION].values())
    routes = {route: times for route, each in by_route.items() if (times := _times(*each))}
    traffic = replace(
        traffic,
        source=_STEPWATCH,
        requests=requests,
        outcomes=outcomes,
        routes=largest_routes(routes),
        total=total,
        in_app=total,
        parts=_with_self_times(parts + _before_steps(series, outcomes), series, requests),
    )
    # The note on estimates says this too.
    if not any(times and times.estimated for times in (total, *(each.times for each in parts))):
        traffic = traffic.with_notes(Caveat.NO_TAIL_IN_SCRAPE())
    if (series.single(families.STEP_EXCLUDED).sum or 0.0) > 0.01 * traffic.seconds:
        traffic = traffic.with_notes(Caveat.QUEUE_IN_STEPS())
    if series[families.STEP_SHARED] or series[families.STEP_EXCLUDED]:
        return traffic.with_remainder_and_shares()
    return _with_estimated_shares(traffic)


def _before_steps(series: _ModelSeries, outcomes: Counter[str]) -> list[PartTimes]:
    """Return the time before steps, where it can be derived.

    In Stepwatch, TorchServe's queue counter is the time before steps plus the queue. It covers
    only successful requests, so the queue can be subtracted only if none failed or none waited.
    """
    successes, queue = outcomes["ok"], series.single(families.QUEUE_DURATION).sum or 0.0
    seconds = (series.single(families.TORCHSERVE_QUEUE).sum or 0.0) / 1e6 - queue
    if seconds <= 0 or not successes or (queue and successes < outcomes.total()):
        return []
    times = BucketedTimes(successes, seconds / successes)
    return [PartTimes(BEFORE_STEPS, times, seconds / outcomes.total())]


def _with_self_times(
    parts: list[PartTimes], series: _ModelSeries, requests: int
) -> list[PartTimes]:
    """Correct the parts by the counters of shared and excluded time. With no step, the queue's."""
    by_part = {each.part: each for each in parts}
    for family, sign in ((families.STEP_SHARED, 1), (families.STEP_EXCLUDED, -1)):
        for (step, _), counter in series[family].items():
            part = step or QUEUE
            if part not in by_part and sign > 0:  # Its samples are under another model.
                by_part[part] = PartTimes(part, None)
            if each := by_part.get(part):
                corrected = (each.self_time or 0.0) + sign * (counter.sum or 0.0) / requests
                by_part[part] = each._replace(self_time=max(corrected, 0.0))
    return in_request_order(by_part.values())


def _with_estimated_shares(traffic: Traffic) -> Traffic:
    """Give shares without those counters, counting a batch's steps once for each of its requests.

    A scrape of release 0.1.0 does not say which steps ran for batches, so they are taken to be
    those that ran about as often as there were batches.
    """
    batches, batched_requests = traffic.outputs.batches, traffic.outputs.batched_requests
    if not batches or batched_requests <= batches:
        return traffic.with_remainder_and_shares()
    # The counts can differ a little, because a scrape can come while a batch is running.
    margin = min(1 + batches / 20, (batched_requests - batches) / 2)
    batched = [p.part for p in traffic.parts if is_step(p.part) and abs(p.runs - batches) < margin]
    if not batched:
        return traffic.with_notes(Caveat.BATCHED_STEPS_UNKNOWN())
    size = batched_requests / batches
    parts = [
        each._replace(self_time=(each.self_time or 0.0) * size) if each.part in batched else each
        for each in traffic.parts
    ]
    note = Caveat.BATCHED_STEPS_ESTIMATED(steps=", ".join(map(str, batched)), size=size)
    return replace(traffic, parts=parts).with_notes(note).with_remainder_and_shares()


def _with_evidence(traffic: Traffic, series: _ModelSeries, signals: ServerSignals) -> Traffic:
    """Add the evidence, and put the waits before the app into the parts and the total."""
    in_app = traffic.total
    if not (isinstance(in_app, BucketedTimes) and in_app.mean):
        return traffic
    proxy, server = series.single(families.PROXY_WAIT), series.single(families.SERVER_WAIT)
    counts = proxy.count or 0.0, server.count or 0.0
    # Health checks are among the waits of requests with no model.
    coverage = WaitCoverage(max(traffic.requests or 0, *counts), *counts)
    proxy_wait, server_wait = _mean_waits(proxy, server, coverage)
    lag = series.single(families.REQUEST_LOOP_LAG).sum or 0.0
    loop = signals.loop_evidence(in_app, _times(server), lag)
    causes = {key: each.sum or 0.0 for key, each in series[families.CAUSE_SECONDS].items()}
    notes = signals.notes() + coverage.notes(diagnosed=bool(causes))

    total = replace(in_app, mean=in_app.mean + proxy_wait + server_wait)
    if proxy_wait + server_wait > _NEGLIGIBLE_WAITS * in_app.mean:
        total = replace(total, buckets=(), bars=())
        notes.append(Caveat.TOTAL_WITHOUT_PERCENTILES())
    has_shares = any(each.share is not None for each in traffic.parts)
    waits = [
        PartTimes(phase, times, seconds, seconds / total.mean if has_shares else None)
        for phase, each, seconds in (
            (PROXY_QUEUE, proxy, proxy_wait),
            (SERVER_QUEUE, server, server_wait),
        )
        if (times := _times(each))
    ]
    scale = in_app.mean / total.mean
    return replace(
        traffic.with_notes(*notes),
        total=total,
        parts=waits
        + [each._replace(share=each.share and each.share * scale) for each in traffic.parts],
        loop=loop,
        causes=signals.cause_evidence(loop, causes, proxy_wait, server_wait) if causes else None,
    )


def _mean_waits(proxy: Series, server: Series, coverage: WaitCoverage) -> tuple[float, float]:
    """Return the mean request's wait in a proxy, and at the server.

    The measured waits at the server stand for the rest. A request with no proxy's header may have
    passed no proxy, so other requests' headers say nothing of it.
    """
    at_server = (server.sum or 0.0) / server.count if server.count else 0.0
    # Where the server's wait is unknown, the header's figure includes it.
    counted_twice = max(coverage.proxy_count - coverage.server_count, 0) * at_server
    return max((proxy.sum or 0.0) - counted_twice, 0.0) / coverage.requests, at_server


def _outputs(series: _ModelSeries) -> Outputs:
    histograms = zip(OUTPUT_TIMES, map(series.single, families.OUTPUT_DURATIONS), strict=True)
    batch_sizes = series.single(families.BATCH_SIZE)
    return Outputs(
        {name: times for name, histogram in histograms if (times := _times(histogram))},
        tokens=series.single(families.OUTPUT_TOKENS).sum or 0.0,
        batches=batch_sizes.count or 0.0,
        batched_requests=batch_sizes.sum or 0.0,
    )


def _kserve(model: Model, series: _ModelSeries) -> Traffic:
    steps: dict[Part, Series] = {
        step: series.single(family) for family, step in families.KSERVE_STEPS.items()
    }
    requests = int(max(histogram.count or 0 for histogram in steps.values()))
    parts = _parts(steps, requests)
    traffic = Traffic(_KSERVE, model, requests, parts=parts, notes=[Caveat.KSERVE_SCRAPE()])
    return traffic.with_shares(sum(each.self_time or 0.0 for each in parts))


def _torchserve(model: Model, series: _ModelSeries) -> Traffic:
    requests, latency, queue = (series.single(each).sum for each in families.TORCHSERVE_COUNTERS)
    traffic = Traffic(_TORCHSERVE, model, int(requests or 0))
    if not (requests and latency):
        return traffic
    total, parts = BucketedTimes(None, latency / 1e6 / requests), []
    if queue is not None:
        wait = min(queue, latency) / 1e6 / requests
        parts = [only_mean(QUEUE, wait), only_mean(WORKER, total.mean - wait)]
    traffic = replace(traffic, total=total, in_app=total, parts=parts)
    return traffic.with_shares(total.mean).with_notes(Caveat.TORCHSERVE_SCRAPE())


def _with_handler_steps(traffic: Traffic, series: _ModelSeries) -> Traffic:
    """Add a TorchServe handler's steps, whose metrics are in milliseconds."""
    if not traffic.total:
        return traffic
    # A histogram has a value for each batch, and a step counts in full for each of its requests.
    histograms = series[families.TORCHSERVE_STEP_HISTOGRAM]
    batches = max((each.count or 0.0 for each in histograms.values()), default=0.0)
    means = [
        PartTimes(step, BucketedTimes(int(each.count), seconds / each.count), seconds / batches)
        for (step, _), each in histograms.items()
        if each.count and (seconds := (each.sum or 0.0) / 1000)
    ]
    # A gauge has only the latest value, and one call says too little of the mean request.
    latest = {
        step: (each.sum or 0.0) / 1000 / each.count_samples
        for (step, _), each in series[families.TORCHSERVE_STEP_GAUGE].items()
    }
    gauges = [PartTimes(step, BucketedTimes(None, seconds)) for step, seconds in latest.items()]
    if means:
        queue = [each._replace(share=None) for each in traffic.parts if each.part is QUEUE]
        traffic = replace(traffic, parts=queue + means).with_remainder_and_shares()
    if latest:
        traffic = traffic.with_notes(
            Caveat.LATEST_STEPS(longest=max(latest, key=latest.__getitem__))
        )
    return replace(traffic, parts=in_request_order([*traffic.parts, *gauges]))


def _parts(histograms: dict[Part, Series], requests: int) -> list[PartTimes]:
    """Return each part that ran, with all of its time as self time."""
    return [
        PartTimes(part, times, (histogram.sum or 0.0) / (requests or 1))
        for part, histogram in histograms.items()
        if (times := _times(histogram))
    ]


def _times(*histograms: Series) -> BucketedTimes | None:
    """Return one or more histograms together, or None if they are empty."""
    count = sum(each.count or 0.0 for each in histograms)
    if count < 1 or any(each.sum is None for each in histograms):
        return None
    mean = sum(each.sum or 0.0 for each in histograms) / count
    if narrow := exponential_buckets(histograms):
        bars = exponential_buckets(histograms, _BUCKETS_PER_BAR)
        return BucketedTimes(int(count), mean, narrow, bars)
    classic = classic_buckets(histograms)
    return BucketedTimes(int(count), mean, classic, classic, estimated=True)
