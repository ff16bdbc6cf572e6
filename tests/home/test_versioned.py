import pytest
from msgspec import Struct

from hirsel.home.versioned import VersionedFile
from hirsel.model.errors import HirselError


class Notes(Struct):
    format: int = 2
    by_number: dict[int, set[str]] = {}


def opened(path):
    return VersionedFile(str(path), Notes, 2, "delete it")


def test_it_is_written_only_when_it_changes(tmp_path):
    path = tmp_path / "notes.json"
    file = opened(path)
    file.save(file.found)
    assert not path.exists()

    file.found.by_number[7] = {"a"}
    file.save(file.found)
    assert opened(path).found == Notes(by_number={7: {"a"}})

    path.unlink()
    file.save(file.found)
    assert not path.exists()


@pytest.mark.parametrize(
    ("text", "error"), [('{"format": 3}', "newer release"), ('{"by_number": 1}', "damaged; delete it")]
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, text, error):
    (path := tmp_path / "notes.json").write_text(text)

    with pytest.raises(HirselError, match=f"notes.json is .*{error}"):
        opened(path)
