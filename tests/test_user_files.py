"""Bytes to text, and the limits on YAML."""

import pytest

from dllm_runner import UserError
from dllm_runner.user_files import check_yaml_size, decode, read_yaml_bytes


@pytest.mark.parametrize("text", ["", "?\n", "^_^\n", "½+¼=", "→", "ÀÉÎÕ", "∑=b^~\n", "<?xml encoding='koi8-r'?>é"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_stays_as_written_however_unlike_prose_it_is(text, encoding, caplog):
    assert decode(text.encode(encoding), "The prompt") == text
    assert not caplog.text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_text_with_nuls_is_refused(encoding):
    with pytest.raises(UserError, match=r"The table holds NUL characters.*save it as UTF-8"):
        decode("question,answer\nCafé?,yes\n".encode(encoding), "The table")


@pytest.mark.parametrize(
    "data",
    ["フランスの首都は、どこですか。".encode("shift_jis"), b"\xef\xbb\xbfcaf\xe9", "首都".encode("utf-16") + b"x"],
    ids=["not Windows-1252 either", "not what its mark says", "cut short"],
)
def test_other_bytes_are_refused(data):
    with pytest.raises(UserError, match="The table is not text in UTF-8"):
        decode(data, "The table")


@pytest.mark.parametrize(("text", "encoding", "sample"), [("Café?", "cp1252", "Café?"), ("Москва", "cp1251", "Ìîñêâà")])
def test_reading_as_windows_1252_warns_with_a_sample(caplog, text, encoding, sample):
    assert decode(("Plain.\n" * 99 + text).encode(encoding), "The table").endswith(sample)
    assert "The table was read as Windows-1252" in caplog.text and sample in caplog.text


def aliases(line, count):
    return "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {line.replace('N', f'*a{n}')}\n" for n in range(count))


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (aliases("[N, N, N, N, N, N, N, N, N]", 9), "larger than 4 MiB"),
        (aliases("{<<: [N, N]}", 40), "larger than 4 MiB"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 50}]", "larger than 4 MiB"),
        (aliases("[N]", 200), "nested more than 100 deep"),
        ("[" * 100_000, "nested more than 100 deep"),
        ("a: &a [1, {b: *a}]", "within its own anchor"),
    ],
    ids=["lists", "merges", "long text", "deep by aliases", "deep", "endless"],
)
def test_yaml_that_would_grow_huge_is_refused(document, message):
    with pytest.raises(UserError, match=message):
        check_yaml_size(document)


def test_a_large_file_is_not_read_as_yaml(tmp_path):
    with (tmp_path / "weights.yaml").open("wb") as file:
        file.truncate(2**33)
    with pytest.raises(UserError, match="larger than 4 MiB"):
        read_yaml_bytes(tmp_path / "weights.yaml")


def test_yaml_within_the_limits_is_left_to_its_loader():
    for document in (aliases("[N, N]", 8), "[" * 100 + "]" * 100, "a: [unclosed", "a: *unknown", b"\xff"):
        assert check_yaml_size(document) is None
