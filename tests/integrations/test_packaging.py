"""The package as users get it, from a wheel, a clone or a git URL, outside the checkout."""

import json
import re
import shutil
import subprocess
import sys
import uuid

import pytest

from stepwatch._monitoring import dashboard, rules
from support import ROOT, eventually, free_port, uvicorn

pytestmark = pytest.mark.server

EXTRAS = {
    "torchserve": "TorchServeExporter(mode='log', metrics_config='metrics.yaml')",
    "otlp": "OpenTelemetryExporter.from_env()",
}


def run(*command, cwd, check=True):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module", autouse=True)
def _no_way_to_the_checkout():
    with pytest.MonkeyPatch.context() as patch:
        # Under a git hook, the GIT_ variables would point git at the checkout.
        for name in ("PYTHONPATH", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What a commit of the whole working tree would hold."""
    folder = tmp_path_factory.mktemp("repository")
    names = run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).stdout
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=folder)
    [path] = folder.glob("stepwatch-*-py3-none-any.whl")
    return path


def environment(folder, *requirements, cwd=None):
    """Return the folder of a new environment's programs."""
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder)
    pip = (sys.executable, "-m", "pip", "--python", folder / "bin" / "python")
    run(*pip, "install", "--no-compile", *requirements, cwd=cwd or folder)
    return folder / "bin"


@pytest.fixture(scope="module")
def plain(wheel, tmp_path_factory):
    return environment(tmp_path_factory.mktemp("plain"), wheel)


@pytest.fixture(scope="module", params=["clone", "git"])
def full(request, repository, tmp_path_factory):
    requirement = {
        "clone": ".[cli,otlp,torchserve]",
        # Older versions of pip refuse a git URL that has no host.
        "git": f"stepwatch[cli,otlp,torchserve] @ git+file://localhost{repository}",
    }[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    return environment(folder, requirement, "fastapi", "uvicorn", cwd=repository)


def test_the_readmes_example_and_its_report(full, tmp_path):
    example = re.search(r"(?ms)^```python\n(.*?)^```", (ROOT / "README.md").read_text())[1]
    (tmp_path / "main.py").write_text(example)
    with uvicorn("main:app", "--workers", "4", program=full / "python", cwd=tmp_path) as server:
        for _ in range(40):
            options = {"json": {"text": "a b c"}, "headers": {"connection": "close"}}
            reply = server.client.post("/predict", **options).raise_for_status()
            assert uuid.UUID(reply.headers["x-request-id"])
        eventually(lambda: server.scrape().total("request_predict_seconds_count") == 40)
        command = ["report", f"{server.url}/metrics", "--html", "report.html"]
        table = run(full / "stepwatch", *command, cwd=tmp_path).stdout
    page = (tmp_path / "report.html").read_text()
    assert all(step in text for step in ("preprocess", "predict") for text in (table, page))
    assert (ROOT / "src/stepwatch/_report/views/page.css").read_text().strip() in page


def test_every_file_of_the_package_is_installed(full, repository):
    def files(folder):
        found = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
        return {str(path.relative_to(folder)) for path in found}

    [installed] = full.parent.glob("lib/*/site-packages/stepwatch")
    assert files(installed) == files(repository / "src" / "stepwatch")
    assert "py.typed" in files(installed)
    where = run(full / "python", "-c", "import stepwatch; print(stepwatch.__path__[0])", cwd=full)
    assert where.stdout.strip() == str(installed)


def test_the_dashboard_and_rules_need_no_extra(plain, full, tmp_path):
    for programs in (plain, full):
        printed = run(programs / "stepwatch", "dashboard", cwd=tmp_path).stdout
        assert json.loads(printed) == json.loads(dashboard(native=False))
        assert run(programs / "stepwatch", "rules", cwd=tmp_path).stdout == rules(native=False)


def test_the_report_names_its_missing_extra(plain, tmp_path):
    (tmp_path / "server.log").touch()
    result = run(plain / "stepwatch", "report", "server.log", cwd=tmp_path, check=False)
    [message] = result.stderr.splitlines()
    assert result.returncode == 1
    assert 'pip install ".[cli]"' in message


@pytest.mark.parametrize("extra", EXTRAS)
def test_an_exporter_names_its_missing_extra_and_works_with_it(
    extra, plain, full, tmp_path, monkeypatch
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    metric = {"name": "Rows", "unit": "Count", "dimensions": ["ModelName"]}
    (tmp_path / "metrics.yaml").write_text(json.dumps({"model_metrics": {"counter": [metric]}}))
    source = f"from stepwatch.exporters import *\n{EXTRAS[extra]}"
    result = run(plain / "python", "-c", source, cwd=tmp_path, check=False)
    assert result.returncode == 1
    assert f'pip install ".[{extra}]"' in result.stderr.splitlines()[-1]
    run(full / "python", "-c", source, cwd=tmp_path)
