import pytest

from plait.configs.errors import UserError, run_command


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [(UserError("no such key"), 2, "no such key"), (MemoryError(), 2, "out of memory"), (KeyboardInterrupt(), 130, "")],
)
def test_ordinary_endings_become_statuses(capsys, error, status, said):
    def main(argv):
        raise error

    with pytest.raises(SystemExit) as ending:
        run_command(main, [])
    assert ending.value.code == status
    assert said in capsys.readouterr().err
