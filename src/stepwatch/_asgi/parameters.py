"""Whether the part of a path that looks like a model is one, going by the app's route template.

`/predictions/abc` names a model in TorchServe's API and a job in Cog's. The templates tell them
apart: `/predictions/{model_name}` and `/predictions/{prediction_id}`.
"""

import re

from .._core.schema import Model
from .models import KNOWN_ROUTES, valid_model
from .routes import is_catch_all

# Starlette and Litestar write `{name}`, Quart and Django `<int:name>`, and `re_path` `(?P<name>`.
_PARAMETER_NAME = re.compile(r"(?<=\{)[^\W\d]\w*(?=\})|\w+(?=>)")
_USUAL_NAMES = {
    "model": re.compile(r"(?i)name|\w*model_?(?:name|id|key|slug|alias|path)?"),
    "version": re.compile(r"(?i)v|ver|revision|tag|\w*version_?(?:name|id|number)?"),
}
_ID_OF_SOMETHING = re.compile(r"\w+(?:_id|_uuid|I[dD])")


def model_in(path: str, template: str) -> Model | None:
    """Return the model that a path on a built-in route names, given the route that serves it."""
    found = next(filter(None, (pattern.search(path) for pattern in KNOWN_ROUTES)))
    name, version = found["model_name"], found.groupdict().get("model_version")
    segments = path.rstrip("/").split("/")
    name_at = path.count("/", 0, found.start("model_name"))
    parts = _parts_by_segment(template, segments, name_at)
    if parts is None:
        return valid_model(name, version)

    part = parts.get(name_at, "")
    if name != segments[name_at]:  # The segment ends in a verb, as in `bert:predict`.
        part = re.sub(r":\{?\w+\}?$", "", part)
    if not _stands_for("model", part, name, segments[name_at - 1]):
        return None
    if version:
        at = path.count("/", 0, found.start("model_version"))
        if not _stands_for("version", parts.get(at, ""), version, segments[at - 1]):
            version = None
    return valid_model(name, version)


def _parts_by_segment(template: str, segments: list[str], name_at: int) -> dict[int, str] | None:
    """Line a template up with a path's segments. Returns None if the template hides them."""
    parts = template.replace("[^/", "[^").rstrip("/").split("/")  # Django's may be a regex.
    # Either may have a prefix that the other lacks, so start from the word before the name.
    if (word := segments[name_at - 1]) in parts:
        rest = parts[len(parts) - parts[::-1].index(word) :]
        is_mount = rest == ["{path}"]  # Of an app whose routes cannot be read.
        return None if is_mount else dict(enumerate(rest, name_at))
    if is_catch_all(template) or len(parts) < len(segments):
        return None
    return dict(enumerate(parts[-len(segments) :]))


def _stands_for(noun: str, part: str, value: str, segment_before: str) -> bool:
    """Tell whether one part of a template stands for a "model", or for a "version"."""
    names = _PARAMETER_NAME.findall(part)
    other_names = [name for name in names if not _USUAL_NAMES[noun].fullmatch(name)]
    if segment_before == f"{noun}s":  # In `/models/{id}` it does, but not in `/models/{job_id}`.
        return not any(map(_ID_OF_SOMETHING.fullmatch, other_names))
    if names:
        return not other_names
    # Fixed text is no id. But after a model's name, a plain word such as `status` is no version.
    is_fixed_text = part.replace("\\", "") == value
    return is_fixed_text and (noun == "model" or any(map(str.isdigit, value)))
