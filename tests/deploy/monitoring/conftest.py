import shutil
import subprocess

import pytest


@pytest.fixture(scope="session")
def promtool():
    if not (shutil.which("promtool") and shutil.which("prometheus")):
        pytest.skip("needs prometheus and promtool")

    def run(*arguments, stdin=None):
        result = subprocess.run(
            ["promtool", *map(str, arguments)], input=stdin, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr

    return run
