"""The real window with three hosts: every view shows them, and Reconnect recovers."""

import pytest

from tests.gui.conftest import _collect_again_afterwards, launch, tiny  # noqa: F401 (fixtures)
from tests.hosts.rack import HOSTS
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.slow


def test_hosts_are_shown_and_reconnect_recovers(rack, launch):  # noqa: F811
    model = tiny_model("llama", tokenizer=True, num_hidden_layers=4)
    driver = launch(model.path, device="cpu", context=256)
    window, state = driver.window, driver.state
    page = window.device.dialog.hosts
    window.device.dialog.present()
    window.device.dialog.tabs.setCurrentIndex(3)
    driver.enter(page.program, "~/numadeck")
    driver.enter(page.hosts, ",".join(HOSTS))
    driver.settle()
    assert [pool.host for pool in window.quantization.bars.pools] == [*HOSTS, ""]
    assert page.machines.model().rowCount() == 4
    window.device.dialog.close()

    driver.load()
    assert "network that you trust" in window.banner.cause.text()
    driver.say("Hello", max_tokens=12)
    window.tabs.setCurrentWidget(window.placement)
    driver.until(lambda: state.proof and "on the links" in window.placement.hosts.caption)
    cards = window.placement.hosts.cards
    assert [card.name for card in cards] == [*HOSTS, "Here"]
    assert all("100% in place" in card.weights for card in cards)
    assert all(card.step for card in cards)
    driver.until(lambda: window.dashboard.memory_chart.device_curves.keys() == set(HOSTS))

    rack.engine(HOSTS[1]).kill()
    driver.until(lambda: state.lost and state.model is None)
    assert HOSTS[1] in window.banner.cause.text()
    assert window.banner.action.text() == "Reconnect"
    driver.click(window.banner.action)
    assert state.model
    window.tabs.setCurrentWidget(window.tasks)
    driver.say("Again", max_tokens=3)
    assert state.lost is None
    assert not driver.messages()
