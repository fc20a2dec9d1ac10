"""Both readers give the clean file's result for files as people save them, or name the file and line."""

import csv
import gzip
import io
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pserver.models.ctr.columns import ColumnFlags, open_clicks, open_examples
from pserver.models.kge import graph as graphs
from pserver.models.kge.checks import check_graph
from pserver.models.readers.delimited import Reading
from pserver.models.recipe import Recipe
from pserver_kernels.hashing import hash_ids

TRIPLES = [
    ["007", "is near", "7"],
    ["1e5", "is near", "007"],
    ["NA", "likes", "null"],
    ["Zoë, Jr.", "likes", "東京; 都"],
    ['the "one"', "likes", "NA"],
]
CLICKS = [
    ["1", "3", "007", "Zoë"],
    ["0", "", "7", "NA"],
    ["0", "2.5", "1e5", "null"],
    ["1", "-1", "100000", ""],
    ["0", "4", "007", "東京 都"],
]


def text(rows, separator="\t", ending="\n", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator=ending, **options).writerows(rows)
    return out.getvalue()


# Each takes a header and rows, and gives a file's bytes.
FORMS = {
    "no header": lambda h, r: text(r).encode(),
    "header": lambda h, r: text([h, *r]).encode(),
    "commas": lambda h, r: text(r, ",").encode(),
    "semicolons": lambda h, r: text([h, *r], ";").encode(),
    "all quoted": lambda h, r: text([h, *r], ",", quoting=csv.QUOTE_ALL).encode(),
    "crlf": lambda h, r: text(r, ending="\r\n").encode(),
    "cr": lambda h, r: text(r, ending="\r").encode(),
    "no last newline": lambda h, r: text(r)[:-1].encode(),
    "byte-order mark": lambda h, r: text(r).encode("utf-8-sig"),
    "joined with marks": lambda h, r: b"".join(text([row]).encode("utf-8-sig") for row in r),
    "utf-16": lambda h, r: text([h, *r]).encode("utf-16"),
    "big-endian utf-16": lambda h, r: ("\ufeff" + text(r)).encode("utf-16-be"),
    "gzip": lambda h, r: gzip.compress(text(r).encode("utf-16")),
    "capitals": lambda h, r: text([[name.upper() for name in h], *r]).encode(),
    "title": lambda h, r: text([["My data, 2024"], [], h, *r], ",").encode(),
    "excel's hint": lambda h, r: ("sep=;\n" + text(r, ";")).encode(),
    "reordered": lambda h, r: text(row[::-1] for row in [h, *r]).encode(),
    "empty rows": lambda h, r: text([[], r[0], [""] * len(h), ["  "], *r[1:], []], ",").encode(),
    "empty columns": lambda h, r: text([*row, "", ""] for row in [h, *r]).encode(),
    "stray spaces": lambda h, r: text([f" {cell}\u00a0" for cell in row] for row in [h, *r]).encode(),
    "decomposed accents": lambda h, r: text(r).replace("ë", "e\u0308").encode(),
}


@pytest.fixture(params=[1, 1 << 20], ids=["tiny blocks", "one block"])
def any_block_size(request, monkeypatch):
    monkeypatch.setattr("pserver.models.readers.text._BLOCK_BYTES", request.param)
    monkeypatch.setattr("pserver.models.readers.click_files._BLOCK_CHARACTERS", request.param)


def read_graph(folder):
    files = graphs.read_files(folder, Reading())
    graph = graphs.graph_of(files, 0)
    check_graph(files, graph)
    return graph


def graph_of(folder, content, names=("train.txt", "valid.txt", "test.txt")):
    (folder / names[0]).write_bytes(content)
    # Where one file's header reorders the columns, the others must say their order too.
    header = [["head", "relation", "tail"]] if content.startswith(b"tail") else []
    for name in names[1:]:
        (folder / name).write_bytes(text([*header, *TRIPLES]).encode())
    graph = read_graph(folder)
    return [[graph.entities[h], graph.relations[r], graph.entities[t]] for h, r, t in graph.train]


def clicks_of(folder, content, **options):
    path = folder / "clicks.csv"
    path.write_bytes(content)
    batches = list(open_clicks(path, path, ColumnFlags(**options), Reading())[0].batches(2))
    return np.concatenate([b.labels for b in batches]).tolist(), np.concatenate([b.ids for b in batches])


@pytest.mark.parametrize("form", FORMS)
def test_triples_are_read_as_written(form, tmp_path, any_block_size):
    assert graph_of(tmp_path, FORMS[form](["head", "relation", "tail"], TRIPLES)) == TRIPLES


@pytest.mark.parametrize("form", FORMS)
def test_clicks_are_read_as_written(form, tmp_path, any_block_size):
    labels, ids = clicks_of(tmp_path, FORMS[form](["label", "c1", "c2", "c3"], CLICKS))
    assert labels == [True, False, False, True, False]
    for j in (1, 2, 3):
        assert ids[:, j - 1].tolist() == hash_ids([row[j] for row in CLICKS], salt=f"c{j}").tolist()


def unlabelled(folder, content, features):
    (folder / "new.csv").write_bytes(content)
    recipe = Recipe("ctr", {"label": "label", "numeric": []}, {}, features)
    pieces = list(open_examples(folder / "new.csv", recipe, Reading()).unlabelled())
    return [np.concatenate(column).tolist() for column in zip(*pieces, strict=True)]


@pytest.mark.parametrize("first", [0, 1], ids=["label", "no label"])
@pytest.mark.parametrize("form", FORMS)
def test_a_file_to_predict_is_read_as_in_training(form, first, tmp_path, any_block_size):
    header = ["label", "c1", "c2", "c3"]
    content = FORMS[form](header[first:], [row[first:] for row in CLICKS])
    lines, ids = unlabelled(tmp_path, content, header[1:])
    assert ids == clicks_of(tmp_path, text(CLICKS).encode())[1].tolist()
    assert lines == sorted(set(lines))


@pytest.mark.parametrize("content", [b"a\n\nb\n", b"1,a\n,\n0,b\n", b"c1,y\na,\nb,?\n"])
def test_a_lone_feature_is_found_beside_any_label(content, tmp_path):
    _, ids = unlabelled(tmp_path, content, ["c1"])
    assert [row[0] for row in ids] == hash_ids(["a", "b"], salt="c1").tolist()


@pytest.mark.parametrize(
    ("content", "features", "message"),
    [
        (b"a,b\n", ["site", "user"], "line 1: found 'a,b', expected a header with the columns"),
        (b"site,usr\na,b\n", ["site", "user"], "line 1: found no column 'user'"),
        (b"site,user\n", ["site", "user"], "found a header and no rows"),
        (b"1,a,b\n2,a,b\n", ["c1", "c2"], "line 2: the label is '2'"),
        (b"a,b\n1,a,b\n", ["c1", "c2"], "line 2: found 3 field(s)"),
        (b"Title,\na,b\n", ["c1", "c2"], "line 1: found one value, which may be a title"),
        (b"Title,\nc1,c2\na,b\n", ["c1", "c2"], "line 2: found a header below"),
    ],
)
def test_a_file_to_predict_with_other_columns_is_refused(content, features, message, tmp_path):
    with pytest.raises(ValueError, match=re.escape(message)):
        unlabelled(tmp_path, content, features)


def test_other_file_names_are_found_and_two_candidates_are_refused(tmp_path):
    content = text(TRIPLES).encode()
    assert graph_of(tmp_path, content, ("Train.CSV", "dev.tsv", "test.txt")) == TRIPLES
    with pytest.raises(ValueError, match=r"both dev\.tsv and valid\.txt"):
        graph_of(tmp_path, content, ("Train.CSV", "valid.txt"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"NA\tlikes\t7\n\nNA\tlikes\n", "line 3: found ['NA', 'likes']"),
        (b"NA\tlikes\t7\nNA\t\t7\n", "line 2: found ['NA', '', '7']"),
        (b"NA\tlikes\t7\nNA\tlikes\t7\t0.5\n", "line 2: found"),
        (b"NA likes 7\nNA\tlikes\t7\n", "line 1: found 'NA likes 7'"),
        (b'NA\tlikes\t7\n"NA\tlikes\t7\nNA\tlikes\t7\n', "line 2: found a broken quoted field"),
        (b'NA\tlikes\t7\n"NA\tlikes\t7\nNA"\tlikes\t7\n', "line 2: found a line break"),
        (b"NA\tlikes\t7\nZo\xeb\tlikes\t7\n", "line 2: found bytes that are not UTF-8"),
        ("NA\tlikes\t7\n".encode("utf-16-le"), "line 1: found bytes that are not UTF-8"),
        (b"Drug,Effect,Protein\nNA,likes,7\n", "line 1: ['Drug', 'Effect', 'Protein'] may be a header"),
        (b"NA,likes,7\nHead,Relation,Tail\n", "line 2: found a header among"),
        (b"head,relation,tail,weight\nNA,likes,7,1\n", "line 1: found the columns"),
        (b"head,relation,tail\n", "line 1: found a header and no triples"),
        (b"\n\n", "the file has no rows"),
        (gzip.compress(b"NA\tlikes\t7\n")[:-6], "damaged or cut short"),
    ],
)
def test_broken_triples_name_the_file_the_line_and_the_cause(content, message, tmp_path, any_block_size):
    with pytest.raises(ValueError, match=r"train\.txt.*" + re.escape(message)):
        graph_of(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1,a\n0,b\n\n2,c\n", "line 4: the label is '2'"),
        (b"1,a\n,b\n", "line 2: the label is ''"),
        (b"1,a\n0,b\n-1,c\n", "line 3: the labels include both 0 and -1"),
        (b"1,a,b\n0,b\n", "line 2: found 2 field(s) between commas, expected 3"),
        (b'1,"a\nb"\n0,b,c\n', "line 3: found 3 field(s) between commas, expected 2"),
        (b"label,I1\n1,3\n0,3x\n", "line 3: column 'i1' holds '3x'"),
        (b"label,I1\n1,3\n0,1e999\n", "line 3: column 'i1' holds '1e999'"),
        (b"label;I1\n1;3\n0;1,234\n", "line 3: column 'i1' holds '1,234'"),
        (b"label;I1\n1;3\n0;56.770\n", "line 3: column 'i1' holds '56.770', which may be thousands"),
        (b"0,1,2\n1,a,b\n", "line 1: found 0, 1, 2"),
        (b"bought,site\n1,a\n", "line 1: found 'bought,site'"),
        (b"label,click,a\n1,1,a\n", "line 1: found the columns ['label', 'click']"),
        (b"label,a,A\n1,1,a\n", "line 1: 2 columns are called 'a'"),
        (b"label,,a\n1,x,a\n", "line 1: column 2 has no name"),
        (b"label,a\n", "found a header and no rows"),
        (b"1,a\n0,\xe9\n", "line 2: found bytes that are not UTF-8"),
        (b"PAR1 and no more", "damaged or cut short"),
    ],
)
def test_broken_clicks_name_the_file_the_line_and_the_cause(content, message, tmp_path, any_block_size):
    with pytest.raises(ValueError, match=r"clicks\.csv.*" + re.escape(message)):
        clicks_of(tmp_path, content)


@pytest.mark.parametrize(
    "pair", [("1", "-1"), ("+1", "-1.0"), ("1.0", "0E+00"), ("TRUE", "False"), ("1,0", "0,0")]
)
def test_labels_may_be_written_in_many_ways(pair, tmp_path):
    assert clicks_of(tmp_path, text([[pair[0], "a"], [pair[1], "b"]], ";").encode())[0] == [True, False]


def test_only_numeric_columns_are_bucketed(tmp_path):
    values = ["1000", "1001", "1e3", "9000", "-1000", "2.5", "2,5", "1", "0", "-0", "", "NA"]
    content = text([["bought", "price", "item"], *(["1", v, v] for v in values)], ";").encode()
    _, ids = clicks_of(tmp_path, content, label="Bought", numeric=["Price"])
    items, prices = ids[:, 0].tolist(), ids[:, 1].tolist()
    assert len(set(items)) == len(values)
    assert [prices.index(price) for price in prices] == [0, 0, 0, 3, 4, 5, 5, 7, 8, 8, 10, 10]


def test_forty_columns_without_a_header_are_criteos(tmp_path):
    rows = [["1", *[number] * 13, *[number] * 26] for number in ("1000", "1001")]
    _, ids = clicks_of(tmp_path, text(rows).encode())
    assert np.count_nonzero(ids[0] != ids[1]) == 26


def test_parquet_gives_what_text_gives(tmp_path):
    table = pa.table({"Click": [True, False], "I1": [1500.0, None], "user": [7, 2**40], "site": ["é", None]})
    pq.write_table(table, tmp_path / "typed")
    found = clicks_of(tmp_path, (tmp_path / "typed").read_bytes())
    expected = clicks_of(tmp_path, f"click,i1,user,site\n1,1500,7,é\n0,,{2**40},\n".encode())
    assert (found[0], found[1].tolist()) == (expected[0], expected[1].tolist())


def test_files_with_different_columns_are_refused(tmp_path):
    (tmp_path / "a").write_text("label,site,user\n1,a,b\n")
    (tmp_path / "b").write_text("label,site\n1,a\n")
    with pytest.raises(ValueError, match="b: found no column 'user'"):
        open_clicks(tmp_path / "a", tmp_path / "b", ColumnFlags(), Reading())


@pytest.mark.parametrize(
    ("size", "world_size", "skip"), [(4, 2, 0), (5, 3, 2), (2, 3, 1), (23, 2, 0), (5, 2, 9)]
)
def test_the_ranks_shares_make_up_each_batch(size, world_size, skip, tmp_path, any_block_size):
    (tmp_path / "a").write_text("".join(f"1,{i}\n" for i in range(23)))
    data, _ = open_clicks(tmp_path / "a", tmp_path / "a", ColumnFlags(), Reading())
    ids = hash_ids([str(i) for i in range(23)], salt="c1").tolist()
    batches = [ids[start : start + size] for start in range(0, 23, size)]
    for rank in range(world_size):
        found = [b and (b.ids[:, 0].tolist(), b.whole) for b in data.batches(size, rank, world_size, skip)]
        assert found == [None if i < skip else (b[rank::world_size], len(b)) for i, b in enumerate(batches)]


def test_a_split_without_the_header_that_reorders_the_others_is_refused(tmp_path):
    rows = "a,b,likes\nb,c,likes\nc,a,likes\n"
    for split, header in (("train", "source,target,relation\n"), ("valid", ""), ("test", "")):
        (tmp_path / f"{split}.csv").write_text(header + rows)
    with pytest.raises(ValueError, match=r"valid\.csv has no header, and train\.csv has the columns"):
        read_graph(tmp_path)
