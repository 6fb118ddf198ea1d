import pickle
import re
import selectors
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
import trustme

import tfexport
from tests.support import commands, texts
from tfexport.client.address import parse_address


@pytest.fixture(params=["grpc", "rest"])
def address(request, server):
    return getattr(server, request.param)


@pytest.mark.slow
def test_every_method_is_the_same_over_each_transport(address, tiny_client):
    client = tfexport.Client(address)
    rows = ["", "a\x00", "Hello <|endoftext|>", *texts.tricky(70)]
    ids = [[1], *(row[:-1] or [1] for row in tiny_client.tokenize(rows))]
    assert client.info() == tiny_client.info()
    assert client.signatures() == tiny_client.signatures()
    for name in ("serving_default", "tokenize", "offsets", "preprocess", "align"):
        assert getattr(client, name)(rows) == getattr(tiny_client, name)(rows)
        assert getattr(client, name)([""]) == getattr(tiny_client, name)([""])
        assert getattr(client, name)([]) == []
    for name in ("detokenize", "detokenize_bytes", "pieces"):
        assert getattr(client, name)([[], *ids]) == getattr(tiny_client, name)([[], *ids])
    for name, given in (("generate", rows), ("generate_ids", ids)):
        options = {"max_new_tokens": 3, "temperature": 0.7, "seed": range(len(given))}
        assert getattr(client, name)(given, **options) == getattr(tiny_client, name)(
            given, **options
        )
    for name, given in (("score", rows[:5]), ("score_ids", ids[:5])):
        for got, wanted in zip(
            getattr(client, name)(given), getattr(tiny_client, name)(given), strict=True
        ):
            assert (got.token_ids, got.scored_from) == (wanted.token_ids, wanted.scored_from)
            assert got.logprobs == pytest.approx(wanted.logprobs, abs=1e-5)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_call_to_this_machine_passes_the_proxy_by(address, host, monkeypatch):
    (closed,) = commands.free_ports(1)
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{closed}")
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    assert tfexport.Client(address.replace("127.0.0.1", host), retries=0).tokenize([""]) == [[]]


def test_errors_name_the_row_or_the_cause(address):
    with pytest.raises(tfexport.RowError) as failure:
        tfexport.Client(address).tokenize(["a"] * 40 + ["\ud800"])
    error = pickle.loads(pickle.dumps(failure.value))
    assert (error.row, error.code) == (40, "invalid_utf8") and str(error).startswith("Row 40")
    with pytest.raises(tfexport.RowError, match="temperature"):
        tfexport.Client(address).generate(["a"], temperature=float("nan"))
    with pytest.raises(tfexport.InputError, match="no signature tokenize_plain"):
        tfexport.Client(address).tokenize_plain(["a"])
    assert tfexport.Client(f"{address}/versions/1").tokenize([""]) == [[]]
    with pytest.raises(tfexport.ServerError, match="NOT_FOUND"):
        tfexport.Client(f"{address}/versions/9").tokenize(["a"])


def test_a_reply_over_4_mib(embedded):
    (row, *_) = tfexport.Client(embedded.grpc).pieces([[600] * 20_000] * 32)
    assert row == ["<|endoftext|>"] * 20_000


@pytest.mark.parametrize("scheme", ["grpc", "http"])
def test_no_server(scheme):
    with (
        socket.socket() as reserved,
        pytest.raises(tfexport.ServerError, match="Check that the server runs"),
    ):
        reserved.bind(("127.0.0.1", 0))
        tfexport.Client(f"{scheme}://127.0.0.1:{reserved.getsockname()[1]}/m", retries=1).tokenize(
            ["a"]
        )


def test_rest_does_not_import_tensorflow(embedded):
    script = (
        "import sys, tfexport; client = tfexport.Client(sys.argv[1]); client.info()\n"
        "print(len(client.generate(['a'])), 'tensorflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, embedded.rest]) == b"1 False\n"


@pytest.mark.parametrize("scheme", ["grpcs", "https"])
def test_mutual_tls(embedded, tiny_client, tmp_path, scheme):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2" if scheme == "grpcs" else "http/1.1"])
    files, own = (
        {name: tmp_path / name for name in ("ca_cert", "client_cert", "client_key")},
        authority.issue_cert("client"),
    )
    for file, pem in zip(
        files.values(),
        (authority.cert_pem, own.cert_chain_pems[0], own.private_key_pem),
        strict=True,
    ):
        pem.write_to_path(file)

    class Terminator(socketserver.BaseRequestHandler):
        def handle(self):
            port = embedded.port if scheme == "grpcs" else embedded.rest_port
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as inner:
                outer, selector = (
                    context.wrap_socket(self.request, server_side=True),
                    selectors.DefaultSelector(),
                )
                selector.register(outer, selectors.EVENT_READ, inner)
                selector.register(inner, selectors.EVENT_READ, outer)
                while data := (key := selector.select()[0][0]).fileobj.recv(2**16):
                    key.data.sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Terminator) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        address = f"{scheme}://127.0.0.1:{proxy.server_address[1]}/tiny"
        with tfexport.Client(address, **files) as client:
            assert client.tokenize(["Hello"]) == tiny_client.tokenize(["Hello"])
        with pytest.raises(tfexport.ServerError, match=r"(?i)certificate"):
            tfexport.Client(address, retries=0).tokenize(["Hello"])
        proxy.shutdown()


@pytest.mark.parametrize(
    ("method", "rows", "options", "message"),
    [
        ("tokenize", "Hello", {}, "Give a list of texts"),
        ("tokenize", ["a", None], {}, "Row 1 is NoneType"),
        ("detokenize", [1, 2], {}, "Give a list of ids for each row"),
        ("detokenize", [[1], [2**32 + 1]], {}, "Row 1 has an id"),
        ("detokenize", [[1.5]], {}, "Row 0 has an id"),
        ("generate", ["a"], {"top_k": 1.5}, "top_k must be a whole number"),
        ("generate", ["a"], {"stop": ["x", "y"]}, "one for each of 1 rows"),
        ("generate", ["a"], {"max_tokens": 3}, "no option max_tokens"),
        ("chat", ["a"], {}, "no chat template"),
    ],
)
def test_bad_arguments(tiny_client, method, rows, options, message):
    with pytest.raises(tfexport.InputError, match=message):
        getattr(tiny_client, method)(rows, **options)


def test_addresses():
    address = parse_address("grpc://[::1]/m/versions/3")
    assert (address.endpoint, address.name, address.version) == ("[::1]:8500", "m", 3)
    assert parse_address("https://host:1/v1/models/m/labels/stable").label == "stable"
    for text in ("ftp://host:1/m", "grpc://host:1", "grpc://host:x/m", "http://host/m/versions/x"):
        with pytest.raises(tfexport.InputError, match="is not an address"):
            tfexport.Client(text)
    for text in ("localhost:8500", "127.0.0.1:8501/v1/models/m", "[::1]:8500/m"):
        with pytest.raises(tfexport.InputError, match=re.escape(f"no scheme. Write grpc://{text}")):
            tfexport.Client(text)


def test_a_folder_may_be_named_like_an_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run:2").mkdir()
    with pytest.raises(tfexport.InputError, match="holds no numbered version"):
        tfexport.Client("run:2")
