import socket

import pytest

from app.core.errors import Conflict, Invalid
from app.local.data_dir import open_data_dir
from app.local.ports import HOST


def refusal(path):
    with pytest.raises((Invalid, Conflict)) as raised, open_data_dir(path):
        pass
    return str(raised.value)


def test_secrets_are_kept_between_starts_and_differ_between_folders(tmp_path):
    states = []
    for name in ("one", "one", "two"):
        with open_data_dir(tmp_path / name) as data:
            states.append(data.state)

    assert states[0] == states[1] != states[2]


def test_a_folder_serves_one_up_at_a_time(tmp_path):
    with open_data_dir(tmp_path):
        assert "another `ebbtide up` is using" in refusal(tmp_path)


def test_a_side_port_that_is_taken_moves(tmp_path):
    with socket.create_server((HOST, 0)) as other, open_data_dir(tmp_path) as data:
        taken = other.getsockname()[1]
        assert data.port("flower", taken) != taken


@pytest.mark.parametrize(
    ("state", "cause"), [('{"format": 2}', "is in format 2"), ("{", "is damaged")]
)
def test_unreadable_state_is_refused_and_left_as_it_is(tmp_path, state, cause):
    (tmp_path / "state.json").write_text(state)

    assert cause in refusal(tmp_path)
    assert (tmp_path / "state.json").read_text() == state


def test_no_new_password_is_invented_for_an_old_database(tmp_path):
    (tmp_path / "servers").mkdir()

    assert "state.json is missing" in refusal(tmp_path)


def test_a_folder_that_anyone_can_write_to_is_refused(tmp_path):
    tmp_path.chmod(0o777)

    assert "secrets are not safe there" in refusal(tmp_path)


def test_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()

    assert "pass another --data-dir" in refusal(tmp_path / "file")
