"""Takes each model's traffic from one log format, because a server may log a request in several."""

from ..model.notes import Caveat
from ..model.traffic import Source, Traffic
from .choice import NEARLY_AS_MANY, choose_format, worth_showing
from .kserve import KSERVE_LOG, KServeLog
from .log_lines import KSERVE_NO_ID
from .log_traffic import LogTraffic
from .request_log import OTHER, RequestLog
from .torchserve import TorchServeLogs
from .torchserve_traffic import torchserve_traffic

JSON_LINES = Source("JSON lines", lists_requests=True, can_diagnose=True, shows_loop_lag=True)
LATENCY_LINES = Source("latency lines", lists_requests=True, can_diagnose=True)

_TORCHSERVE_LOGS = "TorchServe's logs"


def logged_traffic(
    log: RequestLog, kserve: KServeLog, torchserve: TorchServeLogs, by: str | None
) -> list[Traffic]:
    """Return the traffic of each model, and of the routes with no model that are worth showing."""
    logged = LogTraffic(log, by)
    sources = [JSON_LINES, LATENCY_LINES]
    if not any(_repeats_kserve(log, logged, source) for source in sources):
        sources.append(KSERVE_LOG)
    models = [
        traffic.with_notes(Caveat.NOT_GROUPED()) if by and not traffic.group else traffic
        for name in logged.model_names()
        for traffic in _of_model(logged, sources, kserve, torchserve, name)
    ]
    routes = list(map(logged.of_section, logged.sections(JSON_LINES, None)))
    routes.sort(key=lambda each: each.route or "")
    wants_every_route = (by or "").lower() == "route"
    return models + worth_showing(routes, [] if wants_every_route else models)


def _of_model(
    logged: LogTraffic,
    sources: list[Source],
    kserve: KServeLog,
    torchserve: TorchServeLogs,
    name: str,
) -> list[Traffic]:
    """Take a model from the most detailed format that has nearly all of its requests."""
    sections = {source.name: logged.sections(source, name) for source in sources}
    counts = {source_name: logged.requests(each) for source_name, each in sections.items()}
    found = torchserve_traffic(torchserve, logged, name)
    counts[_TORCHSERVE_LOGS] = sum(traffic.requests or 0 for traffic in found)
    chosen, notes = choose_format(counts)
    if chosen in sections:
        found = list(map(logged.of_section, sections[chosen]))
    if chosen == KSERVE_LOG.name:
        found = list(map(kserve.completed, found))
    if found:
        found[0] = found[0].with_notes(*notes)
    return [each.with_notes(Caveat.FOLDED_MODELS()) for each in found] if name == OTHER else found


def _repeats_kserve(log: RequestLog, logged: LogTraffic, source: Source) -> bool:
    """Tell whether a format has the same requests as KServe's lines, which name no model."""
    shared_ids = log.first_ids[source] & log.first_ids[KSERVE_LOG] - {KSERVE_NO_ID}
    enough = NEARLY_AS_MANY * logged.requests_in(KSERVE_LOG)
    return bool(shared_ids) and logged.requests_in(source) >= enough
