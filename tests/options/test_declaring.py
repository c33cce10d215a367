"""The one grammar for name=value."""

import pytest

from dllm_runner.errors import UserError
from dllm_runner.options import Options
from dllm_runner.options.declaring import split_pairs


@pytest.mark.parametrize(
    ("text", "pairs"),
    [
        ("a=1 b=two words", {"a": "1", "b": "two words"}),
        (" a = 1,\r\n--b-c=5; d=\n", {"a": "1", "b-c": "5", "d": ""}),
        ('a="x, b=1" c=2', {"a": '"x, b=1"', "c": "2"}),
        (r'a="\"hi, b=1",c=2', {"a": r'"\"hi, b=1"', "c": "2"}),
        (r'a="C:\data\" b="x"', {"a": r'"C:\data\"', "b": '"x"'}),
        ('a={"x": "y z=1"} b=[1, 2]', {"a": '{"x": "y z=1"}', "b": "[1, 2]"}),
        ('a="x","y" b=it\'s', {"a": '"x","y"', "b": "it's"}),
        ("a=see b.c=1", {"a": "see b.c=1"}),
    ],
)
@pytest.mark.parametrize("separator", ",;")
def test_a_value_ends_before_the_next_name(text, pairs, separator):
    assert dict(split_pairs(text, separator)) == pairs


def test_the_other_separator_stays_in_the_value():
    assert dict(split_pairs("a=b=1,c=2;d=3", ";")) == {"a": "b=1,c=2", "d": "3"}
    assert dict(split_pairs("a=x;b=1,c=,", ",")) == {"a": "x;b=1", "c": ","}
    assert dict(split_pairs("a=1,2; b.c=3", ";", dotted_names=True)) == {"a": "1,2", "b.c": "3"}


def test_an_options_pairs_are_typed_unless_they_are_quoted():
    text = 'count=4,exact=true order=left to right, id="4" body={"stop": "x,y=1"} sizes=(1, 2)'
    typed = {"count": 4, "exact": True, "order": "left to right", "id": "4", "body": {"stop": "x,y=1"}, "sizes": [1, 2]}
    assert Options(sampler_args=text).sampler_args == typed


@pytest.mark.parametrize("text", ["0.9", "count 4", "a=1\nb"])
def test_text_without_a_name_is_refused(text):
    with pytest.raises(UserError, match="name=value"):
        Options(sampler_args=text)
