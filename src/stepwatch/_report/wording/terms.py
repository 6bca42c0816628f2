"""The words for causes, parts, code and models, which the report and the comparison share."""

from typing import NamedTuple

from ..formatting import pluralize
from ..model import parts
from ..model.causes import UNKNOWN, CauseSite, ContendedResource, LoggedCause
from ..model.needs import NeedSite
from ..model.request import shown_model
from ..model.traffic import Traffic

HOW_TO_DIAGNOSE = "turn diagnosis on, with diagnose=True or STEPWATCH_DIAGNOSE=1"


class CauseWords(NamedTuple):
    activity: str
    """What follows "time is spent"."""
    advice: str = ""
    """For when no fix could be worked out. It must hold for any code."""
    deed: str = ""
    """For a cause that points to other code than the request's own, what that code does."""


CAUSE_WORDS = {
    "proxy_queue": CauseWords(
        "waiting in a proxy",
        "Raise the proxy's limit on connections to the app, or add workers or replicas.",
    ),
    "server_queue": CauseWords(
        "waiting for the server to call the app",
        "Nothing in the app is known to cause it. Check the server's limits on connections and "
        "whether workers were starting, or add workers.",
    ),
    "event_loop": CauseWords(
        "waiting for the event loop",
        "A thread helps if that code waits or releases the GIL. Pure Python needs more workers.",
        "blocks it",
    ),
    "thread_pool": CauseWords(
        "waiting for a thread",
        "If cores are free, raise the pool's limit. Otherwise make that code do less.",
        "holds the threads",
    ),
    "contention": CauseWords(
        "waiting for a lock, a semaphore or a pool of connections",
        "Raise its limit if what it guards can take more, or hold it more briefly.",
        "holds it",
    ),
    "queue": CauseWords(
        "waiting in a declared queue", "Add capacity, or speed up what the queue waits for."
    ),
    "gc": CauseWords(
        "paused by the garbage collector",
        "Call `gc.freeze()` once the model has loaded, or keep fewer objects alive.",
    ),
    "cpu_wait": CauseWords(
        "waiting for a core",
        "Check the container's CPU limit, and what else runs on the host.",
    ),
    "gil": CauseWords(
        "waiting for the interpreter lock",
        "Move that work to another process, or use more workers with fewer threads.",
        "holds it",
    ),
    "running": CauseWords("running", "To be faster, make that code do less."),
    "blocked": CauseWords(
        "in a blocking call", "To be faster, look at the lock, I/O or device that it waits for."
    ),
    "awaiting": CauseWords(
        "awaiting I/O or a timer",
        "To be faster, look at what it awaits.",
    ),
    UNKNOWN: CauseWords("on something that the samples missed"),
}

POOL_NOUNS = {
    "thread_pool": "thread pool",
    "lock": "lock",
    "semaphore": "semaphore",
    "connection_pool": "connection pool",
}


class ActivityWords(NamedTuple):
    noun: str
    advice: str


ACTIVITY_WORDS = {
    "setup": ActivityWords(
        "a set-up that requests repeat",
        "Do that set-up once, at start-up, and share the client or the model that it makes.",
    ),
    "http_middleware": ActivityWords(
        'layers of `@app.middleware("http")`',
        "Each such layer starts a task and a stream for every request. Remove some, or rewrite "
        "them as pure ASGI middleware.",
    ),
    "compression": ActivityWords(
        "the compression of replies",
        "Lower the level, as with `GZipMiddleware(compresslevel=1)`, or leave it to a proxy.",
    ),
    "encoding": ActivityWords(
        "the encoding of large replies",
        "Send less, or return a `Response` that is already encoded.",
    ),
    "parsing": ActivityWords(
        "the parsing of large request bodies", "Take a smaller body, or a binary one."
    ),
    "thread_hops": ActivityWords(
        "replies in many small chunks, with a hop to a thread for each",
        "Send one `Response`, or fewer and larger chunks. A file or a `BytesIO` is sent by line.",
    ),
    "chunks": ActivityWords(
        "replies in many small chunks", "Send one `Response`, or fewer and larger chunks."
    ),
}

_SUBJECTS: dict[parts.Part, str] = {
    parts.PROXY_QUEUE: "the wait in a proxy",
    parts.SERVER_QUEUE: "the wait at the server",
    parts.BODY: "the time until the request body is read",
    parts.BEFORE_STEPS: "the time before the first step",
    parts.QUEUE: "the queue",
    parts.WORKER: "the worker",
    parts.HANDLER: "the handler",
    parts.OUTSIDE_STEPS: "the time outside any step",
}
_OUTCOME_NOUNS = {"error": "error", "client_error": "client error", "cancelled": "cancellation"}


def subject(part: parts.Part) -> str:
    """Return the words for a part in a sentence."""
    return _SUBJECTS.get(part, str(part))


def part_name(part: parts.Part) -> str:
    """Like `subject`, but with a step's name as code."""
    return f"`{part}`" if parts.is_step(part) else subject(part)


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def pool(kind: str, size: int | None) -> str:
    """Return text such as "semaphore of 8"."""
    return POOL_NOUNS[kind] + (f" of {size:,}" if size and kind != "lock" else "")


def where_spent(site: CauseSite) -> str:
    """Return text such as "in `f` (app.py:1)", or "while `f` (app.py:1) holds it" for a wait."""
    deed = CAUSE_WORDS[site.cause].deed
    return f"while {function(site)} {deed}" if deed else f"in {function(site)}"


def place(file: str | None, line: int | None) -> str:
    """Return text such as "model.py:41", or "" if the file is unknown."""
    return f"{file}:{line}" if file and line else file or ""


def function(site: CauseSite | NeedSite | ContendedResource, quote: str = "`") -> str:
    """Return text such as "`forward` (model.py:41)"."""
    where = f" ({place(site.file, site.line)})" if site.file else ""
    return f"{quote}{site.function}{quote}{where}"


def code(site: CauseSite) -> str:
    """Return the code behind a cause in a few words, for a table."""
    if site.generation is not None:
        return f"generation {site.generation}"
    if site.activity == "paused":
        return "the process was paused"
    no_request = "the server" if site.activity else "no request"
    route = no_request if site.route == "" else site.route
    words = route, site.distinct_step, site.function and function(site, quote="")
    return ", ".join(filter(None, words))


def cause_and_root(entry: LoggedCause) -> str:
    root = entry.site.cause
    return root if root == entry.cause else f"{entry.cause}, for {root}"


def route_name(route: parts.Part) -> str:
    return str(route) or "(no route)"


def title(traffic: Traffic) -> str:
    if not traffic.inference:
        return traffic.route or "(requests with no model)"
    name, version = shown_model(traffic.model)
    words = [name or traffic.route or "(model not named)"]
    if version:
        words.append(f"version {version}")
    if traffic.group and traffic.group[1] != traffic.route:
        words.append(" ".join(traffic.group))
    return ", ".join(words)


def subtitle(traffic: Traffic) -> str:
    """Return the counts and the source, as in "9 requests, 1 error, from JSON lines"."""
    counts = [] if traffic.requests is None else [pluralize(traffic.requests, "request")]
    if traffic.outcomes is not None:
        for outcome, noun in _OUTCOME_NOUNS.items():
            if outcome == "error" or traffic.outcomes.get(outcome):
                counts.append(pluralize(traffic.outcomes.get(outcome, 0), noun))
    return ", ".join([*counts, f"from {traffic.source.name}"])
