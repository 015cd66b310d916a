import jax
import numpy as np
import pytest

import jaxrl_tabular as jt

CLEAN = """state,action,next_state,probability,reward,terminated
new,run,new,0.75,1200.5,false
new,run,worn,0.25,10,false
worn,run,scrap,1,-2.5,true
worn,repair,new,1,-30,false
"""


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "m.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return jt.from_csv(tmp_path / "m.csv", discount=0.9, **options)

    return read


def test_a_table_becomes_a_named_model(read):
    mdp = read(CLEAN)
    assert (mdp.state_names, mdp.action_names) == (("new", "worn", "scrap"), ("run", "repair"))
    np.testing.assert_array_equal(mdp.start, [0.5, 0.5, 0])
    np.testing.assert_allclose(
        jt.action_values(mdp, [10, 20, 99]),
        [[902.875 + 0.9 * 12.5, -np.inf], [-2.5, -21], [-np.inf] * 2],
    )


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        CLEAN.replace(",", "\t"),
        "# state,action,next_state,reward\n" + CLEAN + "# worn,cheat,new,1,99,false",
        CLEAN.replace(",", " , "),
        "Machine model, v2,,\n\n" + CLEAN.replace("\n", ",,\n,,,,\n") + "# the end\n",
        CLEAN.replace("state,action,next_state,probability", "State,ACTION,Next State,Prob (%)"),
        CLEAN.replace("0.75", "75%").replace("0.25", "1/4").replace("1200.5", '"1,200.5"'),
        CLEAN.replace("-30", "\u221230")
        .replace("-2.5", "(2.5)")
        .replace("true", "YES")
        .replace("false", ""),
        CLEAN.replace("terminated", "done,notes").replace("true", 'TRUE,"sold, at last"'),
    ],
)
def test_other_ways_of_saving_give_the_same_model(read, text):
    found, clean = read(text), read(CLEAN)
    assert jax.tree.structure(found) == jax.tree.structure(clean)
    jax.tree.map(np.testing.assert_array_equal, found, clean)


def test_optional_columns_and_numbered_states(read):
    mdp = read("s,a,s',r\n10,go,2.0,1\n2,go,3.0,1\n", terminal=np.int64(3), start=10)
    assert mdp.state_names == ("2", "3", "10")
    np.testing.assert_allclose(jt.solve(mdp).values, [1, 0, 1.9], rtol=1e-5)


def test_a_number_that_reads_two_ways_needs_its_decimal_mark(read):
    text = "state;action;next_state;reward\na;go;a;1.250\n"
    with pytest.raises(ValueError, match=r"line 2: the reward '1\.250' can be read in two ways"):
        read(text)
    assert [read(text, decimal=mark).reward.item() for mark in ".,"] == [1.25, 1250]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            CLEAN.replace("0.25", "0.2"),
            "line 2, 3: the probabilities of state 'new', action 'run' sum",
        ),
        (
            "s,a,next_state,reward\nx,go,x,1\nx,go,y,2\ny,go,y,0",
            "no column is headed 'probability'",
        ),
        (CLEAN.replace("0.25", "25"), "line 3: the probability '25' is not from 0 to 1"),
        (CLEAN.replace("-30", "cheap"), "line 5: the reward 'cheap' is not a number"),
        (CLEAN.replace("-30", "nan"), "line 5: the reward 'nan' is not a number"),
        (CLEAN.replace("-30", ""), "line 5: the reward '' is empty"),
        (CLEAN.replace("true", "maybe"), "line 4: the terminated 'maybe' is neither"),
        (CLEAN.replace("repair,new", "repair,nwe"), "line 5: the next state 'nwe' has no row"),
        (CLEAN.replace("repair,new", "repair,New"), "line 5: 'New' differs only in case"),
        (CLEAN.replace("worn,repair", ",repair"), "line 5: the state is empty"),
        (CLEAN.replace("0.75", "0,75"), "line 2 has more cells than the header"),
        (CLEAN.replace("terminated", "terminted"), "did you mean 'terminated'"),
        (CLEAN.replace("reward", "fee"), "no header with the column 'reward'"),
        (CLEAN.replace("terminated", "r"), "two columns mean 'reward'"),
        (CLEAN.replace("terminated", "game over"), "'gameover' holds truth values"),
        (CLEAN.replace("10,false", '10,"false'), "line 3: .* quote left open"),
        (CLEAN + "#worn,cheat,new,1,99,false", "line 6 may be a comment"),
        (CLEAN.splitlines()[0], "no transitions"),
        ("", "no header"),
        (CLEAN.encode("utf-16"), "pass encoding="),
    ],
)
def test_an_error_names_the_row(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)
