"""Whatever `--models-file` holds, it is read, or refused with a `ConfigError`."""

import pytest

from tests.checkpoints import mutations
from tests.fuzz.damage import COUNT, scribble, survive
from truestep import ConfigError
from truestep.config import EngineConfig, Limits
from truestep.declarations import declarations
from truestep.roster import RosterSettings, read_roster

pytestmark = pytest.mark.slow

FILE = b"""version = 1
[models.embedder]
model = "folder"
aliases = ["small"]
lora_modules = { sql = "adapter" }
[models.chat]
"""
KEYS = [*declarations(EngineConfig), *declarations(Limits), "model", "aliases", "keep_alive"]
VALUES = ["0", "-1", "3", "0.5", "1e400", "nan", "-inf", "9" * 400, "9" * 5000]
VALUES += ["true", "1979-05-27", "07:32:00"]
VALUES += ['""', '"x"', '"\\u0000"', '"-1"', '"²"', '"1e999h"', '"nanGiB"', f'"{"9" * 5000}"', '"cuda:x"']
VALUES += ["[]", "[0]", '["x"]', "[[]]", "[true]", "{}", "{ a = 1 }", '{ "" = "" }', "{ a = 1979-05-27 }"]


@pytest.fixture
def use(tmp_path):
    def read(data):
        (tmp_path / "models.toml").write_bytes(data)
        read_roster([], RosterSettings(models_file=str(tmp_path / "models.toml")), {})

    return read


def test_every_key_with_every_kind_of_value(use):
    faults = []
    for line in (f"{key} = {value}" for key in KEYS for value in VALUES):
        try:
            use(FILE + line.encode())
        except ConfigError:
            pass
        except Exception as error:
            faults.append(f"{line:.60}: {error!r:.100}")
    assert not faults, "\n".join(faults)


def test_damaged_bytes(use):
    survive(FILE, (scribble, mutations.truncate), use, ConfigError, 10 * COUNT)
