import pytest

from dllm_runner import UserError
from dllm_runner.tasks.tables.text_files import decode


@pytest.mark.parametrize("text", ["?\n", "^_^\n", "½+¼=", "→", "ÀÉÎÕ", "∑=b^~\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf8_that_is_mostly_symbols_stays_as_written(text, encoding):
    assert decode(text.encode(encoding), "The prompt") == text


@pytest.mark.parametrize("encoding", ["gbk", "cp1251"])
def test_a_russian_table_in_an_old_code_page_is_refused(encoding):
    with pytest.raises(UserError, match="The table is not text in UTF-8"):
        decode(("question,answer\nСтолица России?,Москва\n" * 7).encode(encoding), "The table")
