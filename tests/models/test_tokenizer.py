import json
import shutil

import pytest

from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.options import Options
from tests import tiny

CHAT = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "Q1"},
    {"role": "assistant", "content": "A1"},
    {"role": "user", "content": "Q2"},
]


def tokenizer_of(model, **options):
    return open_checkpoint(Options(model=model, **options)).tokenizer


def test_dreams_real_tokenizer(shared):
    tokenizer = tokenizer_of(shared / "hub-files" / "Dream-v0-Instruct-7B")
    cases = tiny.read_lines(shared / "hub-files" / "dream-tokens.jsonl")

    assert [tokenizer.backend.encode(case["text"]).ids for case in cases] == [case["ids"] for case in cases]
    assert tokenizer.render_chat([{"role": "user", "content": "Hi"}]) == cases[-1]["text"]
    assert (tokenizer.mask_id, tokenizer.special_id("bos")) == (151666, 151665)


def test_lladas_real_template_leaves_a_prefix_open(shared, tmp_path):
    config = json.loads((shared / "hub-files" / "LLaDA-8B-Instruct" / "tokenizer_config.json").read_text())
    (tmp_path / "real.jinja").write_text(config["chat_template"])
    tokenizer = tokenizer_of(tiny.model("llada"), chat_template=tmp_path / "real.jinja")

    rendered = tokenizer.render_chat([*CHAT[3:], {"role": "assistant", "content": "So:"}], add_generation_prompt=False)
    assert rendered == tokenizer.render_chat(CHAT[3:]) + "So:"


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_prefix_stays_open(family):
    tokenizer = tokenizer_of(tiny.model(family))

    rendered = tokenizer.render_chat([*CHAT, {"role": "assistant", "content": "So:"}], add_generation_prompt=False)
    assert rendered == tokenizer.render_chat(CHAT) + "So:"


def test_berts_built_in_template():
    assert tokenizer_of(tiny.model("bert")).render_chat(CHAT) == (
        "[SYS]\nS\n[/SYS]\n\n[Question]\nQ1\n[/Question]\n\n[Answer]\nA1\n[/Answer]\n\n"
        "[Question]\nQ2\n[/Question]\n\n[Answer]\n"
    )


@pytest.mark.parametrize("model", [*map(tiny.model, tiny.FAMILIES), tiny.UNCASED, "roberta"])
def test_text_that_spells_the_mask_stays_text(model):
    tokenizer = tokenizer_of(tiny.named(model))
    mask, other = tokenizer.backend.id_to_token(tokenizer.mask_id), tokenizer.specials["pad"]

    ids = tokenizer.encode(f"a {mask} b{other}")
    assert tokenizer.mask_id not in ids
    assert ids[-1] == tokenizer.special_id("pad")
    assert tokenizer.decode(ids).replace(" ", "").lower() == f"a{mask}b".lower()


def test_a_trainers_saved_truncation_is_dropped(tmp_path):
    shutil.copytree(tiny.model("llada"), tmp_path, dirs_exist_ok=True)
    backend = tokenizer_of(tmp_path).backend
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    backend.save(str(tmp_path / "tokenizer.json"))

    assert tokenizer_of(tmp_path).encode("0123456789") == tokenizer_of(tiny.model("llada")).encode("0123456789")


@pytest.mark.parametrize(("model", "text"), [(tiny.model("llada"), "The 床前 cat 😀."), (tiny.UNCASED, "unmask it")])
def test_pieces_join_into_the_text(model, text):
    tokenizer = tokenizer_of(model)
    ids = tokenizer.encode(text)

    pieces = tokenizer.pieces(list(ids))
    assert (len(pieces), "".join(pieces)) == (len(ids), text)
