"""Keypoint CSV files as editors and spreadsheets save them."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pose_kernels.io import InputError, read_keypoints

NAMES = ("museau", "épaule")
CELLS = [["10.5", "20.25", "0.9", "30.5", "1040.5", "0.8"], ["11.5", "21.25", "0.7", "", "", ""]]
EXPECTED = [[[10.5, 20.25, 0.9], [30.5, 1040.5, 0.8]], [[11.5, 21.25, 0.7], [0, 0, 0]]]
TABLES = {
    "deeplabcut": [
        ["scorer", *["network"] * 6],
        ["bodyparts", *(name for name in NAMES for _ in range(3))],
        ["coords", *["x", "y", "likelihood"] * 2],
        *([str(frame), *cells] for frame, cells in enumerate(CELLS, 11)),
    ],
    "sleap": [
        ["track", "frame_idx", *(f"{x}.{part}" for x in NAMES for part in ("x", "y", "score"))],
        *(["track_0", str(frame), *cells] for frame, cells in enumerate(CELLS, 11)),
    ],
}
parametrize_table = pytest.mark.parametrize("rows", TABLES.values(), ids=TABLES)


def format_rows(rows, **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def replace_cell(rows, old, new):
    return [[new if cell == old else cell for cell in row] for row in rows]


def read_text(directory, text, encoding="utf-8"):
    for camera in "ab":
        (directory / f"{camera}.csv").write_text(text, encoding, newline="")
    return read_keypoints(directory, ["a", "b"])


def assert_reads(directory, text, expected=EXPECTED):
    keypoints = read_text(directory, text)
    assert keypoints.frames.tolist() == [11, 12]
    points = keypoints.points[:, 0, 0, keypoints.skeleton.get_indices(NAMES)]
    np.testing.assert_allclose(points, expected, rtol=1e-6)
    return keypoints


@parametrize_table
@given(
    delimiter=st.sampled_from(",;\t"),
    decimal_mark=st.sampled_from(".,"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    missing=st.sampled_from(["", " ", "NaN", "NA", "#N/A"]),
    title=st.sampled_from([[], [["sep=;"]], [["Take 3, left"], []], [["```csv"]]]),
    footer=st.sampled_from([[], [[], [""] * 9], [["```"]], [["Total", *["23"] * 7]]]),
    extra_column=st.sampled_from([[], [""], ["note"]]),
    is_reversed=st.booleans(),
)
def test_spreadsheet_dialects_give_the_same_keypoints(
    tmp_path,
    rows,
    delimiter,
    decimal_mark,
    quoting,
    newline,
    missing,
    title,
    footer,
    extra_column,
    is_reversed,
):
    rows = [
        [x.replace(".", decimal_mark) if x[:1].isdigit() else x or missing for x in row]
        for row in rows
    ]
    rows = [(row[::-1] if is_reversed else row) + extra_column for row in rows]
    dialect = {"delimiter": delimiter, "quoting": quoting, "lineterminator": newline}
    assert assert_reads(tmp_path, format_rows(title + rows + footer, **dialect)).notes == ()


@parametrize_table
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("11", "11.0"),
        ("11", "1.1E+01"),
        ("1040.5", "1,040.50"),
        ("0.9", "90%"),
        ("10.5", " 10.5\xa0"),
    ],
)
def test_number_formats(tmp_path, rows, old, new):
    assert_reads(tmp_path, format_rows(replace_cell(rows, old, new)))


@parametrize_table
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("11", "0.033", "0.033 is neither a frame number"),
        ("11", "", "'' is neither a frame number"),
        ("10.5", "about 10", "'about 10' is not a number"),
        ("10.5", "10.500.000", "'10.500.000' is not a number"),
        ("1040.5", "1,040", "'1,040' and '10.5' have different decimal marks"),
    ],
)
def test_ambiguous_cell_raises_with_its_line(tmp_path, rows, old, new, message):
    with pytest.raises(InputError, match=rf"a\.csv: .*line {len(rows) - 1}: {message}"):
        read_text(tmp_path, format_rows(replace_cell(rows, old, new)))


@parametrize_table
def test_row_may_omit_empty_joints_but_not_shift_its_cells(tmp_path, rows):
    *header, first, second = rows
    assert_reads(tmp_path, format_rows([*header, first, second[:-3]]))
    for shifted in (first[:-4] + first[-3:], [*first[:-3], "5", *first[-3:]]):
        with pytest.raises(InputError, match="truncated or corrupt row"):
            read_text(tmp_path, format_rows([*header, shifted, second]))


@parametrize_table
def test_code_page_of_a_spreadsheet_is_read(tmp_path, rows):
    keypoints = read_text(tmp_path, format_rows(rows), "cp1252")
    np.testing.assert_allclose(keypoints.points[:, 0, 0], EXPECTED, rtol=1e-6)


@parametrize_table
def test_removed_decimal_points_raise(tmp_path, rows):
    rows = [
        [x.replace(".", "") + "000" if "." in x and x[0].isdigit() else x for x in row]
        for row in rows
    ]
    with pytest.raises(InputError, match="spreadsheet has not removed the decimal points"):
        read_text(tmp_path, format_rows(rows))


def test_merged_header_cells_and_index_name(tmp_path):
    scorer, _, coords, *data = TABLES["deeplabcut"]
    merged = ["bodyparts", NAMES[0], "", "", NAMES[1], "", ""]
    assert_reads(tmp_path, format_rows([scorer, merged, coords, ["frame", *[""] * 6], *data]))


def test_smoother_columns_are_ignored_and_its_empty_likelihoods_are_one(tmp_path):
    extra = [["network"] * 2, [NAMES[1]] * 2, ["x_var", "zscore"], ["1", "2"], ["3", "4"]]
    rows = [row + cells for row, cells in zip(TABLES["deeplabcut"], extra, strict=True)]
    assert_reads(tmp_path, format_rows(rows))
    rows = [["" if cell.startswith("0.") else cell for cell in row] for row in rows]
    expected = np.array(EXPECTED)
    expected[..., 2] = expected[..., 2] > 0
    assert_reads(tmp_path, format_rows(rows), expected)


def test_three_dimensional_or_incomplete_columns_raise(tmp_path):
    for old, new, message in [("likelihood", "z", "has x, y and z"), ("y", "v", "has no y column")]:
        with pytest.raises(InputError, match=message):
            read_text(tmp_path, format_rows(replace_cell(TABLES["deeplabcut"], old, new)))
