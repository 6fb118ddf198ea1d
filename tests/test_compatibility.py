"""An export of each released format must open for ever. The archives are never made again."""

import json
import tarfile

import pytest

import tfexport
from tests.support import commands
from tfexport.contract.manifest import FORMAT_VERSION

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_an_old_export_opens_whole(tmp_path, version):
    with tarfile.open(commands.ROOT / f"tests/data/format_{version}.tar.xz") as archive:
        archive.extractall(out := tmp_path / 'it\'s "old" 旧', filter="data")
    assert "GPT2Backbone" in commands.succeed("show", out).stdout
    stored = json.loads((out / "1/assets.extra/reference/expected.json").read_text())
    with commands.serving(out) as server:
        report = tfexport.verify(out, server=server.grpc)
        assert report.manifest.format_version == version and len(report.manifest.signatures) == 16
        assert tfexport.Client(server.rest).tokenize(stored["texts"]) == stored["ids"]
    assert tfexport.Client(out).detokenize([stored["ids"][0]]) == stored["texts"][:1]
