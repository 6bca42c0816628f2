"""Turns the plain PromQL in which the dashboard and the rules are written into what is shipped."""

import re

_RATE = re.compile(r"\brate\((\w+)((?:\{[^}]*\})?)\[([^\]]+)\]\)")
_DURATION_SAMPLE = re.compile(r"(stepwatch_\w+_seconds)_(bucket|count|sum)")
_WINDOW_SECONDS = {"5m": "300", "$__rate_interval": "($__rate_interval_ms / 1000)"}


def shipped(promql: str, *, native: bool) -> str:
    """Make each `rate()` count a series' first value. With `native`, read native histograms."""

    def rewrite(rate: re.Match[str]) -> str:
        line = promql[promql.rfind("\n", 0, rate.start()) + 1 :]
        indent = " " * (len(line) - len(line.lstrip(" ")) + 2)
        terms = _terms(rate[1], rate[2], rate[3], native)
        return "(" + "".join(f"\n{indent}{term}" for term in terms) + ")"

    text = _RATE.sub(rewrite, promql)
    return _DURATION_SAMPLE.sub(r"\1", text).replace(", le)", ")") if native else text


def _terms(name: str, matchers: str, window: str, native: bool) -> list[str]:
    """Return the lines of a rate that takes the whole value of a series that began in the window.

    A series is known to be new only if its server was scraped without it, or is new itself. One
    that Prometheus has only just begun to scrape may have been counting for days.

    The proof of such a scrape is a gauge that each of our pages has. `up` is no proof, because a
    sidecar answers 200 even when it could not get our page.
    """
    seconds, sample = _WINDOW_SECONDS[window], name.rpartition("_")[2]
    series = name + matchers
    first, later = f"({series} unless {series} offset {window})", f"rate({series}[{window}])"
    if sample == "bucket":
        # Only quantiles read these, so they need no division, which Prometheus 2.42 lacks for
        # native histograms.
        later = f"increase({series}[{window}])"
        if not native:  # A bound that a reload has added is no new series.
            first = first.replace(" unless ", " unless ignoring (le) ")
    elif native and _DURATION_SAMPLE.fullmatch(name):
        first, later = f"histogram_{sample}{first} / {seconds}", f"histogram_{sample}({later})"
    else:
        first += f" / {seconds}"
    was_scraped = f"stepwatch_requests_in_flight offset {window}"
    is_new = f"process_start_time_seconds > time() - {seconds}"
    return [first, f"and on (job, instance) ({was_scraped}", f"  or {is_new})", f"or {later}"]
