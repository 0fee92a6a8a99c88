import json

import pandas as pd

from hastings_cli.terminal import print_json, print_table


def test_a_narrow_terminal_cuts_nothing(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    print_table(pd.DataFrame({"mean": [1.25]}, ["a_long_name" * 5]))
    assert f"{'a_long_name' * 5}  1.250" in capsys.readouterr().out


def test_json_is_strict(capsys):
    print_json({"odds": [float("inf"), float("nan"), 0.1]})
    assert json.loads(capsys.readouterr().out) == {"odds": [None, None, 0.1]}
