import errno
import stat
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr

import custom_steps as cs

RESULT = xr.DataTree.from_dict({"posterior": xr.Dataset({"x": ("draw", np.arange(5.0))})})

# A limit on the size of files fails a write as a full disk does.
FULL_DISK_SCRIPT = """
import gc, resource, sys
import numpy as np, xarray as xr
from custom_steps.storage import save

result = xr.DataTree.from_dict({"posterior": xr.Dataset({"x": ("draw", np.ones(100_000))})})
for size in (0, 2000, 400_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, -1))
    try:
        save(result, sys.argv[1])
    except OSError as error:
        print(error.errno, error.filename)
    gc.collect()
print(result["posterior"]["x"].sum().item())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_failed_write_raises_oserror_and_preserves_the_existing_file(tmp_path):
    path = tmp_path / "run.nc"
    path.write_text("earlier")
    run = subprocess.run(
        [sys.executable, "-c", FULL_DISK_SCRIPT, path], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.splitlines() == [f"{errno.EFBIG} {path}"] * 3 + ["100000.0"]
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_overwriting_preserves_permissions(tmp_path, mode):
    path, reference = tmp_path / "run.nc", tmp_path / "plain"
    cs.save(RESULT, path)
    reference.touch()
    assert path.stat().st_mode == reference.stat().st_mode
    path.chmod(mode)
    cs.save(RESULT, path)
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert cs.load(path)["posterior"].equals(RESULT["posterior"])


def test_attributes_round_trip_and_the_result_is_unchanged(tmp_path):
    attrs = {"flag": True, "none": None, "dict": {"a": [1, None]}, "text": "null", "seed": 2**100}
    attrs |= {"empty": [], "one": ["a"], "two": ["a", "b"], "numbers": [1, 2.5], "count": 3}
    result = RESULT.copy()
    paths = ["/", "posterior", "posterior/x"]
    for path in paths:
        result[path].attrs.update(attrs, numpy=np.False_)
    cs.save(result, tmp_path / "run.nc")
    for tree in (result, cs.load(tmp_path / "run.nc")):
        for path in paths:
            actual = {k: v for k, v in tree[path].attrs.items() if k != "hastings_format_version"}
            assert actual == attrs | {"numpy": False}
            assert actual["flag"] is True
    result.attrs["function"] = print
    with pytest.raises(TypeError, match="attribute 'function'"):
        cs.save(result, tmp_path / "run.nc")
