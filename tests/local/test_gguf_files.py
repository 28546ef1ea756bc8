"""How GGUF files are named, found and identified, and what a bad one gives."""

import hashlib
import importlib
import io
import json
import random
import shutil
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from gguf import GGMLQuantizationType as BlockType

from continuum import BackendError, InvalidRequest, Session
from continuum.backends import LocalBackend
from continuum.backends.local.loading import find_source, hashing, progress
from continuum.backends.local.loading.gguf import header
from continuum.backends.standalone import FactsInMemory, portable_name
from continuum.reporting.analysis import analyze
from tests.support.gguf import write_gguf
from tests.support.sessions import (
    EXACT,
    cold,
    local_session,
    python,
    registry,
    same_bits,
    tokens,
    user,
)


@pytest.fixture(scope="module")
def file(dense, tmp_path_factory):
    return write_gguf(dense, tmp_path_factory.mktemp("gguf") / "m.gguf")


def test_a_chat_has_the_folders_prompt_and_reply(file, dense):
    ours, theirs = (cold(user("Héllo, 123!"), model, **EXACT) for model in (f"hf:{file}", dense))
    assert same_bits(ours, theirs)


def test_a_split_model_is_read_from_any_of_its_parts(file, dense, tmp_path):
    write_gguf(dense, tmp_path / "m.gguf", tensors_per_part=8)
    second, expected = tmp_path / "m-00002-of-00003.gguf", cold(tokens(9), f"hf:{file}", **EXACT)
    assert same_bits(cold(tokens(9), f"hf:{second}", **EXACT), expected)
    assert same_bits(cold(tokens(9), f"hf:{tmp_path}", **EXACT), expected)

    second.rename(tmp_path / "alone.gguf")
    with pytest.raises(InvalidRequest, match=f"{second.name} is missing"):
        find_source(f"{tmp_path}/m-00001-of-00003.gguf")
    with pytest.raises(InvalidRequest, match="they must keep their names"):
        find_source(f"{tmp_path}/alone.gguf").config()


LISTING = [
    *("m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q2_K_XL.gguf", "m.q8_0.gguf"),
    *("m-BF16.gguf", "mmproj-F16.gguf", "a-Q5_0.gguf", "b-Q5_0.gguf", "README.md"),
    *("Q6_K/m-00001-of-00002.gguf", "Q6_K/m-00002-of-00002.gguf"),
]


@pytest.fixture
def many(tmp_path):
    (tmp_path / "many" / "Q6_K").mkdir(parents=True)
    for name in LISTING:
        (tmp_path / "many" / name).write_bytes(b"GGUF" + name.encode())
    return tmp_path / "many"


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        *(("Q4_K_M", 0), ("q4_k_s", 1), ("UD-Q4_K_M", 2), ("Q2_K_XL", 3), ("Q8_0", 4)),
        *(("a-Q5_0.gguf", 7), ("Q6_K", 10)),
    ],
)
def test_a_tag_picks_the_one_file_of_that_quantisation(many, tag, expected):
    assert find_source(f"{many}:{tag}").path == many / LISTING[expected]


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        (":Q4_K", r"no GGUF file for 'Q4_K'.* m-Q4_K_M\.gguf"),
        (":F16", "no GGUF file for 'F16'"),
        (":Q5_0", r"more than one GGUF file for 'Q5_0'.* a-Q5_0\.gguf, b-Q5_0\.gguf$"),
        ("", "more than one GGUF file"),
        ("/absent.gguf", "there is no file"),
    ],
)
def test_a_name_that_picks_no_single_file_lists_what_there_is(many, suffix, message):
    with pytest.raises(InvalidRequest, match=message):
        find_source(f"{many}{suffix}")


def test_a_replica_in_another_folder_finds_the_same_file(many, monkeypatch):
    monkeypatch.chdir(many.parent)
    names = [portable_name(name) for name in ("many/m.q8_0.gguf", "many:Q8_0")]
    monkeypatch.chdir(many)
    assert {find_source(name).path for name in names} == {many / "m.q8_0.gguf"}


@pytest.fixture
def hub(many, tmp_path, monkeypatch):
    """Serves `many` as org/repo on loopback, and lists the files that were fetched."""
    fetched, commit = [], "c" * 40

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.partition("?")[0]
            if "/org/repo/" not in path:
                return self.send_error(404)
            if "/tree/" in path:
                entries = [{"type": "file", "path": n, "size": 1, "oid": commit} for n in LISTING]
                body = json.dumps(entries).encode()
            elif (asked := many / path.split("/", 5)[5]).is_file():
                body = asked.read_bytes()
                fetched.extend([asked.name] * (self.command == "GET"))
            else:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return self.wfile.write(body if self.command == "GET" else b"")

        def do_GET(self):
            self.do_HEAD()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield fetched
        server.shutdown()


def test_the_hub_gives_only_the_tagged_files_and_only_once(hub):
    with pytest.raises(InvalidRequest, match="has not been downloaded"):
        find_source("org/repo:Q6_K", offline=True)
    paths = find_source("org/repo:Q6_K").files()
    assert [path.read_bytes()[4:].decode() for path in paths] == LISTING[-2:]
    for name in ("org/repo:q6_k", f"org/repo/{LISTING[-2]}", f"org/repo@{'c' * 40}:Q6_K"):
        assert find_source(name, offline=True).files() == paths
    assert hub == [path.name for path in paths]

    paths[1].unlink()  # as after a download that broke off
    assert find_source("org/repo:Q6_K").files() == paths
    assert paths[1].exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/repo:Q3_K", r"no GGUF file for 'Q3_K'.*m-Q4_K_M"),
        ("org/absent:Q8_0", "the Hugging Face hub did not give it"),
    ],
)
def test_a_hub_name_without_one_file_downloads_no_weights(hub, name, message):
    with pytest.raises(InvalidRequest, match=message):
        find_source(name)
    assert not hub


def test_identity_goes_by_content_alone(file, tmp_path):
    session, copy = local_session(), Path(shutil.copy(file, tmp_path / "renamed"))
    assert session.identify(f"hf:{copy}") == session.identify(f"hf:{file}")
    copy.write_bytes(file.read_bytes()[:-40] + b"\1" * 40)
    assert session.identify(f"hf:{copy}") != session.identify(f"hf:{file}")


def test_a_stored_reply_needs_no_header_no_hash_and_no_torch(file, tmp_path):
    with Session.open(tmp_path / "s.db", backends=registry(hf=LocalBackend(kv="f16"))) as session:
        reply = session.generate("Hi", model=f"hf:{file}", max_tokens=4)
    program = """
        import sys
        from continuum import BackendRegistry, Session
        from continuum.backends import LocalBackend
        from continuum.backends.local.loading import hashing
        del hashing._hash
        (backends := BackendRegistry()).register("hf", LocalBackend(kv="f16"))
        with Session.open(sys.argv[1], backends=backends) as session:
            reply = session.generate("Hi", model=sys.argv[2], max_tokens=4)
        print(reply.tokens, reply.step.served_by, {"torch", "gguf", "numpy"} & set(sys.modules))
    """
    assert python(program, tmp_path / "s.db", f"hf:{file}") == f"{reply.tokens} memo set()\n"


def test_the_header_is_parsed_once(hybrid, tmp_path, monkeypatch):
    path, reads, read = write_gguf(hybrid, tmp_path / "m.gguf"), [], header._read_file
    monkeypatch.setattr(header, "_read_file", lambda path: reads.append(path) or read(path))
    local_session().chat(user("Hi"), model=f"hf:{path}", max_tokens=2)
    assert reads == [path]


@pytest.fixture
def all_are_large(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "LARGE_BYTES", 0)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.mark.usefixtures("all_are_large")
def test_a_large_file_is_hashed_once_without_a_store_too(file, tmp_path, monkeypatch):
    copy, hashed, hash_file = Path(shutil.copy(file, tmp_path)), [], hashing._hash
    monkeypatch.setattr(hashing, "_hash", lambda *a: hashed.append(a) or hash_file(*a))

    def fingerprint():
        return find_source(str(copy)).identify(FactsInMemory()).fingerprint

    first = fingerprint()
    assert (fingerprint(), len(hashed)) == (first, 1)
    [note] = (path for path in (tmp_path / "assets").rglob("*") if path.is_file())
    note.write_text("0" + note.read_text())
    assert (fingerprint(), len(hashed)) == (first, 2)
    copy.write_bytes(file.read_bytes()[:-40] + b"\1" * 40)
    assert fingerprint() != first


@pytest.mark.usefixtures("all_are_large")
@pytest.mark.parametrize("is_terminal", [True, False])
def test_hashing_and_loading_show_progress_only_on_a_terminal(file, monkeypatch, is_terminal):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    monkeypatch.setattr("sys.stderr", screen)
    bars = importlib.import_module("huggingface_hub.utils.tqdm")
    monkeypatch.setattr(bars, "are_progress_bars_disabled", lambda name: False)
    local_session().generate(tokens(3), model=f"hf:{file}", max_tokens=1)
    shown = screen.getvalue()
    assert ("Hashing m.gguf" in shown, "Loading the weights" in shown) == (is_terminal,) * 2
    assert not shown.rstrip("\r").rpartition("\r")[2].strip()  # no bar is left


def test_analyze_counts_a_files_tokens_exactly(file, dense):
    log = [(user(f"Question {n}"), {}) for n in range(3)]
    ours, theirs = (analyze(log, model) for model in (f"hf:{file}", dense))
    assert not ours.estimated
    assert (ours.total_tokens, ours.by_memory) == (theirs.total_tokens, theirs.by_memory)


def run(path):
    return local_session().chat(user("Hi"), model=f"hf:{path}", max_tokens=1)


def patched(data, after, code, value, skip=0):
    at = data.index(after) + len(after) + skip
    return data[:at] + struct.pack(f"<{code}", value) + data[at + struct.calcsize(code) :]


EMBEDDING = b"token_embd.weight"
DAMAGE = {
    "is not a GGUF file": lambda data: b"",
    "is not a GGUF file, nor": lambda data: b"<html>Not found</html>",
    "pointer of Git LFS": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "its header breaks off": lambda data: data[:1000],
    r"is cut short: it has [\d,]+ bytes of": lambda data: data[:-100],
    "is of version 1": lambda data: patched(data, b"GGUF", "I", 1),
    "is big-endian": lambda data: patched(data, b"GGUF", "I", 3 << 24),
    "claims .* tensors": lambda data: patched(data, b"GGUF", "Q", 2**60, skip=4),
    "claims .* keys": lambda data: patched(data, b"GGUF", "Q", 2**60, skip=12),
    "claims .* items": lambda data: patched(data, b"ggml.tokens", "Q", 2**40, skip=8),
    "breaks off at byte": lambda data: patched(data, b"GGUF", "Q", 2**63, skip=20),
    "a value of type 77": lambda data: patched(data, b"ggml.tokens", "I", 77),
    "claims 9 dimensions": lambda data: patched(data, EMBEDDING, "I", 9),
    "out of place": lambda data: patched(data, EMBEDDING, "Q", 2**62, skip=4),
    "has the shape": lambda data: patched(data, EMBEDDING, "I", BlockType.Q4_K, skip=20),
    "in type 999": lambda data: patched(data, EMBEDDING, "I", 999, skip=20),
    "in I32, which the gguf": lambda data: patched(data, EMBEDDING, "I", BlockType.I32, skip=20),
    "is out of place": lambda data: patched(data, b"0.ffn_up.weight", "I", BlockType.F16, skip=20),
    "'blk.#.ffn_up.weight', which": lambda data: data.replace(b"1.ffn_up", b"#.ffn_up"),
    "listed twice": lambda data: data.replace(b"blk.1.attn_q", b"blk.0.attn_q"),
    "lacks the tensor blk.1.attn_q": lambda data: data.replace(b"blk.1.attn_q", b"blk.1.attn_x"),
    "'blk.1.ffn_xx.weight', which is no part": lambda data: data.replace(b"1.ffn_up", b"1.ffn_xx"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_refused_with_its_name_and_its_fault(file, tmp_path, message):
    (tmp_path / "bad.gguf").write_bytes(DAMAGE[message](file.read_bytes()))
    with pytest.raises(InvalidRequest, match=rf"bad\.gguf .*{message}"):
        run(tmp_path / "bad.gguf")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", "rwkv7", "architecture 'rwkv7'; those supported .* llama"),
        ("general.architecture", None, "names no architecture"),
        ("general.type", "adapter", "of the type 'adapter'"),
        ("llama.block_count", 2**30, "block_count, which must be from 1 to"),
        ("llama.block_count", 1, "the tensor .*blk.1"),
        ("llama.attention.head_count", 0, "head_count, which must be from 1 to"),
        ("llama.attention.head_count_kv", 3, "where its metadata imply"),
        ("llama.attention.key_length", 2**20, "where its metadata imply"),
        ("llama.feed_forward_length", 7, "has the shape"),
        ("llama.embedding_length", "wide", "must be of type int"),
        ("llama.context_length", None, "lacks llama.context_length"),
        ("llama.rope.freq_base", float("nan"), "has nan for"),
        ("llama.rope.scaling.type", "longrope", "RoPE scaling 'longrope'"),
        ("llama.attention.layer_norm_rms_epsilon", -1.0, "for its norms' epsilon"),
        ("llama.expert_count", 8, "with experts"),
        ("tokenizer.chat_template", None, "no chat template in Jinja.*chat_template="),
    ],
)
def test_metadata_that_are_wrong_or_unsupported_are_named(dense, tmp_path, key, value, message):
    with pytest.raises(InvalidRequest, match=message):
        run(write_gguf(dense, tmp_path / "m.gguf", metadata={key: value}))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count", [10, pytest.param(500, marks=pytest.mark.soak)])
@pytest.mark.parametrize("family", ["llama", "qwen3_next", "qwen3_5"])
def test_a_flipped_bit_in_the_header_gives_a_reply_or_a_clear_error(
    seeded, tmp_path, family, count
):
    path, generator, outcomes = (
        write_gguf(seeded(family), tmp_path / "m.gguf"),
        random.Random(0),
        [],
    )
    data = np.fromfile(path, np.uint8)
    end = min(info.offset for info in header.read_header([path]).tensors.values())
    for _ in range(count):
        damaged = data.copy()
        damaged[generator.randrange(end)] ^= 1 << generator.randrange(8)
        damaged.tofile(path)
        try:
            outcomes.append(len(run(path).tokens))
        except InvalidRequest:
            outcomes.append(None)
        except BackendError as error:
            outcomes.append(str(error))
    assert None in outcomes
    assert {*outcomes} <= {
        None,
        0,
        1,
        "the model's logits are not finite; its weights may be damaged",
    }
