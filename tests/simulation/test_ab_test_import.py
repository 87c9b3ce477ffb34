import io

import pytest

from banditd.csv_input.errors import CsvInputError
from banditd.simulation import past_test

HEADER = "variant,visitors,conversions\n"


def read_world(text, **options):
    return past_test(io.BytesIO(text.encode()), **options)


def get_means(world):
    return dict(zip(world.ids, world.pooled_values[0].tolist(), strict=True))


def build_rows(template, **values):
    """Return a row of `template` for each index of the lists in `values`, with that index as `index`."""
    rows = enumerate(zip(*values.values(), strict=True))
    return "".join(template.format(index=index, **dict(zip(values, row, strict=True))) for index, row in rows)


@pytest.mark.parametrize(
    "text",
    [
        "Variation,Visitors,Conversions\nred,400,12\ngreen,600,30\n",
        "Test Group;Unique Users;# of Purchases;Conversion (%)\nred;400;12;3\ngreen;600;30;5\n",
        "variationName,impressions,clicks\nred,400,12\ngreen,600,30\n",
        "variant id,variant name,sessions,users,clicks,orders\n7,red,900,400,80,12\n8,green,900,600,70,30\n",
        ",variant,visitors,conversions,note\n0,red,100,2,slow\n1,Red,300,10,\n2,green,600,30,new\n",
        HEADER + "Total,1000,42\nred,400,12\ngreen,600,30\n",
        HEADER + "red,400,12\n合計,1000,42\ngreen,600,30\n",
        HEADER + "red,400,12\ngreen,600,30\n,1000,42\n",
        HEADER + "All users,1000,42\nred,400,12\ngreen,600,30\nEnsemble,1000,42\n",
        HEADER + "red,400,12\ngreen,600,30\nAverage,500,21\n",
        "segment," + HEADER + "x,red,100,3\ny,red,100,3\nz,red,200,6\nx,green,600,30\n",
        HEADER + "All visitors,990,41\nred,400,12\ngreen,600,30\n",
        HEADER + "red,400,12\nred Total,400,12\ngreen,600,30\ngreen Total,600,30\nGrand Total,1000,42\n",
        "day," + HEADER + "1,red,100,2\n1,green,300,9\n1,both,400,11\n"
        "2,red,300,10\n2,green,300,21\n2,both,600,31\n",
        "device," + HEADER + "phone,red,200,6\npc,red,200,6\nany,red,400,12\nphone,green,600,30\n",
        "when," + HEADER + "1 May 2026,red,200,6\n2 May 2026,red,200,6\n"
        "1 May 2026,green,600,30\nTotal,,1000,42\n",
        "metric," + HEADER + "purchase,red,400,12\npurchase,green,600,30\n",
    ],
)
def test_summary_gives_same_world_in_each_form(text):
    world = read_world(text)
    assert (get_means(world), world.visitors) == (pytest.approx({"red": 0.03, "green": 0.05}), 1_000)


@pytest.mark.parametrize(
    "rows",
    [
        "control,2000,100\na,1000,50\nb,1000,50\n",
        "a,2000,90\nb,1000,50\nc,1000,50\n",
        "control,1000,50\nshow all,1000,80\nshow none,100,8\n",
        "monthly,1000,50\nweekly,1000,60\ntotal price,1000,50\n",
    ],
)
def test_variant_is_kept_when_it_only_resembles_a_total(rows):
    assert len(read_world(HEADER + rows).ids) == 3


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("metric", "ab"),
        ("Goal Name", "ab"),
        ("experiment_id", "12"),
        ("test", "12"),
        ("what", "ab"),
        ("step", "12"),
    ],
)
def test_metrics_and_tests_are_summed_only_on_request(column, values):
    rows = "{0},red,100,5\n{0},green,100,8\n{1},red,100,41\n{1},green,100,30\n".format(*values)
    text = f"{column},{HEADER}{rows}"
    with pytest.raises(CsvInputError, match=f"the column '{column}'.*--where"):
        read_world(text)
    assert read_world(text, where={column: values[0]}).rates == [0.05, 0.08]
    assert read_world(text, sum_over=[column]).rates == [0.23, 0.19]


def test_tests_are_not_merged_when_their_variants_differ():
    with pytest.raises(CsvInputError, match="the column 'test'"):
        read_world(f"test,{HEADER}x,a,100,5\nx,b,100,8\ny,c,100,4\ny,d,100,3\n")


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("user_id,variant,converted", "{index},{variant},{reward:d}"),
        ("Group,Purchased", "{variant},{reward}"),
        ("Group,Purchased,Mood", "{variant},{reward},m{reward}"),
        ("userId,timestamp,test group,sessions,has_converted", "u{index},2026-05-01,{variant},7,{reward}"),
        ("arm,country,revenue,conversion", "{variant},c{index},{index},{reward:d}"),
    ],
)
def test_rows_of_users_give_rates_with_control_first(header, template):
    rows = build_rows(template + "\n", variant=["b", "control"] * 4, reward=[True] * 3 + [False] * 5)
    world = read_world(f"{header}\n{rows}")
    assert (world.ids, world.rates, world.visitors) == (("control", "b"), [0.25, 0.5], 8)


@pytest.mark.parametrize(
    ("column", "cells", "expected_type", "expected_means"),
    [
        ("revenue", [0, 30, 10, 0, 0, 60], "amount", {"a": 10 / 3, "b": 30}),
        ("revenue", ["", "$30", "$10", "", "", "$60"], "amount", {"a": 10 / 3, "b": 30}),
        ("converted", ["", 1, 1, "", "", 1], "binary", {"a": 1 / 3, "b": 2 / 3}),
        ("rating", [1, 4, 2, 5, 3, 3], "score", {"a": 2, "b": 4}),
    ],
)
def test_reward_type_follows_the_values(column, cells, expected_type, expected_means):
    rows = build_rows("{index},{variant},{cell}\n", variant="ababab", cell=cells)
    world = read_world(f"user,variant,{column}\n{rows}")
    assert (world.objective.type, get_means(world)) == (expected_type, pytest.approx(expected_means))


def test_repeated_user_counts_once():
    notes = []
    world = read_world("user,variant,converted\n1,a,1\n1,a,0\n1,a,1\n2,a,0\n3,b,0\n", on_note=notes.append)
    assert (world.rates, world.visitors) == ([0.5, 0], 3)
    assert notes[-1].endswith("count as one visitor: 2.")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("variant,reach,conversions\na,100,5\nb,100,8\n", "no column 'visitors'; .*variant, reach"),
        ("day,variant,reach,conversions\n1,a,90,5\n1,b,90,8\n2,a,90,5\n", "no column 'visitors'"),
        ("user,variant,signup,purchase\n1,a,1,0\n", "could be 'conversions': 'signup' and 'purchase'"),
        ("user,variant,converted\n1,a,1\n2,b,\n3,b,0\n", "row 3, column 'converted'.*0 or unknown"),
        ("user,variant,step,value\n1,a,x,1\n1,a,y,0\n2,b,x,1\n2,b,y,1\n", "the column 'step'"),
        (HEADER + "a,100,5\nA,100,8\n", "at least 2 variants"),
    ],
)
def test_unclear_file_is_rejected_with_cause(text, expected_message):
    with pytest.raises(CsvInputError, match=expected_message):
        read_world(text)


@pytest.mark.parametrize("total_row", ["Total,,3", ",Summe,3"])
def test_total_row_of_users_is_left_out(total_row):
    world = read_world(f"user,variant,converted\n1,a,1\n2,b,1\n3,a,0\n4,ｂ,1\n{total_row}\n")
    assert (world.ids, world.rates) == (("a", "b"), [0.5, 1])


@pytest.mark.parametrize("first_column", ["user_id", "id"])
@pytest.mark.parametrize(
    ("column", "values"), [("total", [30, 9, 0, 30]), ("size", "SMLS"), ("count", [1, 2, 3, 4])]
)
def test_attribute_of_a_user_is_not_taken_for_the_visitors(first_column, column, values):
    rows = build_rows(
        "{index},{variant},{converted},{value}\n", variant="aabb", converted="1101", value=values
    )
    assert get_means(read_world(f"{first_column},variant,converted,{column}\n{rows}")) == {"a": 1, "b": 0.5}


def test_note_says_that_rows_were_added_up():
    notes = []
    read_world(HEADER + "a,100,50\nb,100,40\na,100,5\nb,100,8\n", on_note=notes.append)
    assert notes == ["Added up 4 rows of 2 variants as one test."]
