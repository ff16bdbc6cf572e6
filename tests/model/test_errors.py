import pytest

from hirsel.model import errors
from hirsel.model.versions import PROTOCOL, check_protocol

KINDS = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, Exception)]


@pytest.mark.parametrize("kind", KINDS)
def test_every_error_keeps_its_kind_across_a_socket(kind):
    error = errors.error_for(kind.code, "it broke")

    assert (type(error), str(error)) == (kind, "it broke")


def test_an_error_of_a_later_release_is_a_failure_of_hirsel():
    assert errors.error_for("something-new", "it broke").exit_status == 125


def test_a_near_match_keeps_its_own_letter_case():
    assert errors.did_you_mean("gpu-nod", ["GPU-Node", "head"]) == "; did you mean GPU-Node?"


def test_with_no_near_match_the_choices_are_listed_but_not_without_end():
    assert errors.did_you_mean("x", []) == ""
    assert errors.did_you_mean("x", ["stop", "warn"]) == "; choose from stop, warn"
    assert errors.did_you_mean("x", map(str, range(200))).endswith("22, 23, ...")


def test_another_protocol_is_refused_by_name_but_another_release_is_not():
    check_protocol("node a", PROTOCOL, "99.0")

    with pytest.raises(errors.Conflict, match=r"node a runs Hirsel 99\.0 .* and the controller runs Hirsel"):
        check_protocol("node a", PROTOCOL + 1, "99.0")
