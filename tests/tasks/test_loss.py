import itertools
import json
import math

import pytest
import torch
import transformers

from dllm_runner import UserError, evaluate
from dllm_runner.cli.main import main
from dllm_runner.options import Options
from dllm_runner.report.pairing import difference
from dllm_runner.results import Results
from dllm_runner.run.curve import curve
from dllm_runner.run.score import score_run
from dllm_runner.tasks.tables.task import table_task
from tests import dllm_output, tiny
from tests.engine.backends.conftest import autoregressive, server  # noqa: F401

QUIET = {"show_progress": False, "device": "cpu"}
TEXTS = ["The fox is red.", "It is 12", "blue"]
CHAT = [{"role": "user", "content": "What colour is the fox?"}, {"role": "assistant", "content": "red"}]


def expected_nats(network, mask_id, ids, first, block=None, shift=0):
    """The mean of the trainer's loss on ids[first:], over every mask. It runs transformers' network, and not ours.

    With t uniform, a mask of k among n tokens has the weight: the integral of t^k (1 - t)^(n - k) / t.
    """
    total, size = 0.0, block or len(ids)
    for start in range(first // size * size, len(ids), size):
        scored, length = range(max(start, first), min(start + size, len(ids))), start + size
        blocks = torch.arange(length) // size
        attention = torch.where(blocks[:, None] >= blocks, 0.0, -math.inf)[None, None]
        for count in range(1, len(scored) + 1):
            for mask in itertools.combinations(scored, count):
                noised = [mask_id if at in mask or at >= len(ids) else ids[at] for at in range(length)]
                logprobs = network(torch.tensor([noised]), attention)[0].log_softmax(-1)
                nats = -sum(logprobs[at - shift, ids[at]].item() for at in mask)
                total += nats / (count * math.comb(len(scored), count))
    return total


def qwen3(folder):
    model, tokenizer = dllm_output.load(folder)
    mask_id = tiny.load(str(folder))[0].tokenizer.mask_id
    return tokenizer, mask_id, lambda ids, mask: model.lm_head(model.model(ids, attention_mask=mask)[0])


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("trained", [{}, {"block_size": 4}, {"right_shift_logits": True}])
def test_the_loss_on_text_is_the_mean_of_dllms(tmp_path, trained):
    folder = dllm_output.save(tmp_path / "out", steps=[], **trained) / "checkpoint-final"
    tokenizer, mask_id, network = qwen3(folder)
    shift = int(trained.get("right_shift_logits", False))
    opening = [tokenizer.pad_token_id if tokenizer.bos_token is None else tokenizer.bos_token_id] * shift
    documents = [tokenizer(text, add_special_tokens=False).input_ids for text in TEXTS]
    nats = [
        expected_nats(network, mask_id, opening + ids, shift, trained.get("block_size"), shift) for ids in documents
    ]

    scores = evaluate(folder, [{"text": text} for text in TEXTS], mc_num=256, **QUIET)["results"]["rows"]
    assert scores["loss,none"] == pytest.approx(sum(nats) / sum(map(len, documents)), rel=1e-4)
    assert scores["perplexity,none"] == pytest.approx(math.exp(scores["loss,none"]))


@pytest.mark.parametrize("block", [None, 4])
def test_the_loss_on_an_answer_covers_the_tokens_that_dllm_labels(tmp_path, block):
    trained = {"group_by_length": True} | ({"block_size": block} if block else {})
    folder = dllm_output.save(tmp_path / "out", steps=[], **trained) / "checkpoint-final"
    tokenizer, mask_id, network = qwen3(folder)
    prompt, whole = (
        tokenizer(tokenizer.apply_chat_template(chat, tokenize=False, enable_thinking=False, **more)).input_ids
        for chat, more in ((CHAT[:1], {"add_generation_prompt": True}), (CHAT, {}))
    )
    assert len(prompt) % 4, "The blocks of the trainer and of the sampler have to differ."

    file = write(tmp_path / "chats.jsonl", [{"messages": CHAT}])
    loss = evaluate(folder, f"{file}:loss", mc_num=256, **QUIET)["results"]["chats_loss"]["loss,none"]
    expected = expected_nats(network, mask_id, whole, len(prompt), block) / (len(whole) - len(prompt))
    assert loss == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_bert_keeps_its_special_tokens_until_dllm_trains_it_and_a_curves_base_follows(tmp_path):
    (file := tmp_path / "heldout.txt").write_text("blue")
    network = transformers.AutoModelForMaskedLM.from_pretrained(tiny.model("bert"), dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.model("bert"))
    ids = tokenizer("blue", add_special_tokens=False).input_ids
    bare = expected_nats(lambda ids, _: network(ids).logits, tokenizer.mask_token_id, ids, 0) / len(ids)

    training = dllm_output.save(tmp_path / "out", steps=[20], model="bert")
    summary = curve(training, Options(model=tiny.model("bert"), tasks=file, output=tmp_path / "runs", **QUIET))
    assert summary["tasks"]["heldout"]["points"][0]["score"] == pytest.approx(bare, rel=1e-4)
    assert evaluate(tiny.model("bert"), file, **QUIET)["results"]["heldout"]["loss,none"] != pytest.approx(
        bare, rel=0.01
    )


def test_the_command_labels_a_bound_with_its_interval_and_the_run_is_whole(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "heldout.txt").write_text("\n".join(f"The fox is {number}." for number in range(8)))
    write(tmp_path / "chats.jsonl", [{"messages": CHAT}] * 2)
    words = ["run", "--model", tiny.model("llada"), "--tasks", "heldout.txt,chats.jsonl:loss", "--output"]
    assert main([*words, "base"]) == main([*words, "tuned", "--adaptor", tiny.adaptor("llada")]) == 0
    assert "upper bound" in capsys.readouterr().out

    base, tuned = Results.load("base"), Results.load("tuned")
    loss, perplexity = base.task("heldout").scores
    assert (loss.metric, loss.marks, base.task("heldout").higher_wins(loss.metric)) == (
        "loss,none",
        ("upper bound",),
        False,
    )
    assert list(map(math.exp, loss.interval)) == pytest.approx(list(perplexity.interval))
    assert difference([base], [tuned], "heldout", "loss,none").method == "paired bootstrap"

    monkeypatch.chdir(tmp_path / "tuned")  # A recipe and a run folder hold from any working folder.
    saved = base.to_json()["results"]
    assert score_run(tmp_path / "base", {"show_progress": False})["results"] == saved
    assert evaluate(recipe=tmp_path / "base/recipe.yaml", show_progress=False)["results"] == saved


def test_a_comparison_warns_where_the_tokens_differ(tmp_path, capsys):
    llada = tiny.model("llada")
    for name, model, seed in (("first", llada, 0), ("second", llada, 1), ("other", tiny.roberta(), 0)):
        evaluate(model, [{"text": "Zebras graze, quickly."}], tmp_path / name, seed=seed, **QUIET)
    for name, is_warned in (("second", False), ("other", True)):
        assert main(["compare", str(tmp_path / "first"), str(tmp_path / name)]) == 0
        assert ("different numbers of tokens" in " ".join(capsys.readouterr().out.split())) == is_warned


def test_an_autoregressive_models_loss_is_exact(autoregressive):  # noqa: F811
    model = transformers.AutoModelForCausalLM.from_pretrained(autoregressive, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(autoregressive)
    prompt, whole = (
        tokenizer(text, return_tensors="pt").input_ids for text in ("Q: Fox?\nA:", "Q: Fox?\nA: It is red.")
    )
    labels = whole.masked_fill(torch.arange(whole.shape[1]) < prompt.shape[1], -100)

    tasks = {"fox:loss": [{"question": "Fox?", "answer": "It is red."}]}
    results = evaluate(autoregressive, tasks, apply_chat_template=False, **QUIET)
    assert results["results"]["fox_loss"]["loss,none"] == pytest.approx(
        model(whole, labels=labels).loss.item(), rel=1e-4
    )
    assert not results["bounds"].get("fox_loss")


def test_a_server_has_no_tokens_to_count(server):  # noqa: F811
    with pytest.raises(UserError, match="do not have the tokenizer"):
        evaluate(server.url, [{"text": "Hi"}], show_progress=False)


def texts_in(path, as_loss=False, **options):
    return list(table_task(path, Options(**options), pytest.fail, as_loss=as_loss)["custom_dataset"]()["test"]["text"])


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("lines.txt", b"One, two\r\nThree\r\n\r\n", ["One, two", "Three"]),
        ("paragraphs.TXT", b"\xef\xbb\xbfOne\ntwo\n \n\nThree", ["One\ntwo", "Three"]),
        ("table.csv", b'Text\n"One, two"\nThree; four\n', ["One, two", "Three; four"]),
        ("pandas.csv", b",text\n0,One\n1,Two\n", ["One", "Two"]),
        ("one.json", b'{"text": "One"}', ["One"]),
        ("columns.json", b'{"text": ["One", "Two"]}', ["One", "Two"]),
    ],
)
def test_files_of_text(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert texts_in(tmp_path / name) == expected


def test_a_table_with_more_columns_is_text_only_when_asked(tmp_path):
    file = write(tmp_path / "reviews.jsonl", [{"text": "Good", "label": "positive"}])
    with pytest.raises(UserError, match=r"no column 'question'.*add :loss"):
        texts_in(file)
    assert texts_in(file, as_loss=True) == ["Good"]
    assert texts_in(file, as_loss=True, answer_column="label") == ["positive"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.txt", "\n", "is empty"),
        ("export.txt", "Question\tAnswer\nFox?\tred", "Rename it to .csv"),
        ("half.csv:loss", "question,text\nFox?,red", "no column 'answer'"),
        ("piqa:loss", "", "only a table or a text file"),
    ],
)
def test_refusals(tmp_path, name, content, message):
    (tmp_path / name.removesuffix(":loss")).write_text(content)
    with pytest.raises(UserError, match=message):
        evaluate(tiny.model("llada"), tmp_path / name, **QUIET)
