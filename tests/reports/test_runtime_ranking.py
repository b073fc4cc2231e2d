from helpers import record

from framecost.reports.sections.runtimes import ranking_changes


def timed(model, runtime, ms, margin):
    optimize = "tuned" if runtime == "torch" else "none"
    return record(model, runtime=runtime, optimize=optimize, latency_ms=ms, interval_ms=(ms / margin, ms * margin))


def changes(margin, conv_on_openvino):
    times = {("conv", "torch"): 120, ("vit", "torch"): 100, ("conv", "openvino"): conv_on_openvino}
    return ranking_changes([timed(*key, ms, margin) for key, ms in (times | {("vit", "openvino"): 50}).items()])


def test_a_change_of_places_is_named_and_marked_if_the_intervals_do_not_confirm_it():
    swap = "conv takes 1.20 times as long as vit on torch, and 0.60 times on openvino."
    assert changes(1.01, 30) == [swap]
    assert changes(1.5, 30) == [f"{swap} That is by the medians, and their intervals do not confirm it."]
    assert changes(1.01, 55) == changes(1.5, 49) == []
