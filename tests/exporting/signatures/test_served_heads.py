"""Exports of tiny token heads behind one server, beside their recordings."""

import pytest

import tfexport
from tests.support import bad_requests, commands, seeded, task_parity
from tests.support import task_cases as cases

pytestmark = pytest.mark.slow

SIGNATURES = {
    "BertForTokenClassification": ["tag", "tag_document"],
    "BertForQuestionAnswering": ["answer", "answer_document"],
    "BertForMaskedLM": ["fill_mask"],
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    home = tmp_path_factory.mktemp("heads")
    for name, signatures in SIGNATURES.items():
        source = seeded.write_folder(home / "sources" / name, cases.recorded()[name])
        report = tfexport.export(source, home / name, signatures=signatures)
        assert report.manifest.default_signature == signatures[0]
    with commands.serving(*(home / name for name in SIGNATURES)) as server:
        yield {ways["name"]: ways for ways in server.models}


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_recorded_answers(served, name):
    task_parity.check_served(served[name], cases.recorded()[name])


@pytest.mark.parametrize("name", list(SIGNATURES)[:2])
def test_bad_requests(served, name):
    with tfexport.Client(served[name]["grpc"]) as client:
        for signature in SIGNATURES[name]:
            bad_requests.check(client, signature)
