"""The arguments here are those of the commands in the LLaDA, Dream and dllm repositories, on the tiny models."""

import shutil

import pytest
from lm_eval.api.instance import Instance
from lm_eval.utils import simple_parse_args_string

from dllm_runner import UserError
from dllm_runner.engine.task_settings import resolve_sampling
from dllm_runner.integrations.lm_eval_cli import CommandLineLM
from tests import tiny

LLADA, DREAM, BERT = map(tiny.model, tiny.FAMILIES)


def build(name, arguments, typed=None, **flags):
    if "{" in arguments:
        checkpoint = tiny.load(LLADA)[0]
        eos, eot = checkpoint.special("eos")[0], checkpoint.tokenizer.special_ids["<|eot_id|>"]
        arguments = arguments.format(eos=eos, eot=eot, mask=checkpoint.tokenizer.mask_id)
    call = {"apply_chat_template": False, "gen_kwargs": {}, "max_batch_size": None, "torch_random_seed": 1234}
    call |= {"model": name, "model_args": simple_parse_args_string(arguments), **flags}
    return CommandLineLM(call, {"device": "cpu"} | (typed or {}))


def settings(model, **asked):
    """As decoded, for a task that has settings of its own."""
    task = {"max_gen_toks": 77, "temperature": 0.7, "top_p": 0.5, "top_k": 5} | asked
    sampling = resolve_sampling(model.options, task, model._checkpoint.family)
    return model.options.given() | {name: getattr(sampling, name) for name in sampling.__dataclass_fields__}


def canvas(length, steps, block, **others):
    return {"max_new_tokens": length, "steps": steps, "block_length": block, **others}


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("llada_dist", f"model_path={LLADA},cfg=0.5,is_check_greedy=False,mc_num=1", {"cfg_scale": 0.5, "mc_num": 1}),
        ("llada_dist", f"model_path={LLADA},gen_length=64,steps=32,block_length=8", canvas(64, 32, 8, temperature=0)),
        ("llada_dist", f"model_path={LLADA},mask_id={{mask}}", canvas(1024, 1024, 1024, top_p=1, top_k=0)),
        (
            "llada",
            f"pretrained={LLADA},max_new_tokens=64,steps=64,block_size=16,cfg_scale=0.0,"
            "suppress_tokens=[],begin_suppress_tokens=[{eos};{eot}]",
            canvas(64, 64, 16, logits_eos_inf=False, confidence_eos_eot_inf=True),
        ),
        (
            "llada",
            f"pretrained={LLADA},suppress_tokens=[{{eos}}],begin_suppress_tokens=[]",
            {"logits_eos_inf": True, "confidence_eos_eot_inf": False},
        ),
        (
            "dream",
            f"pretrained={DREAM},max_new_tokens=512,diffusion_steps=256,temperature=0.2,top_p=0.95,"
            "add_bos_token=true,escape_until=true",
            canvas(512, 256, 512, temperature=0.2, top_p=0.95, until=(), remasking="entropy"),
        ),
        ("dream", f"pretrained={DREAM},alg_temp=0.0", canvas(128, 128, 128, temperature=0, top_p=1)),
        (
            "dream",
            f"pretrained={DREAM},alg=maskgit_plus,classifier_free_guidance=1.5",
            {"remasking": "low_confidence", "cfg_scale": 0.5},
        ),
        (
            "diffllm",
            f'pretrained={DREAM},trust_remote_code=True,dtype="bfloat16"',
            canvas(128, 32, 128, temperature=0.1, top_p=0.9, mc_num=32, dtype="bfloat16"),
        ),
        ("diffllm", f"pretrained={DREAM},diffusion_steps=64,top_p=None", {"mc_num": 64, "top_p": 1}),
        (
            "llada_dist",
            f"model_path={LLADA},gen_length=64,steps=2,block_length=32,use_cache=True,threshold=0.9,show_speed=True",
            {"cache": "prefix", "threshold": 0.9, "block_length": 32},
        ),
        ("llada_dist", f"model_path={LLADA},use_cache=True,dual_cache=True,factor=1.0", {"cache": "dual", "factor": 1}),
        ("llada_dist", f"model_path={LLADA},use_cache=False,dual_cache=True,save_dir=x", {"cache": "none"}),
        (
            "dream",
            f"pretrained={DREAM},add_bos_token=true,alg=entropy,threshold=0.9,use_cache=true,show_speed=True",
            canvas(128, 128, 32, cache="prefix", threshold=None, remasking="entropy"),
        ),
        (
            "dream",
            f"pretrained={DREAM},diffusion_steps=4,alg=confidence_threshold,use_cache=true,dual_cache=true",
            {"cache": "dual", "threshold": 0.9, "block_length": 32, "remasking": "low_confidence"},
        ),
        ("dream", f"pretrained={DREAM},alg=confidence_threshold,threshold=0.8", {"cache": "none", "threshold": 0.8}),
        ("bert", f"pretrained={BERT},max_new_tokens=256,steps=256,block_size=32", canvas(256, 256, 32)),
        ("dllm", f"model={LLADA},peft={tiny.adaptor('llada')}", canvas(77, 77, 32, adaptor=tiny.adaptor("llada"))),
    ],
)
def test_arguments_mean_what_they_mean_to_their_authors(name, arguments, expected):
    found = settings(build(name, arguments))
    assert {key: found[key] for key in expected} == expected


def test_trust_in_data_sets_is_no_trust_in_a_checkpoint():
    """lm-eval adds this argument itself, for its flag --trust_remote_code."""
    with pytest.raises(UserError, match="runs the Python in"):
        build("dllm", f"model={LLADA},model_type=custom,trust_remote_code=True")
    assert not build("dllm", f"model={LLADA},trust_remote_code=True").options.trust_remote_code


@pytest.mark.parametrize(
    ("name", "arguments", "flags", "message"),
    [
        ("dream", f"pretrained={DREAM},alg_temp=0.5", {}, "only alg_temp=0"),
        ("dream", f"pretrained={DREAM},nll_type=ar_ftb", {}, "only nll_type=mc"),
        ("dream", f"pretrained={DREAM},add_bos_token=False", {}, "without the chat template"),
        ("dream", f"pretrained={DREAM},add_bos_token=True", {"apply_chat_template": True}, "add_bos_token=False"),
        ("dream", f"pretrained={DREAM},right_shift_logits=False", {}, "right_shift_logits=True"),
        ("dream", f"pretrained={DREAM},steps=8,diffusion_steps=9", {}, "set the same thing"),
        ("dream", f"pretrained={LLADA}", {}, "is a llada model"),
        ("llada", f"pretrained={LLADA},suppress_tokens=[7]", {}, r"Pass suppress_tokens=\[\d+\]"),
        ("llada", f"pretrained={LLADA},begin_suppress_tokens=[{{eos}}]", {}, r"Pass begin_suppress_tokens=\[\d+;\d+"),
        ("llada", f"pretrained={LLADA},suppress_tokens=eos", {}, "must be token ids"),
        ("llada_dist", f"model_path={LLADA},mask_id=0", {}, "Pass mask_id="),
        ("llada_dist", f"model_path={LLADA},gen_lenght=8", {}, "Did you mean 'gen_length'"),
        ("llada_dist", f"model_path={LLADA},use_cache=True,cache=dual", {}, "set the same thing"),
        ("dllm", f"model={LLADA},num_fewshot=2", {}, "option of a run"),
        ("dllm", f"model={LLADA},apply_chat_template=True", {}, "--apply_chat_template"),
        ("dllm", f"model={LLADA}", {"apply_chat_template": "rag"}, "chat_template=FILE"),
        ("dllm", f"model={LLADA}", {"gen_kwargs": {"num_beams": 4}}, "no use for num_beams"),
    ],
)
def test_what_cannot_be_honoured_is_refused(name, arguments, flags, message):
    with pytest.raises(UserError, match=message):
        build(name, arguments, **flags)


def test_fast_dllm_alone_puts_an_instruct_models_prompt_in_a_user_turn(tmp_path):
    shutil.copytree(LLADA, instruct := tmp_path / "LLaDA-Instruct")
    arguments = f"model_path={instruct},gen_length=32,steps=32,block_length=32"

    def reply(model, prompt="What is 2 + 3?", **doc):
        return model.generate_until([Instance("generate_until", doc, (prompt, {"until": ["5"]}), 0)])

    chat = build("llada_dist", arguments, apply_chat_template=True)
    expected = reply(chat, chat.apply_chat_template([{"role": "user", "content": "What is 2 + 3?"}]))
    fast, plain = build("llada_dist", f"{arguments},show_speed=True"), build("llada_dist", arguments)
    assert reply(fast) == expected != reply(plain)
    assert "5" in reply(fast, task_id="HumanEval/0")[0]
    assert fast.digest != plain.digest


def test_gen_kwargs_beat_a_model_names_defaults():
    asked = {"max_gen_toks": 16, "temperature": 0.3}
    found = settings(build("llada", f"pretrained={LLADA}", gen_kwargs=asked), **asked)
    assert (found["max_new_tokens"], found["temperature"], found["top_p"]) == (16, 0.3, 1)


@pytest.mark.parametrize(
    ("typed", "flags", "expected"),
    [
        ({}, {}, (None, None)),
        ({"batch_size": "8", "seed": [1, 2, 3, 4]}, {"torch_random_seed": 3}, (8, 3)),
        ({"batch_size": "auto:4"}, {"max_batch_size": 16}, (16, None)),
    ],
)
def test_only_typed_flags_reach_the_model(typed, flags, expected):
    options = build("dllm", f"model={LLADA}", typed, **flags).options
    assert (options.batch_size, options.seed) == expected


def test_is_check_greedy_turns_off_only_that():
    request = Instance("loglikelihood", {}, ("Q: What colour is the cat?\nA:", " It is red."), 0)
    checking, skipping = (build("llada_dist", f"model_path={LLADA},is_check_greedy={on}") for on in (True, False))
    ((with_it, greedy),) = checking.loglikelihood([request])
    assert greedy
    assert skipping.loglikelihood([request]) == [(pytest.approx(with_it, abs=1e-3), False)]
    assert checking.digest != skipping.digest
