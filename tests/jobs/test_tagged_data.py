"Reading tagged sentences, finding their entities, and making batches of them."

import gzip
import json
import pickle
import warnings
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics import classification_report

from fasthugs.errors import FasthugsError, FasthugsWarning
from fasthugs.jobs.tag.data import TaggerDataLoaders, WordStore
from fasthugs.jobs.tag.options import TaggerOptions
from fasthugs.jobs.tag.reading import read_sentences
from fasthugs.jobs.tag.tags import ALL_TYPES, Sentence, Tags, entities, entity_scores
from fasthugs.text.vocabulary.vocab import Vocab
from tests.text.test_token_ids import KINDS, plain  # noqa: F401

SENTENCES = [
    (["Zoë", "O'Neil", "said", '"', "null", ",", "total", '"'], ["B-PER", "I-PER", "O", "O", "O", "O", "O", "O"]),
    (["#", "1", "in", "#", "Turin"], ["O", "O", "O", "O", "B-LOC"]),
    (["#Lyme"], ["B-LOC"]),
]
NAMES = ["O", "B-PER", "I-PER", "B-LOC"]
FRAME = pd.DataFrame(SENTENCES, columns=["tokens", "ner_tags"])


def read(source, **options):
    options = TaggerOptions(**options)
    return [sentence[:2] for sentence in read_sentences(source, options, options)]


def columns(line="{word} {tag}", before="", between="\n", sentences=SENTENCES):
    return between.join(
        before + "".join(line.format(word=word, tag=tag, n=n) + "\n" for n, (word, tag) in enumerate(zip(*sentence), 1))
        for sentence in sentences
    )


def saved(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


FILES = {
    "spaces.txt": columns(),
    "tabs.tsv": columns("{word}\t{tag}"),
    "tabs.csv": columns("{word}\t{tag}"),
    "eng.testa": "-DOCSTART- -X- -X- O\n\n" + columns("{word} NN I-NP {tag}", between="\n-DOCSTART- -X- -X- O\n\n"),
    "aligned.conll": columns("{word:10}  {tag} ", between=" \n\n"),
    "mixed.conll": columns().replace(" B", "\tB").replace("1 O", "1\t\tO"),
    "comments.conll": columns(before="# newdoc\n# id = 4\n#\n"),
    "comments.iob2": columns("{n}\t{word}\t{tag}\t-\t-", before="# text = a b c\n"),
    "ids.tsv": columns("{word}\t{tag}", before="# id 7\tdomain=en\n"),
    "tab-in-comment.conll": columns("{word} _ _ {tag}", before="# id 7\tdomain=en\n"),
    "settings.tsv": columns("{word}\t{tag}", before="#id=7\tdomain=en\n"),
    "document-ids.conll": columns("news/a {n} {word} {tag}"),
    "plus.conllup": "# global.columns = ID FORM NER\n" + columns("{n}\t{word}\t{tag}", before="1-2\tdu\t_\n"),
    "doubled-line-ends.conll": columns().replace("\n", "\r\r\n"),
    "no-header.csv": columns("{word};{tag}").replace('"', '""""'),
    "unquoted.csv": FRAME.map(lambda items: f"[{', '.join(items)}]")[:2].to_csv() + "2,#Lyme,B-LOC",
    "tag-first.bio": columns("{tag}\t{word}"),
    "header.tsv": "Word\tTag\tPOS\n" + columns("{word}\t{tag}\tNN", between="\t\t\n"),
    "windows.txt": "\ufeff" + columns().replace("\n", "\r\n").rstrip(),
    "utf16.txt": columns("{word}\t{tag}").encode("utf-16"),
    "packed.conll.gz": gzip.compress(columns().encode()),
    "spreadsheet.tsv": columns("{word}\t{tag}", between="\t\n").replace('"', '""""'),
    "words.csv": "word;tag\n" + columns("{word};{tag}", between=";\n").replace('"', '""""'),
    "a.conllu": columns("{n}\t{word}\t_\t{tag}" + "\t_" * 6, before="# sent_id = 1\n1-2\tdu" + "\t_" * 8 + "\n"),
    "records.jsonl": FRAME.assign(text="other", pos_tags=None).to_json(orient="records", lines=True),
    "records.txt": FRAME.to_json(orient="records", lines=True),
    "records.json": FRAME.set_axis(["Words", "Labels"], axis=1).to_json(orient="records", indent=2),
    "by-column.json": json.dumps(FRAME.to_dict("list")),
    "records.parquet": FRAME.to_parquet(),
    "lists.csv": FRAME.to_csv(index=False),
    "lists.tsv": FRAME.to_csv(index=False, sep="\t"),
    "arrays.csv": FRAME.map(np.array).to_csv(),
    "joined.csv": FRAME.map(" ".join).to_csv(index=False),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_of_file_gives_the_same_sentences(name):
    assert read(saved(name, FILES[name])) == SENTENCES


def test_every_form_of_object_gives_the_same_sentences():
    by_word = FRAME.explode(["tokens", "ner_tags"]).reset_index(names="sentence_id")
    by_word.assign(sentence_id=by_word.sentence_id.drop_duplicates().reindex(by_word.index)).to_excel("a.xlsx")
    for source in (FRAME, FRAME.map(np.array), FRAME.to_dict("records"), FRAME.to_dict("list"), iter(SENTENCES)):
        assert read(source) == SENTENCES
    assert read(by_word, sentence_col="sentence_id") == read("a.xlsx", sentence_col="sentence_id") == SENTENCES
    assert read([{"a": {"w": w, "t": t}} for w, t in SENTENCES], text_col="a.w", label_col="a.t") == SENTENCES
    with pytest.raises(FasthugsError, match="give sentence_col"):
        read(by_word)


def test_columns_are_chosen_by_position_or_name():
    saved("a.conll", columns("x{n} {word} {tag} NN"))
    assert read("a.conll", text_col="1", label_col=-2) == SENTENCES
    assert read(saved("b.tsv", "wort\tname\n" + columns("{word}\t{tag}")), label_col="name") == SENTENCES
    with pytest.raises(FasthugsError, match="no column '4'; set label_col to a position from 0 to 3"):
        read("a.conll", label_col=4)
    assert read(saved("nested.tsv", columns("{n}\t{word}\t{tag}\tO"))) == SENTENCES


@pytest.mark.parametrize(
    ("line", "keyword", "position"),
    [("{word} {tag} B-Code", "label_col", 1), ("id{n} {word} {tag}", "text_col", 1)],
)
def test_of_two_possible_columns_neither_is_taken(line, keyword, position):
    with pytest.raises(FasthugsError, match=f"set {keyword} to one of"):
        read(saved("a.conll", columns(line)))
    assert read("a.conll", **{keyword: position}) == SENTENCES


def test_tags_that_mark_no_entities_are_taken_only_if_they_are_alone():
    sentences = [(["Cats", "were", "here"], ["NOUN", "AUX", "ADV"])]
    assert read(saved("a.conll", columns("{n} {word} {tag}", sentences=sentences))) == sentences
    with pytest.raises(FasthugsError, match="set label_col to one of '1', '2'"):
        read(saved("a.conll", columns("{word} {tag} ({word})", sentences=sentences)))


def test_a_space_may_be_a_word():
    sentences = [(["北", "京", "", "很", "大"], ["B-LOC", "I-LOC", "O", "O", "O"])]
    assert read(saved("a.txt", "北 B-LOC\n京 I-LOC\n  O\n很 O\n大 O\n")) == sentences


def test_a_sentence_id_outranks_a_blank_row():
    content = "id,word,tag\n1,Ada,B-PER\n,,\n1,wrote,O\n2,Turin,B-LOC\n"
    assert read(saved("a.csv", content), sentence_col="id") == [
        (["Ada", "wrote"], ["B-PER", "O"]),
        (["Turin"], ["B-LOC"]),
    ]


def test_rows_like_the_first_are_words_where_there_is_no_header():
    sentences = [(["so", "Ada", "so"], ["O", "B-PER", "O"])] * 3
    saved("a.csv", columns("{word},{tag}", sentences=sentences))
    assert read("a.csv") == read("a.csv", text_col=0, label_col=1) == sentences


def test_class_label_numbers_get_their_names():
    numbered = FRAME.assign(ner_tags=[list(map(NAMES.index, tags)) for tags in FRAME.ner_tags])
    dataset = datasets.Dataset.from_pandas(numbered)
    dataset = dataset.cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=NAMES)))
    dataset.to_parquet("a.parquet")
    dataset.save_to_disk("saved")
    for source in (dataset, dataset.with_format("torch"), dataset.to_iterable_dataset(), "a.parquet", "saved"):
        assert read(source) == SENTENCES
    assert read(numbered, tag_names=NAMES) == SENTENCES
    with pytest.raises(FasthugsError, match="row 1: the tags are numbers.*tag_names"):
        read(numbered)
    with pytest.raises(FasthugsError, match="row 2: it has the tag number 3"):
        read(numbered, tag_names=NAMES[:3])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", columns().replace("said O", "said"), "line 3: it has 1 column"),
        ("a.conll", columns().replace("said O", "said so O"), "line 3: it has 3 column"),
        ("a.conll", columns().replace("in O\n# O", "in O\n#"), "line 13: it has 1 column"),
        ("a.tsv", columns("{word}\tNN\t{tag}").replace("said\tNN\tO", "said\tNN\t"), "line 3: it has 2 column"),
        ("a.conll", columns().replace("said O", "said 0"), "line 3: the tag '0' is neither"),
        ("a.conll", columns().replace("I-PER", "i-PER"), "line 2: the tag 'i-PER' is neither"),
        ("a.conll", columns().replace("I-PER", "PER"), "line 2: the tag 'PER' is neither"),
        ("a.conll", columns().replace("I-PER", "X-PER"), "line 2: the tag 'X-PER' is neither"),
        ("a.jsonl", FILES["records.txt"].replace('"in",', ""), r"line 2: it has 4 word\(s\) and 5 tag"),
        ("a.jsonl", FILES["records.txt"].replace('"I-PER"', "null"), "line 1: a word has no tag"),
        ("a.jsonl", '{"a": ["x"], "tags": ["O"]}', "set text_col to one of 'a'"),
        ("a.jsonl", '{"id": "s1", "tokens": ["x", "y"], "marks": ["O", "O"]}', "set label_col to one of.*'marks'"),
        ("a.csv", "text,label\nSo good,pos\nSo bad,neg\n", "train a classifier"),
        ("a.tsv", "text\tlabel\nSo good\tpos\nSo bad\tneg\n", "train a classifier"),
        ("a.txt", "Plain prose.\nIt has no tags.\nNone at all.\nWhy?\n", "does not have a word and its tag"),
        ("a.conll", "a O\n\nb O\n", "Every word has the tag 'O'"),
        ("a.conll", columns().replace(" O", " 0"), "line 3: the tag '0' is neither"),
        ("a.conll", columns().replace("I-PER", "I-Per"), "line 2: the tag 'I-Per' differs from another only in case"),
        ("a.csv", FILES["lists.csv"].replace("'null'", "nan"), "line 2: a word is missing"),
        ("a.jsonl", '{"text": "Ada wrote", "label": [[0, 3, "PER"]]}', "line 1 gives its entities as spans"),
        ("a.jsonl", '{"text": "Ada", "labels": [{"start": 0, "end": 3}]}', "line 1 gives its entities as spans"),
        ("a.conll", columns(sentences=SENTENCES * 3).replace("\n", "\n\n"), "one word each"),
        ("a.conll", "\n", "no tagged words"),
    ],
)
def test_bad_data_are_refused_with_their_place(tok, name, content, message):
    with pytest.raises(FasthugsError, match=message):
        TaggerDataLoaders.from_files(saved(name, content), tok)


def test_a_column_of_empty_words_is_refused():
    with pytest.raises(FasthugsError, match="line 2: this word is empty, as most are.*text_col"):
        read(saved("blank.tsv", "Ada\tB-PER\n\tO\n\tO\n"))


def test_training_batches_mix_lengths_and_validation_batches_do_not(tok):
    sentences = [([str(n), *["the"] * (n % 40)], ["B-X", *["O"] * (n % 40)]) for n in range(400)]
    dls = TaggerDataLoaders.from_source(sentences, tok, bs=10, valid_pct=0.5, max_seq_len=64, device="cpu")
    train, valid = ([(y != -100).sum(1) for _, y in dl] for dl in (dls.train, dls.valid))
    assert sorted(np.concatenate(train + valid).tolist()) == sorted(len(words) for words, _ in sentences)
    assert min(words.max() - words.min() for words in train) > 10 > max(words.max() - words.min() for words in valid)


def test_a_skipped_line_takes_its_sentence_along():
    with pytest.warns(FasthugsWarning, match="Skipped 1 broken record.*line 3"):
        assert read(saved("a.conll", columns().replace("said O", "said")), skip_broken=True) == SENTENCES[1:]


def texts_of(dl):
    return [dl.store.documents[number] for number in dl.sentence_numbers]


def test_the_parts_of_a_folder_or_a_dataset_dict_stay_apart(tok):
    parts = {"train": SENTENCES[:2], "dev": SENTENCES[2:], "test": [(["Ada"], ["B-PER"])]}
    for name, sentences in parts.items():
        saved(f"data/{name}.conll", columns(sentences=sentences))
    tables = {name: pd.DataFrame(part, columns=FRAME.columns) for name, part in parts.items()}
    for source in ("data", datasets.DatasetDict({n: datasets.Dataset.from_pandas(t) for n, t in tables.items()})):
        dls = TaggerDataLoaders.from_source(source, tok)
        assert (dls.train.n, texts_of(dls.valid), texts_of(dls.test_dl(source))) == (2, ["#Lyme"], ["Ada"])
    assert texts_of(TaggerDataLoaders.from_files("data/*.conll", tok).valid) == ["#Lyme"]
    with pytest.raises(FasthugsError, match="b.conll, line 2: the tag 'B-ORG' was not seen in training"):
        dls.test_dl(saved("b.conll", "the O\nUN B-ORG\n"))


TAGS = st.sampled_from(["O", "O", *(f"{letter}-{kind}" for letter in "BIES" for kind in ("PER", "work-of-art"))])


@given(st.lists(st.lists(st.tuples(TAGS, TAGS), min_size=1, max_size=12), min_size=1, max_size=8))
def test_scores_are_seqevals(sentences):
    answers, guesses = ([[pair[side] for pair in sentence] for sentence in sentences] for side in (0, 1))
    ours = entity_scores(map(entities, answers), map(entities, guesses)).rename({ALL_TYPES: "micro avg"})
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # its means over no types
        theirs = classification_report(answers, guesses, output_dict=True, zero_division=0)
    assert set(ours.index) == theirs.keys() - {"macro avg", "weighted avg"}
    for kind, row in ours.iterrows():
        assert row.tolist() == pytest.approx(list(theirs[kind].values()))


@pytest.mark.parametrize(
    "tags",
    ["I-A I-A I-A B-A O I-A", "B-A I-A E-A S-A O S-A", "B-A I-A L-A U-A O U-A", "B_A M_A E_A S_A O S_A"],
)
def test_every_scheme_is_learned_as_iob2(tags):
    sentence = Sentence(list("abcdef"), tags.split())
    known = Tags.of([sentence])
    assert known.names == ("O", "B-A", "I-A") and known.encode([sentence]) == [1, 2, 2, 1, 0, 1]


def test_other_kinds_of_tags():
    def names(tags):
        return Tags.of([Sentence(tags.split(), tags.split())]).names

    assert names("O O O PER PER LOC") == ("O", "B-LOC", "B-PER", "I-PER")
    assert names("O B I") == ("O", "B-ENTITY", "I-ENTITY")
    assert names("DET NOUN NOUN O S") == ("DET", "NOUN", "O", "S") and not Tags(names("DET NOUN")).mark_entities
    sentence = Sentence(list("abc"), ["B-A", "I-A", "B-A"])
    assert Tags(("O", "B-A", "I-A", "E-A", "S-A")).encode([sentence]) == [1, 3, 4]
    assert Tags(("O", "B-A")).encode([sentence]) == [1, 1, 1]


WORDS = st.lists(st.sampled_from(["ba", "bacedo", "do", "a", "ba-do", "ba do", "ACG", "<s>"]), min_size=1, max_size=9)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "codons"])  # which cuts through spaces
def test_ids_are_those_of_running_text(plain, kind):  # noqa: F811
    vocab = Vocab(plain[kind])

    @given(WORDS)
    def check(words):
        store = WordStore.of([Sentence(words, ["A"] * len(words))], Tags(("A",)), vocab)
        before = vocab.encode([" ".join(words[:count]) for count in range(1, len(words) + 1)])
        assert store.tokens.tolist() == list(before)[-1].tolist()
        if kind != "esm":  # which makes one unknown token of several words
            assert store.firsts.tolist() == [0, *before.lengths[:-1]]

    check()


def test_a_word_that_the_tokenizer_drops_keeps_its_place(plain):  # noqa: F811
    vocab, words = Vocab(plain["lowercase"]), ["\u200b", "the", "", "\xad", "list", "\u200b"]
    store = WordStore.of([Sentence(words, ["A"] * 6)], Tags(("A",)), vocab)
    assert vocab.tok.convert_ids_to_tokens(store.tokens[store.firsts]) == "[UNK] the [UNK] [UNK] list [UNK]".split()


@pytest.mark.parametrize("max_seq_len", [3, 9, 64])
def test_windows_keep_every_word_once(any_tok, max_seq_len):
    words = ["the", "unquestionable", "x" + "yz" * 40, "list", "of", "a", "tuple"] * 9
    sentences = [(words[:size], [f"T{size}.{i}" for i in range(size)]) for size in (1, 5, 63)]
    dl = TaggerDataLoaders.from_source(
        sentences, any_tok, max_seq_len=max_seq_len, bs=4, valid_pct=0, device="cpu"
    ).train
    seen = []
    for x, y in dl:
        assert x.shape == y.shape and x.shape[1] <= max_seq_len
        assert (y != -100).sum(1).max() <= dl.most_targets(x.shape[1])
        seen += zip(y[y != -100].tolist(), x[y != -100].tolist())
    assert sorted(seen) == sorted(zip(dl.store.answers.tolist(), dl.store.tokens[dl.store.firsts].tolist()))
    assert len(set(seen)) == 69


def test_the_split_is_by_sentence_and_the_hash_covers_the_tags(tok):
    sentences = [([f"w{n}"] * 30, ["B-A"] + ["O"] * 29) for n in range(20)]
    dls = TaggerDataLoaders.from_source(sentences, tok, max_seq_len=8, valid_pct=0.25)
    train, valid = texts_of(dls.train), texts_of(dls.valid)
    assert valid and len(train) + len(valid) == len({*train, *valid}) == 20
    other = TaggerDataLoaders.from_source([(words, tags[::-1]) for words, tags in sentences], tok)
    assert other.train.store.content_hash != dls.train.store.content_hash
    assert pickle.loads(pickle.dumps(dls.new_empty())).train.tags == dls.train.tags


def test_shown_entities_are_escaped(tokenizers):
    dls = TaggerDataLoaders.from_source([(["<b>", "a\x1b[2J"], ["B-<i>", "O"])], tokenizers["bpe"], valid_pct=0)
    shown = dls.train.show_batch(show=False)
    assert repr(shown) == r"0: [<b> | <i>] a\x1b[2J"
    assert "&lt;b&gt; <small><b>&lt;i&gt;" in shown._repr_html_() and "\x1b" not in shown._repr_html_()
