import gzip

import pytest

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.logs.reading import read_blocks, split_prefix

LINES = [f"línea {number} " + "x" * (number % 97) for number in range(40_000)]
TEXT = "\n".join(LINES)


def read_lines(path):
    return "".join(read_blocks(path)).split("\n")[:-1]


@pytest.mark.parametrize(
    "saved",
    [
        lambda: TEXT.encode(),
        lambda: TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda: TEXT.replace("\n", "\r").encode("utf-16"),
        lambda: TEXT.encode("utf-16-be"),
        lambda: gzip.compress(TEXT[:999].encode(), 1) + gzip.compress(TEXT[999:].encode(), 1) + bytes(9),
    ],
)
def test_every_way_of_saving_gives_the_same_lines(tmp_path, saved):
    (tmp_path / "log").write_bytes(saved())
    assert list(read_lines(tmp_path / "log")) == LINES


def test_a_gzip_file_cut_short_gives_what_it_holds(tmp_path):
    (tmp_path / "log").write_bytes(gzip.compress(TEXT.encode(), 1)[:-200])
    assert list(read_lines(tmp_path / "log"))[:39_000] == LINES[:39_000]


def test_a_damaged_gzip_file_is_named(tmp_path):
    (tmp_path / "log").write_bytes(b"\x1f\x8b" + b"not gzip" * 9)
    with pytest.raises(BadInput, match="log is a damaged gzip file"):
        list(read_blocks(tmp_path / "log"))


def test_an_endless_line_keeps_its_ends_and_stays_one_line(tmp_path):
    (tmp_path / "log").write_text("start" + "x" * 9_000_000 + "end\nnext\n")
    long, following = read_lines(tmp_path / "log")
    assert (long[:5], long[-3:], following) == ("start", "end", "next")
    assert len(long) < 2_200_000


@pytest.mark.parametrize(
    ("prefix", "rank"),
    [
        ("", None),
        (" 3: ", 3),
        ("[1,2]<stderr>:", 2),
        ("I1225 08:21:07.225082 140508309056384 metric_logger.py:207] ", None),
        ("12: E0000 00:00:1798186813.132193    8417 rocm_driver.cc:227] ", 12),
        ("[2026-12-25 08:25:35] [NODE-1(node1)] [INFO] ", 1),
        ("[2026-12-25 08:25:35] [NODE-?(node1)] [ERROR] ", None),
        ("[\x1b[32m20261225 08:28:23\x1b[0m][\x1b[36mrank-0/1\x1b[0m]\x1b[1m[INFO]     \x1b[0m\x1b[1m", 0),
        ("[20261225 08:28:23][me/amd][pre_trainer][ip-10.0.0.1][rank-5/8][DEBUG]    [---a.py:93] : ", 5),
    ],
)
def test_prefixes_come_off_and_indentation_stays(prefix, rank):
    assert split_prefix(prefix + '  File "a.py"') == (rank, '  File "a.py"')


def test_a_log_that_was_truncated_under_its_writer_still_reads(tmp_path):
    (tmp_path / "log").write_bytes(bytes(5000) + b"first\nsecond\n")
    assert list(read_lines(tmp_path / "log"))[1:] == ["second"]
