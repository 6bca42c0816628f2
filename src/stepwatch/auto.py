"""An app that has never heard of Stepwatch, with ids, metrics and diagnosis. See docs/run.md.

STEPWATCH_APP=main:app gunicorn -k uvicorn_worker.UvicornWorker stepwatch.auto:app
"""

from ._auto.loading import load_from_variables as _load

__all__ = ["app"]

app = _load()
