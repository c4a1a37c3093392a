import pytest

from truestep.errors import ConfigError
from truestep.textfiles import is_damaged, read_lines, read_text

TEXT = '# é\nname = "🦩\u2028龘"\n\nlast\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
def test_every_way_of_saving_gives_the_same_text(tmp_path, encoding, bom):
    for ending in ("\n", "\r\n", "\r"):
        for text in (TEXT, TEXT.rstrip()):
            (tmp_path / "f").write_bytes((bom + text.replace("\n", ending)).encode(encoding))
            assert read_text(tmp_path / "f") == TEXT


def test_bad_bytes_spoil_only_their_line(tmp_path):
    (path := tmp_path / "f").write_bytes(b"a\n" + "é\n".encode("cp1252") + "\ufeffb\ufffd\n".encode())
    assert [is_damaged(line) or line for line in read_lines(path)] == ["a", True, "b\ufffd"]
    with pytest.raises(ConfigError, match=r"line 2 .* save the file as UTF-8"):
        read_text(path)
    path.write_bytes("a\nbc".encode("utf-16")[:-1])
    assert [is_damaged(line) or line for line in read_lines(path)] == ["a", True]


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read .*absent: No such file"):
        read_text(tmp_path / "absent")
