from forearm.cli import terminal
from forearm.core.progress import track_progress


def test_progress_log_has_no_time_estimate_for_the_first_steps(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "LOG_INTERVAL_SECONDS", -1)
    with terminal.report_to_terminal(), track_progress("Attacking", 100) as advance:
        advance(1)
        advance(49)
    first_line, second_line = capsys.readouterr().err.splitlines()
    assert first_line == "Attacking: 1 of 100"
    assert second_line.startswith("Attacking: 50 of 100, about ")
