from msgspec.structs import replace

from forearm.reporting.markdown import render_summary


def test_render_summary_tabulates_both_models(harden_results):
    lines = render_summary(harden_results).splitlines()
    header_index = lines.index("| Metric | Before | After |")
    assert lines[header_index + 2] == (
        "| Any-attack success rate | 90.0% (0–100%, n=40, 2 unscored) | 25.0% (0–100%, n=40, 2 unscored) |"
    )


def test_render_summary_escapes_markup(harden_results):
    summary = render_summary(replace(harden_results, gate_reasons=["<b>a</b>\n| [c]"]))
    assert r"- \<b\>a\</b\> \| \[c\]" in summary.splitlines()
