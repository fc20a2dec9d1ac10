"""Files in forms that real ones have are read rightly, or get a note or a refusal with the flag that reads them.

The files in `inputs/` are made up. Most of the graphs there are one graph, written in different ways.
"""

import bz2
import gzip
import lzma
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pserver import cli
from pserver.models.kge.graph import graph_of, read_files
from pserver.models.readers.delimited import Reading
from tests.models.test_runs import FIXTURE

INPUTS = Path(__file__).parent / "inputs"
TREES = "6 entities, 2 relations; 6 train, 2 valid and 2 test triples"


class Told(NamedTuple):
    """What a dry run printed. `columns` has the words of each column's line, less its position."""

    summary: str
    columns: list[list[str]]
    notes: str


@pytest.fixture
def checked(capfd):
    def call(*words):
        status = cli.main(["train", *map(str, words), "--dry-run"])
        out, err = capfd.readouterr()
        assert status == 0, err
        assert all(line.startswith("note: ") for line in err.splitlines())
        summary, _, *columns = out.splitlines()
        return Told(summary, [line.split()[1:] for line in columns], err)

    return call


@pytest.fixture
def refused(capfd):
    def call(*words):
        status = cli.main(["train", *map(str, words), "--dry-run"])
        out, err = capfd.readouterr()
        assert (status, out, err.count("\n")) == (1, "", 1)
        return err

    return call


def graph(name):
    return ["kge", "--data", INPUTS / name]


def clicks(train, test=None):
    return ["ctr", "--train", INPUTS / train, "--test", INPUTS / (test or train)]


def pair(name):
    return clicks(Path(name, "train.csv"), Path(name, "test.csv"))


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def first_triple(told):
    found = {words[-2]: words[-1] for words in told.columns}
    return " ".join(found[role].strip("'") for role in ("head", "relation", "tail"))


@pytest.mark.parametrize(
    ("name", "flags", "first"),
    [
        ("kg-head-tail-relation", "--columns head,tail,relation", "alder near birch"),
        ("kg-hetionet-header", "--skip-lines 1", "alder near birch"),
        ("kg-spaces", "--separator space", "alder near birch"),
        ("kg-libkge-del", "--files train.del,valid.del,test.del", "0 0 1"),
        (
            "kg-openke",
            "--files train2id.txt,valid2id.txt,test2id.txt --skip-lines 1 --separator space "
            "--columns head,tail,relation",
            "0 0 1",
        ),
        (
            "kg-ntriples",
            "--separator space --columns head,relation,tail,end",
            "<http://example.org/alder> <http://example.org/near> <http://example.org/birch>",
        ),
    ],
)
def test_a_graph_is_refused_with_the_flags_that_read_it(name, flags, first, checked, refused):
    assert flags in refused(*graph(name))
    told = checked(*graph(name), *shlex.split(flags))
    assert (told.summary, first_triple(told), told.notes) == (TREES, first, "")


def test_a_graph_keeps_its_quotes_when_told_to(checked, refused):
    message = refused(*graph("kg-quote-in-tsv-name"))
    assert "train.txt, line 7" in message and "--quoting none" in message
    assert checked(*graph("kg-quote-in-tsv-name"), "--quoting", "none").summary.startswith("7 entities")


def test_a_graph_may_have_an_index_but_other_columns_must_be_left_out(checked, refused, tmp_path):
    told = checked(*graph("kg-extra-column"))
    assert (told.summary, first_triple(told), told.columns[0][0]) == (TREES, "alder near birch", "ignored")
    write(tmp_path, graph="head,relation,weight,tail\na,r,1,b\nb,r,1,c\nc,r,1,a\n")
    assert "--ignore 3" in refused(*graph(tmp_path))
    assert first_triple(checked(*graph(tmp_path), "--ignore", "weight")) == "a r b"
    write(tmp_path, graph="a,r,b,1\nb,r,c,1\nc,r,a,1\n")
    assert "--columns head,relation,tail,weight" in refused(*graph(tmp_path))
    assert checked(*graph(tmp_path), "--ignore", 4).columns[3] == ["ignored", "'1'"]


def test_a_lone_file_is_split_by_the_seed(checked):
    for path in ("kg-single-file", "kg-single-file/graph.tsv"):
        assert "8 train, 1 valid and 1 test triples, split by --seed" in checked(*graph(path)).summary
    files = read_files(INPUTS / "kg-single-file", Reading())
    first, again, other = (graph_of(files, seed) for seed in (0, 0, 1))
    assert first.digests() == again.digests() != other.digests()
    assert len({tuple(triple) for part in (first.train, first.valid, first.test) for triple in part}) == 10


def test_test_entities_that_are_not_in_training_get_a_note(checked):
    notes = checked(*graph("kg-unseen-test-entities")).notes
    assert "2 of 2 test triples have an entity that is not in training" in notes


@pytest.mark.parametrize(
    ("rows", "note"),
    [
        ("a,r,x\nb,r,y\na,r,y\n", "no head is ever a tail"),
        ("a,r,b\nb,s,a\na,t,b\n", "3 relations for only 2 heads"),
        ("a,r,b\nb,r,a\n", "every file starts with the row ['a', 'r', 'b']"),
    ],
)
def test_a_graph_that_makes_little_sense_gets_a_note(rows, note, checked, tmp_path):
    assert note in checked(*graph(write(tmp_path, train=rows, valid=rows, test=rows))).notes


def test_skipping_a_header_that_only_one_file_has_gets_a_note(checked, tmp_path):
    rows = "a,r,b\nb,r,c\nc,r,a\n"
    write(tmp_path, train="drug,effect,gene\n" + rows, valid=rows, test=rows)
    notes = checked(*graph(tmp_path), "--skip-lines", 1).notes
    assert "line 1 may be data" in notes and "['a', 'r', 'b'] in valid.csv" in notes


@pytest.mark.parametrize(
    ("name", "examples", "features"),
    [
        ("ctr-pandas-index/clicks.csv", 4, ["site"]),
        ("ctr-recbole-inter/clicks.inter", 2, ["user_id:token", "item_id:token"]),
        ("ctr-header-with-0-1-names/clicks.csv", 2, ["0", "1", "2"]),
        ("ctr-parquet-folder/clicks.parquet", 4, ["site"]),
        ("ctr-compressed/clicks.csv.bz2", 2, ["site"]),
        ("ctr-compressed/clicks.csv.xz", 2, ["site"]),
    ],
)
def test_a_click_log_is_read(name, examples, features, checked):
    told = checked(*clicks(name))
    assert f"; {examples} train examples" in told.summary
    assert [words[0] for words in told.columns if words[1:2] == ["text"]] == features


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (clicks("ctr-compressed/clicks.csv.zip"), "unpack it if it is an archive"),
        (clicks("ctr-compressed/clicks.tar.gz"), "unpack it if it is an archive"),
        (clicks("ctr-libsvm/clicks.svm"), "format of LIBSVM or LIBFFM"),
        (clicks("ctr-libsvm/clicks.ffm"), "format of LIBSVM or LIBFFM"),
        (clicks("ctr-ratings/ratings.csv"), "a column of 0 and 1, not of ratings, with --label"),
        ([*clicks("ctr-ratings/ratings.csv"), "--label", "rating"], "line 2: the label is '4.5'"),
        (pair("ctr-test-without-label"), "test.csv has the features but no label 'click'"),
        ([*pair("ctr-multi-valued"), "--ignore", "genre"], "--ignore names 'genre', expected one of"),
        ([*pair("ctr-multi-valued"), "--split", "2", "--numeric", "genres"], "'genres' has two roles"),
        ([*pair("ctr-multi-valued"), "--separator", "::"], "--separator is '::'"),
        ([*pair("ctr-multi-valued"), "--encoding", "ansi"], "--encoding is 'ansi'"),
    ],
)
def test_a_click_log_is_refused_with_the_cause(words, cause, refused):
    assert cause in refused(*words)


@pytest.mark.parametrize(
    ("name", "examples"), [("ctr-stray-quotes-drop-rows", 6), ("ctr-quote-in-tsv-value", 2)]
)
def test_stray_quotes_lose_no_rows(name, examples, checked, refused):
    words = clicks(f"{name}/clicks.tsv")
    message = refused(*words)
    assert "clicks.tsv, line 3" in message and "--quoting none" in message
    assert f"; {examples} train examples" in checked(*words, "--quoting", "none").summary


@pytest.mark.parametrize(
    ("words", "finding", "flags", "column"),
    [
        (
            pair("ctr-decimals-as-text"),
            "['numerical_1'] hold decimals",
            "--numeric numerical_1",
            ["numerical_1", "number", "0.1013"],
        ),
        (
            clicks("ctr-parquet-float-ids/clicks.parquet"),
            "['ad_id'] hold whole numbers",
            "--numeric ''",
            ["ad_id", "text", "'500101'"],
        ),
        (
            clicks("ctr-id-and-outcome-columns/clicks.csv"),
            "['id'] have a new value in every row",
            "--ignore id,conversion",
            ["conversion", "ignored"],
        ),
        (
            pair("ctr-multi-valued"),
            "['genres'] hold values with a |",
            "--split genres",
            ["genres", "bag", "['Comedy',", "'Drama']"],
        ),
        (
            clicks("ctr-label-last-no-header/clicks.csv"),
            "the last would do too",
            "--label 3",
            ["label", "label", "1"],
        ),
    ],
)
def test_a_note_gives_the_flag_that_ends_it(words, finding, flags, column, checked):
    notes = checked(*words).notes
    assert finding in notes and flags in notes
    told = checked(*words, *shlex.split(flags))
    assert column in told.columns and finding not in told.notes


@pytest.mark.parametrize(
    ("train", "test", "note"),
    [
        ("y,a\n1,100\n0,200\n", "y,a\n1,100.0\n", "no value of the columns ['a'] occurred in training"),
        ("y,a\n1,p\n0,q\n", "y,a\n1,p\n0,r\n", "for 1 of 2 test rows, the first on line 3"),
        ("y,a\n1,p\n1,q\n", "y,a\n1,p\n", "every training label is the same"),
        ("1,site\n1,p\n0,q\n", "1,site\n0,q\n", "every file starts with the row ['1', 'site']"),
        ("y,a\n1,0.5\n0,?\n0,2.5\n", "y,a\n1,0.5\n", "['a'] hold decimals"),
        ("y,a\n1,1.23457E+18\n0,7\n", "y,a\n1,7\n", "['a'] hold values like 1.23457E+18"),
        ("1,p,\n0,p,\n0,q,\n0,q,\n", "0,p,\n", "['c2'] are empty"),
    ],
)
def test_a_click_log_that_makes_little_sense_gets_a_note(train, test, note, checked, tmp_path):
    assert note in checked(*pair(write(tmp_path, train=train, test=test))).notes


def test_a_column_of_only_the_test_file_can_be_left_out(checked, refused, tmp_path):
    words = pair(write(tmp_path, train="y,site\n1,a\n0,b\n", test="id,site,y\n7,a,1\n"))
    assert "no column 'id'" in refused(*words)
    assert checked(*words, "--ignore", "id").notes == ""


@pytest.mark.parametrize("header", ["", "user\tquery\tbought\n"])
def test_a_position_finds_the_label_whatever_the_first_row_holds(header, checked, tmp_path):
    rows = header + "3\ta, b, c\t1\n4\tc\t0\n"
    told = checked(*pair(write(tmp_path, train=rows, test=rows)), "--label", 3)
    assert "; 2 train examples" in told.summary and told.columns[2][1:] == ["label", "1"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("encoding", ["windows-1252", "utf-16le", "gb18030"])
def test_flags_read_another_encoding_separator_title_and_order(encoding, pack, checked, refused, tmp_path):
    content = pack("Report\nZoë|1\nAl|0\n".encode(encoding))
    words = pair(write(tmp_path, train=content, test=content))
    assert "--encoding" in refused(*words)
    flags = ["--encoding", encoding, "--separator", "|", "--skip-lines", 1, "--columns", "User,click"]
    assert checked(*words, *flags).columns == [["user", "text", "'Zoë'"], ["click", "label", "1"]]


@pytest.mark.parametrize(
    "pack", [gzip.compress, bz2.compress, lzma.compress, lambda x: pa.compress(x, "zstd", asbytes=True)]
)
def test_a_compressed_file_is_read_in_all_its_parts_or_not_at_all(pack, checked, refused, tmp_path):
    content = pack(b"click,site\n1,news\n") + pack(b"0,shop\n")
    assert "; 2 train examples" in checked(*pair(write(tmp_path, train=content, test=content))).summary
    assert "train.csv: the file is damaged or cut short" in refused(
        *pair(write(tmp_path, train=content[:-5]))
    )


def test_pandas_index_in_parquet_is_no_feature(checked, tmp_path):
    table = pa.table({"click": [1, 0, 1, 0], "site": [*"abac"], "__index_level_0__": [7, 3, 5, 1]})
    pq.write_table(table, tmp_path / "clicks")
    told = checked(*clicks(tmp_path / "clicks"))
    assert "1 text columns; 4 train" in told.summary and told.columns[2] == ["__index_level_0__", "ignored"]


def test_a_folder_of_parquet_may_have_an_empty_part_but_no_other_file(checked, refused, tmp_path):
    folder = shutil.copytree(INPUTS / "ctr-parquet-folder/clicks.parquet", tmp_path / "parts")
    pq.write_table(pq.read_table(folder / "part-00000.snappy.parquet")[:0], folder / "part-0.parquet")
    assert "; 4 train examples" in checked(*clicks(folder)).summary
    assert "holds 'more.csv'" in refused(*clicks(write(folder, more="click,site\n")))


def test_a_dry_run_writes_nothing(checked, tmp_path):
    checked(*graph("kg-extra-column"), "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_dry_run_refuses_the_out_that_training_would(refused, tmp_path):
    words = [*graph("kg-extra-column"), "--out"]
    assert "holds 'mine.csv' and no run" in refused(*words, write(tmp_path, mine="text"))
    assert "is a file, expected a folder" in refused(*words, tmp_path / "mine.csv")
    assert "holds a run with" in refused(*words, FIXTURE / "kge")


def test_a_wide_row_with_two_spaces_is_not_taken_for_a_triple_between_spaces(refused, tmp_path):
    write(tmp_path, graph="When,User ID,Country,Was Clicked\nnoon,97,DE,No\n")
    assert "name the columns" in refused(*graph(tmp_path))


@pytest.mark.timeout(10)
def test_a_long_run_of_digits_is_judged_at_once(refused, tmp_path):
    rows = f"click,i1\n1,{'1' * 100_000}x\n"
    assert "expected a plain number" in refused(*pair(write(tmp_path, train=rows, test=rows)))


def test_stray_quotes_around_a_row_with_no_label_get_a_note(checked, tmp_path):
    words = pair(write(tmp_path, train='click,site\n0,a\n1,"b\n,c\n0,d"\n', test="click,site\n0,a\n"))
    assert "train.csv, line 3: a quote makes one row of 3 lines" in checked(*words).notes
    assert checked(*words, "--quoting", "csv").notes == ""


def test_a_triple_that_lacks_a_field_does_not_borrow_an_ignored_one(refused, tmp_path):
    write(tmp_path, graph="a,r,b,1\nb,c,0.5\nc,r,a,1\n")
    assert "line 2: found ['b', 'c', '0.5']" in refused(*graph(tmp_path), "--ignore", 4)


@pytest.mark.parametrize(
    ("title", "flags"), [("", ["--columns", "head,relation,tail"]), ("Report\n", ["--skip-lines", 1])]
)
def test_a_header_that_the_flags_leave_among_the_triples_gets_a_note(title, flags, checked, tmp_path):
    write(tmp_path, graph=title + "drug,effect,gene\na,r,b\nb,r,c\nc,r,a\n")
    assert "['drug', 'effect', 'gene'] may be a header" in checked(*graph(tmp_path), *flags).notes


@pytest.mark.parametrize(("rows", "label"), [("0,a\n1,a\n0,b\n", 0), ("0,1\n1,0\n1,1\n", 1)])
def test_a_row_that_is_taken_for_the_header_gets_a_note(rows, label, checked, tmp_path):
    told = checked(*pair(write(tmp_path, train=rows, test=rows)), "--label", label)
    assert f"line 1 is taken for a header that calls the label '{label}'" in told.notes


@pytest.mark.parametrize("columns", [["click"], ["click", "site", "user"]])
def test_the_parts_of_a_folder_must_have_the_same_columns(columns, refused, tmp_path):
    pq.write_table(pa.table({"click": [1], "site": [1]}), tmp_path / "first")
    pq.write_table(pa.table({name: [0] for name in columns}), tmp_path / "second")
    assert "second: only one of it and first has the column" in refused(*clicks(tmp_path))


@pytest.mark.parametrize("second", ["view", "view,skip,1"])
def test_a_value_that_would_be_a_header_between_commas_stays_a_value(second, checked, tmp_path):
    rows = f"1\tview,click,1\n0\t{second}\n"
    told = checked(*pair(write(tmp_path, train=rows, test=rows)))
    assert told.columns[1] == ["c1", "text", "'view,click,1'"]


def test_a_position_means_the_same_label_in_a_test_file_of_another_order(checked, tmp_path):
    words = pair(write(tmp_path, train="bought,new\n1,1\n0,1\n", test="new,bought\n1,0\n"))
    assert checked(*words, "--label", 1).summary.startswith("label 'bought'")


@pytest.mark.parametrize("rows", ["price;click;\n0,5;1\n1,5;0\n", "price;click\n0,5;1;\n1,5;0;\n"])
def test_a_separator_that_ends_some_lines_does_not_hide_the_header(rows, checked, tmp_path):
    told = checked(*pair(write(tmp_path, train=rows, test=rows)))
    assert told.columns[0] == ["price", "text", "'0,5'"]
