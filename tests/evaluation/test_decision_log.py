import io
from datetime import datetime

import numpy as np
import pytest

from banditd.csv_input.errors import CsvInputError
from banditd.evaluation import read_log

EXPORT_CSV = """decision_id,decided_at,variant,probability,reward,converted,closed,context.device
a,2026-03-02T10:00:00+00:00,orange,0.25,19.9,true,true,mobile
b,2026-03-01T10:00:00Z,'=blue,0.75,0,false,true,desktop
c,2026-03-09T10:00:00+00:00,green,0.5,0,false,false,mobile
d,2026-03-03T10:00:00+00:00,orange,0.5,,false,TRUE,Mobile
"""


def read_log_text(text, **options):
    return read_log(io.BytesIO(text.encode()), **options)


def test_service_export_is_read_with_defaults_and_excludes_open_decisions():
    log = read_log_text(EXPORT_CSV)
    assert [log.variants[index] for index in log.variant] == ["orange", "=blue", "orange"]
    assert log.probability.tolist() == [0.25, 0.75, 0.5]
    np.testing.assert_equal(log.reward, [19.9, 0, np.nan])
    assert log.context["device"][log.segment].tolist() == ["mobile", "desktop", "mobile"]
    assert log.still_open == 1


def test_include_open_and_since_select_decisions():
    log = read_log_text(EXPORT_CSV, include_open=True, since=datetime(2026, 3, 3))
    assert [log.variants[index] for index in log.variant] == ["green", "orange"]


def test_custom_column_names_are_read():
    text = "Item;Slot;Age;Click;Score\n7;1;old;1;0,5\n8;2;old;;0,125\n7;1;young;0;0,5\n"
    log = read_log_text(
        text,
        variant="item",
        reward="click",
        probability="score",
        context=["slot", "age"],
        empty_reward="zero",
    )
    assert log.reward.tolist() == [1, 0, 0]
    assert log.context["slot"][log.segment].tolist() == ["1", "2", "1"]
    assert log.context["age"][log.segment].tolist() == ["old", "old", "young"]


@pytest.mark.parametrize("probability", ["0", "-0.2", "1.5", "", "1e-300", "inf", "half"])
def test_invalid_probability_is_rejected_with_row_and_column(probability):
    with pytest.raises(CsvInputError, match="row 3, column 'probability'"):
        read_log_text(f"variant,probability,reward\nblue,0.5,1\nblue,{probability},0\n")


def test_empty_reward_is_rejected_when_its_meaning_is_unspecified():
    with pytest.raises(CsvInputError, match=r"row 2, column 'reward'.*--empty-reward"):
        read_log_text("variant,probability,reward\nblue,0.5,\n")


def test_closed_column_is_ignored_outside_the_service_export():
    log = read_log_text("variant,probability,reward,closed\na,0.5,9,true\nb,0.5,0,false\nb,0.5,0,lost\n")
    assert (log.reward.tolist(), log.still_open) == ([9, 0, 0], 0)


def test_usual_column_names_and_any_letter_case_are_read():
    text = "Date,Variation,Propensity,Converted\n1.3.26,Blue,0.5,yes\n2.3.26,blue,0.5,no\n3.3.26,BLUE,1,y\n"
    log = read_log_text(text, since=datetime(2026, 3, 2))
    assert (log.variants, log.reward.tolist()) == (["Blue"], [0, 1])


def test_service_export_keeps_variants_that_differ_in_letter_case():
    assert read_log_text(EXPORT_CSV.replace("'=blue", "Orange")).variants == ["Orange", "orange"]


def test_total_row_is_left_out():
    log = read_log_text("variant,probability,reward\na,0.5,2\nb,0.5,3\na,0.5,1\nb,0.5,0\nTotal,2,6\n")
    assert log.reward.tolist() == [2, 3, 1, 0]
