import json

import pytest
import typer
from typer.testing import CliRunner

from continuum import InvalidRequest
from continuum.cli.calibrate import calibrate
from continuum.cli.pairs import read_pairs

PAIRS = [("Café, or tea?", 'A "b"', True), ("x", "y", False)]
CSV = 'a,b,same\n"Café, or tea?","A ""b""",true\nx,y,false\n'
OBJECTS = [dict(zip(("a", "b", "same"), pair, strict=True)) for pair in PAIRS]
JSONL = "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in OBJECTS)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (path := tmp_path / "pairs").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return str(path)

    return save


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.encode("utf-8-sig"),
        *(CSV.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        CSV + "\x1a",
        CSV.replace("\n", "\r\n").encode("cp1252"),
        'sep=;\nMy pairs;;\n\nSame; A; B\nWAHR;Café, or tea?;"A ""b"""\n;;\nFALSCH;x;y;\n',
        'id\tquestion1\tquestion2\tis_duplicate\n7\tCafé, or tea?\tA "b"\t1.0\n8\tx\ty\t0',
        JSONL,
        f"```jsonl\n{JSONL}```\n",
        JSONL.replace("\n", "\r\n\r\n").encode("utf-16"),
        JSONL.replace("true", '"Yes"').replace("false", '"false"'),
        json.dumps(OBJECTS, indent=2),
    ],
    ids=range(15),
)
def test_every_way_of_saving_gives_the_same_pairs(saved, content):
    assert [pair[:3] for pair in read_pairs(saved(content))] == PAIRS


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize(("question", "num_before"), [("What is €5?", 0), ("Ÿ", 0), ("é", 40_000)])
def test_a_lone_sign_beyond_ascii_is_read_rightly(saved, encoding, question, num_before):
    content = "a,b,same\n" + "x,y,1\n" * num_before + f"{question},y,1\n"
    assert read_pairs(saved(content.encode(encoding)))[-1].a == question


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no pairs"),
        ("a,b,same\n", "holds no pairs"),
        ("x,y,true\n", "no header names the columns"),
        ("a,b,same,same\nx,y,1,0\n", "two columns are named 'same'"),
        (CSV + "x,y,maybe\n", "line 4: the label .* not 'maybe'"),
        (CSV + "x,y,0.5\n", "line 4: the label"),
        (CSV + "x,y\n", "line 4: the label"),
        (CSV + ",y,true\n", "line 4: a question must be text"),
        (CSV + "x, or z,y,true\n", "line 4 has more cells"),
        (CSV + '"x,y,true\nx,y,true\n', "line 4: its quotes"),
        (JSONL + '{"a": "x"', "line 3 is not valid JSON"),
        (JSONL + '{"a": "x", "b": "y"}', "line 3 is not an object with"),
        (JSONL + '{"a": "x", "b": "y", "same": null}', "line 3: the label"),
        (JSONL + '{"a": "\\ud800", "b": "y", "same": 1}', "line 3: a question must be text"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(saved, content, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read_pairs(saved(content))


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(InvalidRequest, match="No such file"):
        read_pairs(str(tmp_path / "absent.csv"))


@pytest.mark.real
@pytest.mark.soak
def test_the_command_counts_recall_and_false_hits_and_shows_the_latter(saved):
    path = saved(
        "a,b,same\n"
        "How do I lock my card?,How can I lock my card?,yes\n"
        "How do I lock my card?,My wallet was stolen!,yes\n"
        "List 3 books.,List three books.,no\n"
        "Convert miles to feet.,Convert feet to miles.,no\n"
        "Is it raining?,Who won?,no\n"
        "Is it snowing?,Who lost?,no\n"
    )
    app = typer.Typer()
    app.command()(calibrate)
    figures = json.loads(CliRunner().invoke(app, [path, "--json"]).stdout)
    assert (figures["recall"], figures["false_hits"], figures["plain_false_hits"]) == (
        0.5,
        0.25,
        0.5,
    )
    assert figures["false_hit_lines"] == [4]
    printed = CliRunner().invoke(app, [path]).stdout
    assert "25.0%" in printed and "line 4: 'List 3 books.'" in printed
