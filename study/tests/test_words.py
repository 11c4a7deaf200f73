"""Words files."""

import pytest

from study.data.words import read_words
from test_silentread import write


@pytest.mark.parametrize(
    "content",
    [
        'word\tonset\texclude\n"Well,\t1.5\t0\nnull\t2\t1\ncafé"\t2.75\t0\n',
        'Run 1\n\n Word \tOnset (s)\tEXCLUDED\r\n"""Well,"\t1.5\t\r\n'
        '\t\t\r\nnull\t2\tTRUE\r\n"cafe\u0301"""\t2.75\tno',
        '\ufeffonset;word;exclude\n1,5;"""Well,";0\n2;null;1\n2;null;1\n2,2;n/a;0\n2,75;"café""";0\n',
        'word,onset_s,exclude,\n"""Well,",1.5,0,\nnull,2,1,\n"café""",2.75,0,\n',
    ],
)
def test_words_files_as_people_save_them(tmp_path, content):
    words = read_words(write(tmp_path / "a.tsv", [content]))
    assert words.word == ['"Well,', "null", 'café"']
    assert words.onset.tolist() == [1.5, 2, 2.75]
    assert words.exclude.tolist() == [False, True, False]


@pytest.mark.parametrize(
    "content, cause",
    [
        ("word\nwolf_1_17\nthe\nend", "look like labels"),
        ("word\n12\n14\nend", "look like labels"),
        ("item\na", "--word-column"),
        ("word\tonset\na\t2\nb\t1", "reading order"),
        ("word\tduration\na\t500", "give seconds"),
        ("word\tonset\na\t999.5\nb\t1,000.5", "thousands"),
        ("word\texclude\na\tperhaps", "use 1 or 0"),
        ("word,onset\nwell,,1", "more cells"),
        ('word,onset\n"it,1\nis,2\nlate",3', "runs over rows"),
        ("word\tgroup\na\t1\nb\t", "group is empty"),
    ],
)
def test_ambiguous_words_files_are_refused(tmp_path, content, cause):
    with pytest.raises(ValueError, match=f"a.tsv: .*{cause}"):
        read_words(write(tmp_path / "a.tsv", [content]))
