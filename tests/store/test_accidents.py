"""What befalls a store's files costs no reply that can be saved, and never goes unnoticed."""

import os
import random
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path

import pytest

from continuum import CacheMiss, ContinuumWarning, Session, StoreError
from continuum.store.db import opening
from tests.support.commands import continuum
from tests.support.conversations import talker, words
from tests.support.processes import exit_codes, start
from tests.support.sessions import ECHO, python, tokens, user
from tests.support.stores import problems, sql

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def db(tmp_path):
    (tmp_path / "folder").mkdir()
    return tmp_path / "folder" / "s.db"


def opened(db):
    return Session.open(db, backends=talker(200).backends, model=ECHO)


def ask(session, numbers):
    return [session.chat(user(words(number, 300))) for number in numbers]


def num_stored(db, numbers):
    count = 0
    with Session.open(db, cache="only", readonly=True, model=ECHO) as session:
        for number in numbers:
            with suppress(CacheMiss):
                assert ask(session, [number])[0].text == words(words(number, 300), 200)
                count += 1
    return count


def grep(folder):
    for path in folder.rglob("*"):
        with suppress(OSError):
            path.read_bytes()


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    with opened(path := tmp_path_factory.mktemp("full") / "s.db") as session:
        ask(session, range(300))
    return path


# The process reads its own files

VISIT = (
    "import sqlite3, sys; sqlite3.connect(sys.argv[1]).execute('SELECT * FROM facts').fetchall()"
)


def test_a_process_that_reads_its_own_files_loses_no_reply(db):
    def work():
        session = opened(db)
        for first in range(0, 300, 100):
            ask(session, range(first, first + 50))
            grep(db.parent)
            subprocess.run([sys.executable, "-c", VISIT, db], check=True)
            python("import sys, continuum; continuum.Session.open(sys.argv[1]).close()", db)
            ask(session, range(first + 50, first + 100))
        os._exit(0)

    assert exit_codes([start(work)]) == [0]
    assert (num_stored(db, range(300)), problems(db)) == (300, [])


def test_writers_stay_apart_while_their_files_are_being_read(db):
    def work(first):
        def keep_reading():
            while True:
                grep(db.parent)

        with opened(db) as session:
            threading.Thread(target=keep_reading, daemon=True).start()
            ask(session, range(first, first + 30))

    opened(db).close()
    assert exit_codes([start(work, first) for first in (0, 30, 60)]) == [0] * 3
    assert (num_stored(db, range(90)), problems(db)) == (90, [])


@pytest.mark.parametrize("name", ["s.db.tensors/notices.stamp", "s.db-shm"])
def test_cutting_a_file_that_coordinates_processes_kills_none(db, name):
    def work():
        with opened(db) as session, opened(db) as other:
            ask(session, range(5))
            subprocess.run(["truncate", "--size=0", db.parent / name], check=True)
            assert all(reply.step.memo_hit for reply in ask(other, range(5)))
            session.forget(ask(session, range(10))[0].step)
            assert not ask(other, [0])[0].step.memo_hit

    assert exit_codes([start(work)]) == [0]
    assert (num_stored(db, range(10)), problems(db)) == (10, [])


# The files are deleted or replaced


def remove(*suffixes):
    return lambda db, other: [Path(f"{db}{suffix}").unlink() for suffix in suffixes]


ACCIDENTS = {
    "the file deleted": (remove(""), "was deleted", ()),
    "all files deleted": (remove("", "-wal", "-shm"), "was deleted", ()),
    "the folder deleted": (lambda db, other: shutil.rmtree(db.parent), "was deleted", ()),
    "the log deleted": (remove("-wal", "-shm"), "lost its log", range(300, 305)),
    "moved over": (lambda db, other: other.replace(db), "was replaced", range(300)),
    "copied over": (lambda db, other: shutil.copy(other, db), "was overwritten", range(300)),
}


@pytest.mark.parametrize("accident", ACCIDENTS)
def test_a_store_deleted_or_replaced_while_open_warns_and_keeps_later_replies(
    db, full, tmp_path, accident
):
    befall, cause, kept = ACCIDENTS[accident]
    with opened(db) as session, opened(db) as second:
        ask(session, range(300, 305))
        session.save_cache_metadata(db)  # so that no history is written behind the test's back
        befall(db, Path(shutil.copy(full, tmp_path)))
        with pytest.warns(ContinuumWarning, match=f"s.db {cause} while open") as heard:
            ask(session, range(305, 310))
        assert len(heard) == 1
        with pytest.warns(ContinuumWarning, match="was replaced while open"):
            ask(second, range(310, 315))
        assert num_stored(db, range(305, 315)) == 10
    assert (num_stored(db, kept), problems(db)) == (len(kept), [])
    assert sql(db, "SELECT count(*) FROM replies") == [(len(kept) + 10,)]


def test_a_store_renamed_while_open_keeps_what_it_had(db):
    with opened(db) as session:
        ask(session, range(5))
        db.rename(moved := db.with_name("moved.db"))
        with pytest.warns(ContinuumWarning, match="was deleted"):
            ask(session, range(5, 10))
    assert (num_stored(moved, range(5)), num_stored(db, range(5, 10))) == (5, 5)


def test_another_programs_file_in_its_place_is_not_written_to(db, tmp_path):
    sql(theirs := tmp_path / "theirs.db", "CREATE TABLE orders (id)")
    content = theirs.read_bytes()
    with opened(db) as session:
        ask(session, [0])
        theirs.replace(db)
        with pytest.warns(ContinuumWarning, match="another program.*without being stored"):
            assert len(ask(session, range(1, 5))) == 4
    assert db.read_bytes() == content


def test_closing_does_not_bring_a_deleted_folder_back(db):
    with opened(db) as session:
        ask(session, [0, 0])
        shutil.rmtree(db.parent)
    assert not db.parent.exists()


def test_a_replacement_cut_short_is_finished_at_the_next_opening(db, full):
    def die_amid():
        opening._finish_replacing = lambda path: os._exit(9)
        with opening.drafting(db) as draft:
            opening.put_in_place(Path(shutil.copy(full, draft)), db)

    opened(db).close()
    assert exit_codes([start(die_amid)]) == [9] and not db.exists()
    opened(db).close()
    assert num_stored(db, range(300)) == 300


# The file is damaged


@pytest.mark.parametrize("cut_bytes", [1, 2000, 2048])
def test_a_file_cut_short_names_its_remedy_which_saves_the_rest(db, full, cut_bytes):
    db.write_bytes(damaged := full.read_bytes()[:-cut_bytes])
    if cut_bytes == 2048:
        with pytest.raises(StoreError, match=r"s\.db is damaged.*continuum check --fix"):
            opened(db)
        assert "--fix" in continuum("check", db, code=1).stdout and db.read_bytes() == damaged
    continuum("check", "--fix", db)
    assert num_stored(db, range(300)) >= 297 and problems(db) == []
    if cut_bytes == 2048:
        assert [file.read_bytes() for file in db.parent.glob("s.db.damaged-*")] == [damaged]


def test_with_its_header_and_schema_gone_every_reply_is_saved_also_from_the_log(db, full):
    def work():
        ask(opened(db), range(300, 320))
        os._exit(0)

    shutil.copy(full, db)
    assert exit_codes([start(work)]) == [0]
    with db.open("r+b") as file:
        file.write(bytes(4096))
    log = Path(f"{db}-wal")
    log.write_bytes(bytes(4) + log.read_bytes()[4:])  # SQLite would now pass over all of it
    assert problems(db, fix=True) and num_stored(db, range(320)) == 320


@pytest.mark.filterwarnings("ignore::continuum.ContinuumWarning")
@pytest.mark.parametrize("num_files", [24, pytest.param(600, marks=pytest.mark.soak)])
def test_a_file_with_a_flipped_bit_opens_or_is_mended(tmp_path, num_files):
    with opened(tmp_path / "s.db") as session:
        ask(session, range(20))
    original, generator, num_refused = (tmp_path / "s.db").read_bytes(), random.Random(0), 0
    with closing(sqlite3.connect(tmp_path / "s.db")) as connection:
        texts = [text for (text,) in connection.execute("SELECT sql FROM sqlite_master") if text]
    schema = [original.find(text[:40].encode()) + n for text in texts for n in range(-30, 200)]
    starts = [at + n for at in range(0, len(original), 1024) for n in range(12)]
    for trial in range(num_files):
        data = bytearray(original)
        places = (range(100), schema, starts, range(len(data)))[trial % 4]
        data[generator.choice(places)] ^= 1 << generator.randrange(8)
        (db := tmp_path / f"{trial}.db").write_bytes(data)
        try:
            opened(db).close()
        except StoreError as error:
            assert "continuum check --fix" in str(error)  # noqa: PT017
            num_refused += 1
        problems(db, fix=True)
        assert problems(db) == [] and num_stored(db, range(20)) >= 15
        with opened(db) as session:
            ask(session, [20])
        assert num_stored(db, [20]) == 1
    assert num_refused >= num_files // 10


def test_fixing_leaves_alone_a_file_that_was_never_a_store(db):
    db.write_text(notes := "my notes\n" * 100)
    continuum("check", "--fix", db, code=2)
    assert ([*db.parent.iterdir()], db.read_text()) == ([db], notes)


# Closing


def test_closing_frees_the_tensors_and_every_descriptor(db, dense):
    def held():
        links = (os.path.realpath(link) for link in Path("/dev/fd").iterdir())
        maps = Path("/proc/self/maps").read_text().splitlines()
        return [name for name in (*links, *maps) if str(db.parent) in name]

    with Session.open(db) as session:
        session.generate(tokens(100), model=dense, max_tokens=1)
        index = session.cache()
        assert held() and index.budget.used_bytes
    assert (held(), index.budget.used_bytes, index.coordinators()) == ([], 0, [])


def test_closing_leaves_an_index_that_others_use(dense):
    with Session("other", external_cache=(owner := Session()).cache()) as other:
        owner.generate(tokens(40), model=dense, max_tokens=1)
        owner.close()
        assert other.generate(tokens(41), model=dense, max_tokens=1).step.prefix_hit_len == 40
    assert other.cache().size() > 0
