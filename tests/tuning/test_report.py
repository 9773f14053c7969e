import shlex
import shutil
from html.parser import HTMLParser

from numadeck.records.history import History
from numadeck.records.report import write_report
from tests.cli.test_commands import cli, report  # noqa: F401
from tests.tuning.helpers import a_run

# ruff: noqa: F811 (the imported fixtures)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append((self.tags[-1] if self.tags else "", data.strip()))

    def text(self, tag=None):
        return [text for own, text in self.texts if text and tag in (None, own)]


def test_a_report_stands_alone_and_its_commands_repeat_its_runs(cli, report, tiny, tmp_path):
    model = shutil.copytree(tiny.model, tmp_path / "<script>it's <img src=x onerror=y> $(z)")
    own = model, "--device", "cpu", "--nodes", "0,0", "--role-placement", "head=mirror"
    brief = "--prefill", 3, "--decode", 2, "--repeats", 2, "--no-warm-up"
    report("bench", *own, *brief, "--users", 2, "--depth", 5, "--overcommit")
    report("sweep", *own, *brief, "--vary", "nodes=0|0,0", "--vary", "kv=fp16,q8_0")
    report("trace", *own, "--tokens", 2)
    originals = History().runs()
    written = report("report", "--output", path := tmp_path / "page.html")
    assert written["path"] == str(path)
    page = Page(path)
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes
    assert any(model.name in text for text in page.text("h2"))
    assert page.text().count(originals[0].proof.summary) == 3
    assert page.tags.count("circle") == 8

    for command in page.text("pre"):
        assert cli(*shlex.split(command)[1:]).status == 0
    for again, first in zip(History().runs(limit=3), originals, strict=True):
        assert (again.kind, again.settings, again.setup) == (
            first.kind,
            first.settings,
            first.setup,
        )
        assert again.metrics.keys() == first.metrics.keys()
        assert again.metrics.get("depth_tokens") == first.metrics.get("depth_tokens")
        assert (again.sweep and again.sweep.request) == (first.sweep and first.sweep.request)


def test_the_command_of_a_quality_run_reads_as_much_and_asks_for_the_own_text(
    cli, report, tiny, tmp_path
):
    (text := tmp_path / "private.txt").write_text("One word after another. " * 9)
    first = report("quality", tiny.model, "--device", "cpu", "--tokens", 20, "--text", text)
    report("report", History().runs()[0].id, "--output", path := tmp_path / "page.html")
    assert "private" not in path.read_text()
    [command] = Page(path).text("pre")
    again = report(*shlex.split(command.replace("YOUR_TEXT_FILE", str(text)))[1:])
    assert (again["predicted_tokens"], again["kl"]) == (first["predicted_tokens"], first["kl"])


def test_runs_of_the_first_release_make_a_report(request, tmp_path):
    stored = next((request.path.parent / "samples").glob("*.sqlite"))
    runs = History(shutil.copy(stored, tmp_path / "old.sqlite")).runs()
    write_report(runs, tmp_path / "old.html")
    assert len(Page(tmp_path / "old.html").text("pre")) == len(runs) > 0


def test_a_report_is_refused_with_its_cause(cli, tmp_path):
    assert "No runs" in cli("report", "-o", tmp_path / "a.html").err
    History().save(a_run())
    assert "End it with .html" in cli("report", "-o", tmp_path / "model.gguf").err
    assert "zz" in cli("report", "zz", "-o", tmp_path / "a.html").err
    assert not list(tmp_path.iterdir())
