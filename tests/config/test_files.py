import codecs

import pytest

from hirsel.config.files import read_lines
from hirsel.config.toml_files import read_config
from hirsel.model.errors import BadRequest
from hirsel.model.limits import MAX_CONFIG_BYTES

SAVED = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "powershell": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
}
however_saved = pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)


@however_saved
def test_a_config_reads_the_same_however_it_was_saved(config, save):
    config.write_bytes(save('[job]\nname = "café"  # naïve\ncpus = 2\n'))

    assert read_config(str(config)) == {"job": {"name": "café", "cpus": 2}}


@however_saved
def test_lines_read_the_same_however_they_were_saved(config, save):
    config.write_bytes(save("café 1.png\n\n \t\n--lr 0.1\n--lr 0.1\n"))

    assert read_lines(str(config)) == ["café 1.png", "--lr 0.1", "--lr 0.1"]


def test_a_line_loses_only_the_spaces_at_its_end(config):
    config.write_bytes(b" a\tb\t  \ncaf\xe9\n# c\x0cd\n")

    assert read_lines(str(config)) == [" a\tb\t", "caf\udce9", "# c\x0cd"]


def test_a_list_from_find_print0_is_not_taken_for_utf_16(config):
    config.write_bytes(b".\0./ab.png\0./cd.png\0")

    with pytest.raises(BadRequest, match="holds NUL bytes"):
        read_lines(str(config))


def test_keys_may_have_any_letter_case_and_dashes_but_labels_keep_theirs(config):
    config.write_text('[Node]\nKeep-Back = [0]\nLABELS = { Rack-Row = "B" }\n')

    assert read_config(str(config)) == {"node": {"keep_back": [0], "labels": {"Rack-Row": "B"}}}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"[nodes]\n", "unknown table 'nodes'; did you mean node?"),
        (b"cpus = 4\n", "'cpus' must be under a heading"),
        (b"[node]\nmem = 10GB\n", "(at line 2, column 9); text needs straight double quotes"),
        ("[node]\nname = “a”\n".encode(), "text needs straight double quotes"),
        (b"[node]\nkeep-back = 0\nkeep_back = 1\n", "'keep_back' is set twice"),
        ("[node]\ncpus =\xa04\n".encode(), r"column 7); there is an invisible character there, '\xa0'"),
        (b"[node\n", "is not valid TOML"),
        (b"a = " + b"[" * 5000, "is nested too deeply"),
        ("[node]\n".encode("utf-16-le"), "holds NUL bytes"),
        (codecs.BOM_UTF16_LE + b"[", "begins like UTF-16 but is not"),
        (b"#" * (MAX_CONFIG_BYTES + 1), "is larger than the limit of 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_named_with_its_fault(config, data, message):
    config.write_bytes(data)

    with pytest.raises(BadRequest) as refusal:
        read_config(str(config))

    assert str(config) in str(refusal.value)
    assert message in str(refusal.value)


def test_a_file_that_cannot_be_read_or_has_no_lines_is_refused(config):
    with pytest.raises(BadRequest, match=r"cannot read '.*config\.toml': No such file"):
        read_lines(str(config))
    with pytest.raises(BadRequest, match="Is a directory"):
        read_lines(str(config.parent))

    config.write_bytes(codecs.BOM_UTF8 + b"\r\n")
    with pytest.raises(BadRequest, match="has no lines"):
        read_lines(str(config))
