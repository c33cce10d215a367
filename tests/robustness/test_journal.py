"""Seeded properties of the journal: whatever was written whole comes back, and nothing else."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dllm_runner.errors import OtherRunError, UserError
from dllm_runner.results.answers import Answer, Cost, Trace
from dllm_runner.results.journal import Journal, Label, SavedJournal

MODEL, SETTINGS = {"model": "abc"}, {"sums": {"steps": 4, "until": ("\n",)}}

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
texts = st.text(st.sampled_from('a "\\\n\r\0\x1b\x85\u2028é😀\ud83d'), max_size=6)
costs = st.builds(Cost, st.integers(0, 10**12), seconds=st.floats(0, 1e6))
traces = st.builds(lambda text: Trace([1, None], [text, None], [0, None], [0.5, None]), texts)
answer_lists = st.lists(
    st.builds(Answer, st.just("end"), costs, text=texts, trace=traces)
    | st.builds(
        Answer, st.just("exact"), costs, loglikelihood=st.floats(-1e30, 0), is_greedy=st.none() | st.booleans()
    ),
    min_size=1,
    max_size=5,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("journal") / "journal.jsonl"


def session(path, answers=(), model=MODEL, task_settings=SETTINGS):
    """Open the journal, add the answers that it lacks, and return those that it had."""
    journal = Journal(path, model, task_settings)
    for number, answer in enumerate(answers):
        if str(number) not in journal.saved:
            journal.append(Label(str(number), "sums", number, 0, 0), answer)
    journal.close()
    return journal.saved


def written(path, answers):
    path.unlink(missing_ok=True)
    session(path, answers)
    return path.read_bytes()


def as_saved(answers):
    return {str(number): replace(answer, trace=None) for number, answer in enumerate(answers)}


@seeded
@given(answers=answer_lists, cuts=st.lists(st.floats(0, 1), max_size=3), zeros=st.sampled_from([0, 0, 7]))
def test_cut_anywhere_it_keeps_the_whole_records_and_grows_back_the_same(path, answers, cuts, zeros):
    whole = written(path, answers)
    for cut in cuts:
        kept = whole[: round(cut * len(whole))]
        path.write_bytes(kept + bytes(zeros))  # After a power cut, a file can end in zeros.
        assert session(path, answers) == as_saved(answers[: max(kept.count(b"\n") - 2, 0)])
        assert path.read_bytes() == whole
    assert session(path) == as_saved(answers)
    saved = SavedJournal.read(path)
    assert list(map(saved.with_trace, saved.answers)) == answers


@seeded
@given(answers=answer_lists, data=st.data())
def test_a_damaged_line_is_named_and_costs_only_itself(path, answers, data):
    lines = written(path, [*answers, answers[0]]).splitlines(keepends=True)
    number = data.draw(st.integers(3, len(lines) - 1))
    line, record = lines[number - 1], json.loads(lines[number - 1])
    damaged = [line[:20], bytes(30), b"\xff\xfe", b"[]", b"7", b"{}", line[:-1].replace(b'"cost"', b'"lost"')]
    damaged += [json.dumps(record | change).encode() for change in ({"answer": None}, {"key": []})]
    path.write_bytes(
        content := b"".join([*lines[: number - 1], data.draw(st.sampled_from(damaged)) + b"\n", *lines[number:]])
    )
    with pytest.raises(UserError, match=f"Line {number} .* Delete that line"):
        session(path)
    assert path.read_bytes() == content
    saved = SavedJournal.read(path, skip_damaged=True)  # As a report reads it.
    others = [*answers[: number - 3], *answers[number - 2 :], answers[0]]
    assert list(map(saved.with_trace, saved.answers)) == others

    path.write_bytes(b"".join(lines[: number - 1] + lines[number:]))
    assert len(session(path)) == len(answers)


@seeded
@given(answers=answer_lists, name=st.sampled_from(["steps", "until", "new"]), value=st.integers(5) | texts)
def test_any_other_setting_is_refused_by_name_and_changes_nothing(path, answers, name, value):
    whole = written(path, answers)
    with pytest.raises(OtherRunError, match=f"other settings for sums: {name} was"):
        session(path, task_settings={"sums": SETTINGS["sums"] | {name: value}})
    with pytest.raises(OtherRunError, match=f"another model: {name} was"):
        session(path, model=MODEL | {name: value})
    assert path.read_bytes() == whole


def test_a_task_with_no_answers_yet_may_change_its_settings(path):
    """As when it ran out of memory, and the message asked for a shorter canvas."""
    answers = [Answer("end", text="5")]
    written(path, answers)
    for steps in (512, 256):
        assert session(path, task_settings=SETTINGS | {"long": {"steps": steps}}) == as_saved(answers)
    assert SavedJournal.read(path).settings["long"] == {"steps": 256}


def test_keys_from_a_later_release_of_this_format_are_ignored(path):
    answers = [Answer("end", text="5")]
    path.write_bytes(
        written(path, answers).replace(b'"seconds"', b'"joules":1,"seconds"').replace(b'"text"', b'"x":1,"text"')
    )
    assert session(path) == as_saved(answers)


def test_a_setting_that_an_older_journal_lacks_is_no_change_while_it_is_off(path):
    answers = [Answer("end", text="5")]
    whole = written(path, answers)
    later = {"sums": SETTINGS["sums"] | {"sampler": None, "thinks": False}}
    assert session(path, model=MODEL | {"code": None}, task_settings=later) == as_saved(answers)
    assert path.read_bytes() == whole


def test_a_cost_or_a_trace_may_have_fewer_or_more_fields():
    trace = {"tokens": [1], "pieces": ["a"], "steps": [0], "confidences": [1.0]}
    answer = Answer.from_dict({"finish_reason": "end", "text": "a", "cost": {"seconds": 2}, "trace": trace | {"x": []}})
    assert (answer.cost, answer.trace) == (Cost(seconds=2), Trace(**trace))


@pytest.mark.parametrize("names_versions", [True, False])
def test_a_corrected_algorithm_outdates_its_own_answers_and_no_others(path, names_versions):
    old, new, likelihood = Answer("end", text="old"), Answer("end", text="new"), Answer("exact", loglikelihood=-1.0)
    whole = written(path, [old, likelihood])
    if not names_versions:
        path.write_bytes(unversioned := whole.replace(b',"algorithms":{"generation":1,"likelihood":1}', b""))
        assert unversioned != whole
    corrected = {"generation": 2, "likelihood": 1}

    journal = Journal(path, MODEL, SETTINGS, corrected)
    assert (journal.saved, journal.outdated) == ({"1": likelihood}, {"0"})
    journal.append(Label("0", "sums", 0, 0, 0), new)
    journal.close()

    journal = Journal(path, MODEL, SETTINGS, corrected)
    journal.close()
    assert (journal.saved, journal.outdated) == ({"0": new, "1": likelihood}, set())
