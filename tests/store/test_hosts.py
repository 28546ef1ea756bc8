"""What hosts share through PostgreSQL and a bucket or folder. Two sessions share nothing else."""

import json
import runpy
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from continuum import CacheMiss, ContinuumWarning, Graph, Session, StoreError
from continuum.scope import Scope
from continuum.store import schema
from continuum.store.db.statements import Change
from continuum.store.rows import budget
from continuum.store.store import Store
from continuum.store.tensors.bucket import Bucket
from tests.semantic.support import QUESTION, REWORDED, ask, opened
from tests.store import samples
from tests.support.services import postgres
from tests.support.sessions import ECHO, EXACT, ROOT, Echo, cold, python, same_bits, tokens, user
from tests.support.stores import changed, parameter, problems, segments, sql

OTHER_HOST = """
    import json, sys
    from continuum import Session
    from tests.support.sessions import tokens

    # It never closes its session, so the upload follows the end of its main thread.
    session = Session.open(sys.argv[1])
    steps = [session.generate(tokens(200), model=m, max_tokens=1).step for m in sys.argv[2:]]
    print(json.dumps([step.prefix_hit_len for step in steps]))
"""


@pytest.mark.soak
def test_one_process_reuses_a_prefix_that_another_computed_through_the_bucket(
    dense, hybrid, new_store, monkeypatch
):
    db, reads, read = new_store("bucket"), [], Bucket.read
    assert json.loads(python(OTHER_HOST, db, dense, hybrid)) == [0, 0]
    monkeypatch.setattr(Bucket, "read", lambda *given: reads.append(given) or read(*given))
    with Session.open(changed(db, blobs=None)) as session:  # the store knows its bucket
        for model in (dense, hybrid):
            warm = session.generate(prompt := [*tokens(200), 1, 2, 3], model=model, **EXACT)
            assert same_bits(warm, cold(prompt, model, **EXACT))
            assert warm.step.prefix_hit_len == 200
    assert len(reads) <= 3  # not one for each page


def test_a_segment_larger_than_a_part_goes_up_in_parts_and_comes_back_in_runs(seeded, new_store):
    db, model = new_store("bucket"), seeded("llama", head_dim=128, num_hidden_layers=8)
    with Session.open(db) as session:
        session.generate(tokens(600), model=model, max_tokens=1)
    assert sql(db, "SELECT size_bytes > 8 << 20 FROM segments") == [(True,)]
    with Session.open(db) as session:
        warm = session.generate(prompt := [*tokens(600), 1], model=model, **EXACT)
    assert same_bits(warm, cold(prompt, model, **EXACT)) and warm.step.prefix_hit_len == 600


def test_semantic_entries_and_their_forgetting_are_shared(new_store):
    db, echo = new_store("no blobs"), Echo()
    with opened(db, echo) as one, opened(db, echo) as other:
        ask(other, "something else entirely")
        first, second = ask(one, QUESTION), ask(other, REWORDED)
        assert (second.text, second.step.served_by) == (first.text, "semantic")
        assert not ask(other.using("tenant"), REWORDED).step.hit
        assert one.forget(first.step) == 1
        assert ask(other, REWORDED).step.served_by == "backend"


def test_identical_calls_of_many_threads_on_several_hosts_make_one_each(new_store):
    db, echo = new_store("no blobs"), Echo(lambda request: request.messages[0]["content"])
    hosts = [Session.open(db, backends=echo.backends, model=ECHO) for _ in range(3)]
    with ThreadPoolExecutor(12) as pool:
        texts = list(pool.map(lambda n: hosts[n % 3].chat(user(f"{n // 12}")).text, range(240)))
    assert (texts, len(echo.calls)) == ([f"{n // 12}" for n in range(240)], 20)
    for host in hosts:
        host.close()


def test_hosts_that_refresh_one_reply_at_once_agree_afterwards(new_store):
    db, echo = new_store("no blobs"), Echo()
    hosts = [Session.open(db, backends=echo.backends, model=ECHO) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for question in map(user, "abcde"):
            list(pool.map(lambda host, q=question: host.chat(q, cache="refresh"), hosts))
            assert len({host.chat(question, cache="only").text for host in hosts}) == 1
    for host in hosts:
        host.close()
    assert problems(db) == []


def test_a_reply_added_amid_its_replacement_is_replaced_too(new_store, monkeypatch):
    db, echo = new_store("no blobs"), Echo()
    with (
        Session.open(db, backends=echo.backends, model=ECHO) as one,
        Session.open(db, backends=echo.backends, model=ECHO) as other,
    ):
        keys = [bytes.fromhex(one.chat(user(text)).step.key) for text in "ab"]
        entries = [one.memo_table().get(key) for key in keys]
        one.forget(namespace="")
        waiting, apply = [user("a")], Change.apply

        def slip_in(change, connection, rows):
            if "reply" in rows[0] and waiting:
                assert other.chat(waiting.pop()).text == "a #3"
            apply(change, connection, rows)

        monkeypatch.setattr(Change, "apply", slip_in)
        one.memo_table().put_all(entries)
        assert (waiting, other.chat(user("a")).text) == ([], "a #1")


def test_a_new_reply_is_stored_while_another_host_has_the_turn_to_write(new_store):
    db, echo = new_store("no blobs"), Echo()
    with Session.open(db, backends=echo.backends, model=ECHO) as session, Store.open(db) as other:
        session.identify(ECHO)
        with other.writer.transaction():
            session.chat(user("Hi"))
            assert sql(db, "SELECT count(*) FROM replies") == [(1,)]


def test_a_lock_that_the_garbage_collector_releases_amid_a_query_is_freed(new_store):
    with Store.open(db := new_store("no blobs")) as one, Store.open(db) as other:
        ours, theirs = one.database.lock("call"), other.database.lock("call")
        assert (ours.try_acquire(), theirs.try_acquire()) == (True, False)
        with one.database.reader.driver() as driver, driver.lock:  # as within psycopg's `execute`
            ours.release()
        assert theirs.try_acquire()


def test_any_text_can_be_stored(db):
    odd, echo = "null \0, escape \1a and 😀", Echo()
    with opened(db, echo, namespace=odd) as session:
        first = ask(session, f"{QUESTION} {odd}")
    with opened(db, echo, namespace=odd) as session:
        again = [ask(session, f"{question} {odd}") for question in (QUESTION, REWORDED)]
        assert [(r.text, r.step.served_by) for r in again] == [
            (first.text, "memo"),
            (first.text, "semantic"),
        ]
        assert not ask(session.using(odd.replace("\0", "\1a")), f"{QUESTION} {odd}").step.hit
        assert (problems(db), session.forget(again[0].step.id)) == ([], 1)
        with opened(db, echo) as other:
            other.forget(namespace=odd)
        assert problems(db) == []


def test_the_running_total_of_sizes_is_what_the_rows_add_up_to(new_store):
    samples.write(db := new_store("folder"))
    g = Graph()
    g.output(g.recall("earlier", "parcel"))
    with samples.open_session(db, Echo()) as session:
        assert session.run(g)[0]  # which rewrites memories with their vectors
    sized = [t for t in schema.metadata.sorted_tables if "size_bytes" in t.c]
    with Store.open(db) as store, store.writer.reading() as connection:
        rows = sum(budget.table_bytes(connection, t) for t in sized if t is not schema.segments)
        assert budget.file_bytes(connection) == rows + 4 * 512
    with Store.open(db) as store:
        store.forget(Scope("namespace", "shop"))
        assert store.database.size_bytes() == 0


def test_a_database_that_went_back_to_a_backup_empties_the_memory_of_its_hosts(new_store):
    db, echo = new_store("no blobs"), Echo()
    with Session.open(db, backends=echo.backends, model=ECHO) as session:
        session.forget(namespace="nobody")
        session.chat(user("Hi"))
        sql(db, "DELETE FROM replies; DELETE FROM notices")
        with Session.open(db) as other:
            other.forget(namespace="")  # under a number that the first has heard before
        assert session.chat(user("Hi")).text == "Hi #2"


def test_stores_that_share_a_database_and_a_bucket_share_nothing(dense, new_store):
    one = new_store("bucket")
    other = changed(new_store("no blobs"), blobs=parameter(one, "blobs"))
    for db in (one, other):
        with Session.open(db) as session:
            assert not session.generate(tokens(40), model=dense, max_tokens=1).step.hit
    assert (problems(one, fix=True), problems(other), len(segments(one))) == ([], [], 2)


@pytest.mark.parametrize("kind", ["bucket", "folder"])
def test_a_blob_is_no_orphan_while_its_writer_lives(db):
    with Store.open(db) as writer, Store.open(db) as collector:
        with writer.blobs.writing("unfinished"):
            writer.blobs.write("unfinished", [b"tensors"])
            for store in (collector, writer):
                store.collect_orphans(wait=True)
            assert len(segments(db)) == 1
        collector.collect_orphans(wait=True)
        assert segments(db) == []


def test_with_no_place_for_tensors_replies_are_shared_and_one_can_be_named_later(
    dense, new_store, tmp_path
):
    db, reused = new_store("no blobs"), []
    for turn, blobs in enumerate([None, tmp_path / "typo", tmp_path / "blobs", None]):
        with Session.open(db, blobs=blobs, model=dense, max_tokens=1) as session:
            assert session.generate([1]).step.memo_hit == (turn > 0)
            if turn != 1:
                reused.append(session.generate(tokens(40 + turn)).step.prefix_hit_len)
    assert reused == [0, 0, 42]
    with pytest.raises(StoreError, match=r"its tensors are in .*/blobs, not in .*/elsewhere"):
        Session.open(db, blobs=tmp_path / "elsewhere")
    assert not (tmp_path / "elsewhere").exists()


def test_a_host_without_the_mount_drops_nothing_and_another_mount_point_serves(
    dense, new_store, tmp_path
):
    db, options = new_store("folder"), {"model": dense, "max_tokens": 1}
    with Session.open(db) as session:
        session.generate(tokens(40), **options)
    Path(parameter(db, "blobs")).rename(tmp_path / "mount")
    with pytest.warns(ContinuumWarning, match="not mounted"), Session.open(db) as session:
        assert session.generate(tokens(50), **options).step.prefix_hit_len == 0
    with Session.open(db, blobs=tmp_path / "mount") as session:
        assert session.generate(tokens(60), **options).step.prefix_hit_len == 40

    shutil.rmtree(tmp_path / "mount")
    with pytest.raises(StoreError, match="check --fix"):
        problems(db)
    assert (len(problems(db, fix=True)), problems(db)) == (2, [])


def test_a_role_that_may_only_read_can_replay(new_store):
    db, echo = new_store("no blobs"), Echo()
    with Session.open(db, backends=echo.backends, model=ECHO) as session:
        recorded = session.chat(user("Hi"))
    role = parameter(db, "schema")
    sql(db, f"CREATE ROLE {role} LOGIN PASSWORD 'x' IN ROLE pg_read_all_data")
    url = f"{postgres().url(user=role, password='x')}?schema={role}"
    with Session.open(url, model=ECHO, cache="only", readonly=True) as session:
        assert session.chat(user("Hi")) == recorded
        with pytest.raises(CacheMiss):
            session.chat(user("New"))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://tester:s3cr3t-wrong@{at}/postgres", "password authentication failed"),
        ("postgres://tester@{at}/postgres?password=s3cr3t-wrong", "password authentication"),
        ("{ours}-typo", 'database "postgres-typo" does not exist'),
        ("postgresql://tester:a@s3cr3t@{at}/postgres", "%40"),
        ("postgresql://tester:s3cr3t/a@{at}/postgres", "%2F"),
        ("postgresql://tester:s3cr3t?a@{at}/postgres", "%3F"),
        ("postgresql://tester:s3cr3t%zz@{at}/postgres", "cannot be parsed"),
        ("postgresql://tester:s3cr3t", "cannot be parsed"),
        ("postgresql:/tester:s3cr3t@{at}/postgres", "like postgresql://"),
        ("host=127.0.0.1 password=s3cr3t", "like postgresql://"),
        ("postgresql+asyncpg://tester:s3cr3t@{at}/postgres", "not postgresql.asyncpg://"),
        ("{ours}?colour=red", "its parameters are"),
        ("{ours}?sslmode=sometimes", "sslmode"),
        ("{ours}?schema=a%22b", "schema must be"),
        ("{ours}?timeout=soon", "timeout must be"),
        ("{ours}?blobs=s3://key:s3cr3t%40bucket/a", "AWS_"),
        ("{ours}?blobs=gs://bucket", "a folder or s3://"),
    ],
)
def test_a_wrong_address_is_refused_with_its_cause_and_without_its_password(
    url, cause, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("DEBUG")
    with pytest.raises(StoreError, match=cause) as raised:
        Session.open(url.format(at=f"127.0.0.1:{postgres().port}", ours=postgres().url()))
    error, said = raised.value, caplog.text
    while error:
        said, error = said + repr(error), error.__cause__ or error.__context__
    assert "s3cr3t" not in said and not list(tmp_path.iterdir())


def test_a_memo_hit_imports_neither_torch_nor_the_buckets_sdk(new_store):
    with Session.open(db := new_store("bucket"), backends=Echo().backends) as session:
        session.chat(user("Hi"), model=ECHO)
    code = """
        import sys
        from continuum import Session
        with Session.open(sys.argv[1], cache="only") as session:
            reply = session.chat([{"role": "user", "content": "Hi"}], model="fn:echo")
        print(reply.text, {"torch", "boto3"} & set(sys.modules))
    """
    assert python(code, changed(db, blobs=None)) == "Hi #1 set()\n"


@pytest.mark.soak
def test_the_examples(dense, new_store, tmp_path, monkeypatch, capfd):
    def example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capfd.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MODEL", dense)
    printed = example("shared_store", new_store("bucket"))
    assert [line.split()[2] for line in printed.splitlines()] == [
        "backend",
        "memo",
        "prefix_kv",
        "backend",
    ]
    assert example("export_import").splitlines()[-1].startswith("prefix_kv")
