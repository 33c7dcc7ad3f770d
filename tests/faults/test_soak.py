from load_tests import soak


def test_short_soak_loses_no_stream_and_leaks_nothing(tiny_llama, capsys):
    assert soak.main(["--model", str(tiny_llama), "--faults", "15", "--seed", "1", "--tokens", "200"]) == 0
    report = capsys.readouterr().out
    assert all(action in report for action in ("crash: swap", "hang: swap", "replace standby")), report
