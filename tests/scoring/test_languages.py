"""The tolerant reader in MGSM's languages. The replies are model-written."""

import json

import pytest

from dllm_runner.scoring.short_answers import read_answer
from tests.scoring.small_sets import write_lines

GERMAN, ENGLISH = "Wie viel kostet das insgesamt?", "How much is it in all?"


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("Die Antwort lautet 3,5.", "3.5", "5"),
        ("Die Antwort lautet 3.5.", "3.5", "35"),
        ("Die Antwort lautet 8,00 Euro.", "8", "800"),
        ("Die Antwort lautet 2.400.", "2400", "2.4"),
        ("Die Antwort lautet 3,125.", "3.125", "3125"),
        ("Die Antwort lautet: -1.234,50 €", "-1234.5", "1234.5"),
        ("Die Antwort lautet 1,5 Millionen.", "1500000", "1.5"),
        ("Die Antwort lautet 5 Bio-Eier.", "5", "5000000000000"),
        ("Die Antwort lautet 17.\n\nFrage: Ein Korb hat 6 Birnen und 2 Äpfel.", "17", "2"),
        ("Sie hat 17.\n\nFrage: Und 6 plus 2?\nDie Antwort lautet 8.", "17", "8"),
        ("Die Antwort lautet 4 oder 6.", "4, 6", "4"),
        ("Das sind für sie $\\boxed{2{,}5}$ Liter in 3 Tagen.", "2.5", "3"),
        ("Der Punkt ist $(1,2)$, und das ist alles.", "$(1, 2)$", "1.2"),
        ("**Antwort:** 12 Euro\n\nDas waren 3 Schritte.", "12", "3"),
        ("La réponse est 2 400.", "2400", "400"),
        ("La réponse est 1\u202f234\u00a0567,5 euros.", "1234567.5", "567.5"),
        ("Il en reste donc 9.\nQuestion : Combien font 2 et 3 ?", "9", "3"),
        ("La respuesta es 12.500. Son 3 pasos.", "12500", "12.5"),
        ("La respuesta es 70,000.", "70000", "70"),
        ("La respuesta es 3 mil millones.", "3000000000", "3000"),
        ("Ответ — 0,25. Проверим 2 раза.", "0.25", "2"),
        ("Ответ – 18", "18", "-18"),
        ("Ответ: 70 тысяч рублей\n\nЗадача: 2 + 2", "70000", "70"),
        ("Jibu ni 1,250. Kuna hatua 3.\nSwali: 4 na 5?", "1250", "1.25"),
        ("উত্তর হল ১,২০,০০০। ধাপ ৩টি।\nপ্রশ্ন: ৫", "120000", "3"),
        ("উত্তর হলো ২ লাখ ৫০ হাজার।", "250000", "2"),
        ("దశలవారీగా సమాధానం: 16 లో 7 పోతే మిగిలినవి 9. సమాధానం 9. ఇది 2 దశలు.", "9", "16"),
        ("คำตอบคือ ๔๒ บาท ใช้เวลา 3 วัน", "42", "3"),
        ("คำตอบคือ 3 หมื่นบาท", "30000", "3"),
        ("答えは1万2000円です。3日かかります。", "12000", "2000"),
        ("答えは１８です。\n問題：5個", "18", "5"),
        ("答案是4万。", "40000", "4"),
        ("答案是 1.5亿。", "150000000", "1.5"),
        ("答案是3万5千。", "35000", "30000"),
        ("答案是5千克。", "5", "5000"),
        ("答案是一百零五。", "105", "100"),
        ("答案是十八个。", "18", "10"),
        ("一共有18个，每一天都是。", "18", "1"),
        ("答：3个人一共需要18元。", "18", "3"),
        ("所以是 $\\boxed{18个}$。问题：还有2个。", "18", "2"),
    ],
)
def test_a_reply_is_read_in_its_language(reply, right, wrong):
    def says(value):
        return read_answer(reply, [f"${value}$" if ", " in value and "$" not in value else value]).is_right

    assert (says(right), says(wrong)) == (True, False), read_answer(reply, [right]).answer


@pytest.mark.parametrize(
    ("question", "reply", "right", "verdict"),
    [
        (GERMAN, "2.400", "2400", True),
        (ENGLISH, "2.400", "2400", False),
        (GERMAN, "The answer is 2,400.", "2400", True),
        (ENGLISH, "Los Angeles: 1,250", "1250", True),
        (GERMAN, "Es sind 3,50 Euro.", "3,5", True),  # The table's own answer is German.
        (GERMAN, "Es sind 2400 Euro.", "2.400", True),
        (GERMAN, "Die Antwort lautet Bonn.\n\nFrage: Und Köln?", "Bonn", True),
        (GERMAN, "La respuesta es B. A es falsa.", "B", True),
    ],
)
def test_the_question_tells_the_language_of_a_reply_that_shows_none(question, reply, right, verdict):
    assert read_answer(reply, [right], question).is_right is verdict


def test_a_table_declares_no_language(score, tmp_path):
    rows = [("Was ist die Hälfte von 7?", "3.5"), ("200乘以200是多少？", "40000"), ("Was ist die Hälfte von 10?", "5")]
    table = write_lines(tmp_path / "quiz.jsonl", [{"question": question, "answer": right} for question, right in rows])
    replies = ["3,5", "答案是4万。", "Die Antwort lautet 4,5."]
    _, samples = score(table, [{"doc_id": row, "reply": text} for row, text in enumerate(replies)])
    assert [sample["metrics"]["exact_match,tolerant"] for sample in samples] == [1, 1, 0]


@pytest.mark.parametrize("task", ["mgsm_native_cot_de", "mgsm_direct_de"])
def test_mgsm_is_led_by_the_tolerant_reader(score, tmp_path, task):
    replies = {
        "Also $\\boxed{21}$ Euro für 3 Hefte.": 21,
        "Die Antwort lautet **36**.": 36,
        "Die Antwort lautet 8,00 Euro.": 8,
        "Die Antwort lautet -12.": 12,
        "Die Antwort lautet 2,5.": 25,
    }
    (folder := tmp_path / "data/juletxara/mgsm").mkdir(parents=True)
    write_lines(
        folder / "rows.jsonl", [{"question": GERMAN, "answer": None, "answer_number": n} for n in replies.values()]
    )
    files = [{"split": split, "path": "rows.jsonl"} for split in ("train", "test")]
    (folder / "README.md").write_text(
        f"---\n{json.dumps({'configs': [{'config_name': 'de', 'data_files': files}]})}\n---\n"
    )
    lines = [{"doc_id": row, "reply": text} for row, text in enumerate(replies)]
    results, samples = score(task, lines, "--data-dir", tmp_path / "data")
    assert [sample["metrics"][results["primary_metrics"][task]] for sample in samples] == [1, 1, 1, 0, 0]
