from dllm_runner.scoring.diagnosis import Diagnosis


def warnings_after_each(replies):
    diagnosis, warnings = Diagnosis("task", lambda _: False), []
    for number, reply in enumerate(replies, 1):
        diagnosis.add({"replies": [reply], "finish_reasons": ["end"], "extracted": {}}, "none")
        warnings.append(diagnosis.new_warnings(finished=number == len(replies)))
    return warnings


def test_a_bad_start_is_no_reason_to_warn():
    assert not any(warnings_after_each(["", ""] + ["4"] * 28))


def test_a_common_fault_is_reported_once_and_before_the_end():
    assert [number for number, new in enumerate(warnings_after_each([""] * 30), 1) if new] == [20]
