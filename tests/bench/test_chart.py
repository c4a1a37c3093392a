from xml.etree import ElementTree

import pytest

from benchmarks import chart


def test_the_chart_draws_what_the_command_saved(stand_in, bench, tmp_path):
    servers = f"ours={stand_in().url} <peer>={stand_in('no scores').url}"
    decode, _ = bench(f"{servers} --workload decode,teacher --rounds 1")
    saved, output = tmp_path / "bench.json", tmp_path / "chart.svg"
    chart.main([f"8-bit={saved}", str(saved), "--output", str(output)])
    texts = [node.text for node in ElementTree.parse(output).iterfind("{*}text")]
    assert {"8-bit", "bench", "ours", "<peer>", "decode", "scored tokens/s"} <= set(texts)
    assert texts.count(f"{decode['ratio']:.2f}×") == texts.count("<peer>: no result") == 2


@pytest.mark.parametrize("content", ["", "[]", '{"results": []}'])
def test_another_file_is_refused_by_name(tmp_path, capsys, content):
    (tmp_path / "other.json").write_text(content)
    with pytest.raises(SystemExit):
        chart.main([str(tmp_path / "other.json"), "--output", str(tmp_path / "chart.svg")])
    assert "other.json" in capsys.readouterr().err
