import pytest
from click.testing import CliRunner

from rho_fsm.cli import main


@pytest.mark.parametrize("name", main.list_commands(None))
def test_every_commands_help_has_an_example(name):
    _, _, examples = CliRunner().invoke(main, [name, "--help"]).stdout.partition("Example")
    assert f"rho-fsm {name}" in examples
