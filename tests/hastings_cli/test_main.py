"""The installed command, in a process of its own."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

COMMAND = shutil.which("hastings", path=sysconfig.get_path("scripts"))


def run(*arguments, cwd, **environment):
    return subprocess.run(
        [COMMAND, *arguments], cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("arguments", [["--help"], ["fit", "--help"]])
def test_help_imports_nothing_heavy(tmp_path, arguments):
    done = run(*arguments, cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "Usage" in done.stdout
    assert "typer" in imported
    assert not imported & {"pymc", "numpy", "pandas"}


@pytest.mark.slow
def test_a_users_own_validation_module_and_an_ascii_terminal(tmp_path):
    (tmp_path / "validation.py").write_text("raise SystemExit('the wrong module')")
    done = run("proportion", "2", "10", "--seed", "1", cwd=tmp_path, PYTHONIOENCODING="ascii")
    assert (done.returncode, done.stderr) == (0, "")
    assert "Against the exact answer: pass" in done.stdout


@pytest.mark.slow
def test_a_fit_leaves_out_the_slow_imports(tmp_path):
    (tmp_path / "t.csv").write_text("y,x\n0,1\n1,2\n0,3\n1,5\n1,1\n")
    script = (
        "import sys\nfrom hastings_cli.main import app\n"
        "app(['fit', 't.csv', 'y ~ x', '--seed', '1'], standalone_mode=False)\n"
        "print('loaded:', sorted({'arviz_base', 'matplotlib', 'scipy.stats'} & set(sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert "Log evidence" in output
    assert output.endswith("loaded: []\n")
