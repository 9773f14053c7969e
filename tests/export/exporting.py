import contextlib

from numadeck.export.writing import export_model
from numadeck.monitor import Monitor
from numadeck.runtime import tasks
from numadeck.runtime.starting import load_runner
from numadeck.settings.parser import parse_settings
from tests.checkpoints.samples import Recorder
from tests.support.tiny_models import tiny_tokens

WHOLE_BLOCKS = {"hidden_size": 96, "intermediate_size": 128}
TOKENS = tiny_tokens(24)


def loaded(path, **settings):
    values = {"model": str(path), "device": "cpu", "threads": 1, **settings}
    return contextlib.closing(load_runner(parse_settings(values), Recorder()))


def logits(runner):
    return tasks.logits(runner, TOKENS, Monitor())


def export(source, target, **settings):
    """The report, and the logits of the model that was exported."""
    with loaded(source, **settings) as runner:
        monitor = Recorder()
        report = export_model(runner, str(target), False, monitor)
        assert tuple(monitor.warnings) == report.notices
        assert report.size_bytes == target.stat().st_size
        return report, logits(runner)


def logits_of(path, **settings):
    with loaded(path, **settings) as runner:
        return logits(runner)
