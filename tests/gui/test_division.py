"""The slider and the views of a divided model, with torch on the CPU in the place of a GPU."""

from PySide6.QtCore import Qt

from numadeck.hardware.device_report import DeviceSample
from numadeck.protocol.events import Sample
from tests.support.tiny_models import tiny_model


def test_the_slider_divides_a_model_and_every_view_follows(launch, qtbot):
    driver = launch(tiny_model("mixtral", tokenizer=True).path, device="cpu", context=128)
    window, state = driver.window, driver.state
    panel = window.device
    division = panel.division
    assert not division.isVisible()
    driver.session.edit(backend="torch")
    driver.settle()
    assert division.caption.text() == "All on the GPU · fits"
    assert not division.auto.isEnabled()
    qtbot.waitUntil(lambda: not panel.nodes.isEnabled())  # The device may come after the plan.

    captions = []
    for _ in range(3):
        qtbot.keyClick(division.slider, Qt.Key.Key_Left)
        captions.append(division.caption.text())  # Before the engine has planned it.
    assert captions == [
        "Experts of 1 of 2 layers on the CPU · fits",
        "All experts on the CPU · fits",
        "1 of 2 layers on the GPU, no experts · fits",
    ]
    driver.settle()
    assert (state.settings.device_layers, state.settings.cpu_experts) == (1, 2)
    assert division.caption.text() == captions[-1]
    assert panel.nodes.isEnabled()

    driver.session.measure_machine()
    driver.settle()
    assert "tok/s" in division.caption.text()
    driver.load()
    driver.say("Hello", max_tokens=3)
    assert not driver.messages()
    window.tabs.setCurrentWidget(window.placement)
    driver.until(lambda: state.proof)
    assert [key.text for key in window.placement.tensors.keys()] == ["Node 0", "torch"]  # noqa: SIM118
    driver.click(window.placement.reply)
    assert not window.placement.grab().isNull()

    driver.click(division.auto)
    assert division.slider.value() == division.slider.maximum()
    driver.session.edit(device_layers=1)
    driver.session.edit(model=str(tiny_model("llama", tokenizer=True).path))
    assert state.settings.device_layers is None


def test_the_memory_chart_has_a_curve_for_each_gpu(launch):
    driver, gib = launch(), 1 << 30
    telemetry, chart = driver.state.telemetry, driver.window.dashboard.memory_chart
    telemetry.mark("load")
    for used in (1, 4):
        first, second = (
            DeviceSample(f"cuda:{at}", 0, used * gib >> at, 0, 24 * gib, None) for at in (0, 1)
        )
        telemetry.add(Sample(used, gib, {0: gib}, 8 * gib, first, further_devices=(second,)))
    driver.window.dashboard.refresh()
    assert {name: own.yData[-1] for name, own in chart.device_curves.items()} == {
        "cuda:0": 4,
        "cuda:1": 2,
    }
