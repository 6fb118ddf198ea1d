"""Installs the committed project as users do, and runs the main job and `serve` from elsewhere.

Usage: python3 scripts/check_installs.py PYTHON:WAY...

WAY is wheel, git or clone (the README's own line), as in python3.12:wheel. Each gets a new
environment, with dependencies resolved afresh by pip.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE_DATA = """
from importlib.resources import files
import sys, tfexport.tools.diff.markup, tfexport.tools.inspection.markup
assert all((files("tfexport") / name).is_file() for name in sys.argv[1:])
"""


def run(*command: object, **options: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def install(python: str, way: str, home: Path) -> Path:
    """The environment's folder of programs."""
    run("git", "clone", "--quiet", ROOT, clone := home / "clone")
    if way == "clone":
        (line,) = (x for x in (clone / "README.md").read_text().splitlines() if "-m venv" in x)
        # The line ends in the main job, which `check` runs.
        run("sh", "-c", line.rpartition(" && ")[0].replace("python3", python, 1), cwd=clone)
        return clone / ".venv/bin"
    run(python, "-m", "venv", home / "env")
    pip, source = home / "env/bin/pip", f"git+file://{ROOT}"
    if way == "wheel":
        run(pip, "wheel", "--no-deps", "--wheel-dir", home, clone)
        (source,) = map(str, home.glob("*.whl"))
    run(pip, "install", "--no-compile", source)
    return pip.parent


def check(programs: Path, home: Path) -> None:
    tracked = run("git", "ls-files", cwd=ROOT / "tfexport").splitlines()
    run(programs / "python", "-c", PACKAGE_DATA, *tracked, cwd=home)
    # The command must not depend on the user's choice of backend.
    elsewhere = {"cwd": home, "env": os.environ | {"KERAS_BACKEND": "jax"}}
    run(programs / "python", "-m", "tfexport", "gpt2_base_en", "out/", **elsewhere)
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        port, rest_port = (str(one.getsockname()[1]) for one in (a, b))
    serve = [programs / "tfexport", "serve", "out/", "--port", port, "--rest-port", rest_port]
    with subprocess.Popen([*serve, "--json"], stdout=subprocess.PIPE, **elsewhere) as server:
        try:
            json.loads(server.stdout.readline())
            url = f"http://127.0.0.1:{rest_port}/v1/models/gpt2_base_en:predict"
            body = json.dumps({"signature_name": "tokenize", "instances": ["Hello, world"]})
            (row,) = json.load(urllib.request.urlopen(url, body.encode()))["predictions"]
        finally:
            server.terminate()
    if row["token_ids"] != [15496, 11, 995]:
        sys.exit(f"The server gave {row}")


def main(cases: list[str]) -> None:
    for case in cases or sys.exit(__doc__):
        python, _, way = case.rpartition(":")
        with tempfile.TemporaryDirectory() as home:
            check(programs := install(python, way, Path(home)), Path(home))
            print(f"{run(programs / 'python', '--version').strip()}, {way}: passed", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
