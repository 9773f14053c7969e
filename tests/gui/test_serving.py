import json
import os
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QApplication

from numadeck.protocol.remote import parse_remote
from numadeck_gui.model.snippets import client_snippet, client_url
from numadeck_gui.shell.preferences import preferences_path
from tests.serving.clients import ENDLESS, LONG_CONTEXT, fetch, sent
from tests.support.scripted import scripted_model
from tests.support.tiny_models import tiny_model


@pytest.fixture
def app(launch, tiny):
    app = launch(tiny.path, context=256)
    app.window.tabs.setCurrentWidget(app.window.serve)
    app.window.serve.port.setValue(0)
    return app


def start(app):
    app.click(app.window.serve.start)
    app.until(lambda: app.window.serve.status or app.messages())


def run_copied(app, interpreter):
    """Paste what the Copy buttons give into a real client."""
    app.click(app.window.serve.copy_key)
    names = "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "OLLAMA_API_KEY"
    environment = (
        os.environ | dict.fromkeys(names, QApplication.clipboard().text()) | {"no_proxy": "*"}
    )
    app.click(app.window.serve.copy)
    command = [interpreter, "-c", QApplication.clipboard().text()]
    return subprocess.run(command, env=environment, capture_output=True, check=True).stdout


def test_users_show_one_by_one_with_their_queue_and_their_cache(launch):
    model = tiny_model(tokenizer=True, max_position_embeddings=LONG_CONTEXT)
    tensors = model.tensors
    tensors["lm_head.weight"][256:] = 0  # No end token is ever the likeliest.
    app = launch(model.variant(tensors=tensors).path, context=LONG_CONTEXT, parallel=3)
    view, board = app.window.serve, app.window.dashboard
    app.window.tabs.setCurrentWidget(view)
    view.port.setValue(0)
    app.load()
    start(app)
    body = ENDLESS | {"prompt": "The same start, for all of them.", "n": 1}
    users = [sent(view.status.url, "/v1/completions", body) for _ in range(4)]
    counts = view.traffic.running.figure, view.traffic.waiting.figure
    app.until(lambda: [each.text() for each in counts] == ["3", "1"])
    app.until(lambda: view.traffic.cache.use.running_pages and "hits" in view.traffic.cache.text)
    assert view.traffic.cache.use.reused_tokens > 0
    app.until(lambda: "Each" in [key.text for key in board.throughput_chart.legend.keys])
    assert len(board.throughput_chart.user_lines.xData)
    work = app.state.telemetry.work
    app.until(lambda: len(work) > 3 and all(len(work[at].reply_tps) == 3 for at in (-2, -1)))
    assert sum(work[-1].reply_tps.values()) == pytest.approx(work[-1].decode_tps, rel=0.1)
    app.until(lambda: "3 users" in board.decode.accessibleDescription())
    for user in users:
        user.close()
    app.until(lambda: view.traffic.cache.use.kept_pages and not view.status.running)


def test_the_snippets_work_and_their_traffic_is_counted_and_charted(app):
    view = app.window.serve
    app.click(view.new_key)
    start(app)
    assert "without a model" in view.headline.text()
    app.load()
    app.until(lambda: view.status.model)
    url = view.status.url
    assert fetch(url, "/v1/models")[0] == 401
    requests = view.traffic.table.model()
    app.until(lambda: requests.rowCount() == 1)
    assert requests.index(0, 0).data().startswith("401")

    run_copied(app, sys.executable)
    view.language.setCurrentIndex(1)
    app.until(lambda: requests.rowCount() == 2)
    view.traffic.table.selectRow(0)
    assert json.loads(run_copied(app, "sh"))["usage"]["completion_tokens"] > 0
    app.until(lambda: requests.rowCount() == 3)
    assert view.traffic.table.selected() == 1  # The newer request came in above it.
    assert view.traffic.served.figure.text() == "2"
    assert requests.index(0, 0).data().startswith("200")
    app.until(lambda: app.window.dashboard.throughput_chart.curve.xData is not None)
    app.until(lambda: app.window.dashboard.decode.figure)
    app.until(lambda: app.window.dashboard.first_token.figure)

    app.click(view.stop)
    app.until(lambda: view.status is None)
    with pytest.raises(ConnectionRefusedError):
        fetch(url, "/health")
    app.close()
    logged = "".join(entry.text for entry in app.state.log)
    assert view.key.text() not in preferences_path().read_text() + logged


def test_a_taken_port_is_explained_and_the_server_ends_with_its_engine(app):
    view = app.window.serve
    with socket.create_server(("127.0.0.1", 0)) as taken:
        view.port.setValue(port := taken.getsockname()[1])
        start(app)
    [(cause, remedy)] = app.messages()
    assert str(port) in cause
    assert remedy

    app.qtbot.keyClick(view.address, Qt.Key.Key_Return)
    app.until(lambda: view.status)
    assert urlsplit(view.status.url).port == port
    os.kill(app.session.requests.worker.client.pid, signal.SIGKILL)
    app.until(lambda: app.state.ended)
    assert view.status is None
    app.click(app.window.banner.action)
    start(app)
    assert fetch(view.status.url, "/v1/models")[0] in (200, 503)


def test_each_protocols_code_works_and_the_librarys_models_are_listed(app):
    view, other = app.window.serve, scripted_model("Aye.")
    app.session.preferences.model_folders = (str(other),)
    view.more.menu().aboutToShow.emit()
    view.more.menu().actions()[0].trigger()
    app.click(view.new_key)
    app.session.edit(model=str(scripted_model("Hello there.")))
    app.load()
    start(app)
    for at in (1, 2, 3):
        view.protocol.setCurrentIndex(at)
        view.refresh()
        assert run_copied(app, sys.executable).strip() == b"Hello there."
    view.language.setCurrentIndex(2)
    assert f"Base URL: {view.status.url.removesuffix('/v1')}\n" in view.snippet.toPlainText()

    body, key = {"model": other.name, "prompt": "a"}, {"x-api-key": view.key.text()}
    assert "Aye." in fetch(view.status.url, "/v1/completions", body, key)[1]
    models = view.traffic.models.model()
    app.until(lambda: models.rowCount() == 2)
    assert models.index(1, 0).data() == other.name
    assert models.index(1, 2).data().endswith("iB")
    app.click(view.stop)
    app.window.tabs.setCurrentIndex(0)
    app.say("Hi")
    assert app.window.tasks.chat.turns[0].reply.text == "Hello there."


def test_a_snippet_names_an_address_that_a_client_can_reach():
    rack = parse_remote("ada@rack:2222")
    assert client_url("http://0.0.0.0:80/v1", None) == "http://127.0.0.1:80/v1"
    assert client_url("http://[::]:80/v1", rack) == "http://rack:80/v1"
    name = 'it\'s "odd" \\ $HOME'
    code = client_snippet("Python", "http://127.0.0.1:80/v1", name, rack, keyed=False, embeds=True)
    assert code.startswith("# First: ssh -N -L 80:127.0.0.1:80 -p 2222 -- ada@rack\n")
    assert name in compile(code, "snippet", "exec").co_consts


def test_the_keyboard_walks_the_tab_in_order(app):
    view = app.window.serve
    view.address.setFocus()
    wanted = [view.port, view.key, view.new_key, view.more, view.start]
    wanted += [view.traffic.lists.tabBar(), view.protocol, view.language, view.snippet]
    visited = []
    for _ in wanted:
        app.window.focusNextChild()
        visited.append(app.window.focusWidget())
    assert visited == wanted
