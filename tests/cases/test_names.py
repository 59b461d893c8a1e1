from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mc2_harness.cases.names import folder_name, operator_name


@pytest.mark.parametrize(
    "name",
    [
        "{}",
        "{}.old",
        "{} (1)",
        "{}(2)",
        "{}（1）",
        "{} - Copy (2)",
        "{} copy 2",
        "{} (copy)",
        "{} - 副本",
        "副本{}",
        "Copy of {}",
        "{} 2",
    ],
)
def test_a_copy_names_the_same_operator(name):
    assert operator_name(Path("v1.2", name.format("aclnnMatmulV2") + ".xlsx")) == "aclnnMatmulV2"


@pytest.mark.parametrize("name", ["48_7168_fp8_T-G_ID0001", "用例1", "scale0.5", "x" * 200])
def test_a_harmless_name_is_its_own_folder(name):
    assert folder_name(name) == name


def test_other_names_get_a_folder_each(tmp_path):
    names = [
        "",
        ".",
        "..",
        "../a",
        "/a",
        "a/",
        "a\\",
        "a\0",
        "a\n",
        "-a",
        "$(a)",
        "a",
        "x" * 201,
        "x" * 202,
        "例" * 99,
    ]
    for name in [*names, folder_name("/a")]:
        (tmp_path / folder_name(name)).mkdir()
    assert len(list(tmp_path.iterdir())) == len(names) + 1


@given(st.text(st.characters(), max_size=300))
def test_a_folder_name_is_always_one_short_component(name):
    folder = folder_name(name)
    assert 0 < len(folder.encode()) <= 200
    assert folder[0] not in ".-~"
    assert not set(folder) & set("/\\\0 \n'\"$`;&|<>*?()")
