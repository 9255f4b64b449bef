import gc
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import TEXTS, original_rows, tiny_dls
from transformers import BertTokenizer

from fasthugs.lm import (
    FasthugsError,
    FasthugsWarning,
    MLMDataLoaders,
    clear_cache,
    extend_tokenizer,
    list_cache,
    prepare,
)
from fasthugs.text.options import ReadOptions
from fasthugs.text.reading.documents import Pair
from fasthugs.text.split import document_hash
from fasthugs.text.storage.cache import cached_store
from fasthugs.text.storage.store import TokenStore
from fasthugs.text.vocabulary.vocab import Vocab


def store_of(source, tok, encode=None, **options):
    return cached_store(source, Vocab.of(tok), ReadOptions(**options), "cache", encode)


def must_not_tokenize(documents):
    raise AssertionError("tokenized again")


def test_the_store_holds_the_tokenizers_own_ids(any_tok):
    store = store_of(TEXTS, any_tok)
    rows = [store.tokens[a:b].tolist() for a, b in zip(store.offsets, store.offsets[1:])]
    assert rows == any_tok(TEXTS, add_special_tokens=False)["input_ids"]
    assert (store.path / "tokens.bin").stat().st_size == 2 * sum(map(len, rows))


def test_a_large_vocabulary_takes_four_bytes():
    tok = BertTokenizer(
        {
            word: i
            for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{i}" for i in range(70_000))])
        }
    )
    store = store_of(["w69999 w0"], tok)
    assert store.tokens.tolist() == [70_004, 5] and store.tokens.itemsize == 4


def test_a_changed_file_is_never_served_stale(tok):
    path = Path("a.txt")
    path.write_text("the name")
    first, stat = store_of(path, tok), path.stat()
    shutil.copy(path, "moved.txt")
    assert store_of("moved.txt", tok, must_not_tokenize).path == first.path
    path.write_text("the same")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert tok.decode(store_of(path, tok).tokens) == "the same"


def test_the_key_covers_tokenizer_options_and_cleaned_text(tok, corpus):
    variants = [
        store_of(corpus, tok),
        store_of(corpus, extend_tokenizer(tok, ["aspirin"])),
        store_of(corpus, tok, unit="file"),
        store_of(corpus, tok, rules=lambda text: text.lower()),
        store_of(corpus, tok, rules=lambda text: text.upper()),
        store_of((text for text in TEXTS[1:]), tok),
    ]
    assert len({store.path for store in variants}) == len(variants)
    assert store_of((text for text in TEXTS[1:]), tok, must_not_tokenize).path == variants[-1].path


def test_another_length_needs_no_new_store(tok):
    for length in (16, 32):
        tiny_dls(tok, max_seq_len=length, cache_dir="cache")
    assert len(list_cache("cache")) == 1
    assert clear_cache("cache") > 0 and list_cache("cache") == []


def test_what_was_passed_over_is_announced_again_from_the_cache(tok):
    Path("a.csv").write_text("id,text\n1,the cat\n2,\n")
    for encode in (None, must_not_tokenize):
        with pytest.warns(FasthugsWarning, match="no text"):
            store_of("a.csv", tok, encode)


def test_a_damaged_cached_store_is_built_again(tok):
    store = store_of(TEXTS, tok)
    expected = store.tokens.tolist()
    (store.path / "tokens.bin").unlink()
    assert store_of(TEXTS, tok).tokens.tolist() == expected


def test_two_builders_tokenize_once(tok):
    vocab, calls = Vocab(tok), []

    def encode(documents):
        calls.append(len(documents))
        return vocab.encode(documents)

    with ThreadPoolExecutor(2) as pool:
        stores = list(pool.map(lambda _: store_of(TEXTS * 20, vocab, encode), range(2)))
    assert stores[0].path == stores[1].path and sum(calls) == len(TEXTS) * 20


@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL and resource limits")
def test_a_full_disk_or_a_kill_leaves_no_store(checkpoint, corpus):
    script = f"""
import os, resource, signal
from fasthugs.errors import FasthugsError
from fasthugs.text.storage.cache import *
from fasthugs.text.options import ReadOptions
from fasthugs.text.vocabulary.vocab import Vocab
vocab = Vocab({checkpoint!r})
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, -1))
try:
    cached_store({corpus!r}, vocab, ReadOptions(), "cache")
except FasthugsError as error:
    print(error, flush=True)
cached_store({corpus!r}, vocab, ReadOptions(), "cache", lambda _: os.kill(os.getpid(), signal.SIGKILL))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == -9 and "Could not write" in result.stdout
    assert list_cache("cache") == []
    assert len(store_of(corpus, checkpoint)) == len(TEXTS) and not list(Path("cache").glob("*.partial"))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_full_disk_under_the_spool_is_one_error(tok, monkeypatch):
    monkeypatch.setattr("fasthugs.text.storage.cache.TemporaryFile", lambda dir: open("/dev/full", "r+b"))  # noqa: SIM115
    with pytest.raises(FasthugsError, match="Could not write"):
        store_of(["the cat"], tok)
    gc.collect()


def test_a_prepared_store_can_be_copied_and_trained_on(tok, tokenizers, corpus):
    prepare(corpus, tok, "ready")
    shutil.move("ready", "elsewhere")
    from_store, from_text = (MLMDataLoaders.from_files(path, tok, max_seq_len=48) for path in ("elsewhere", corpus))
    assert original_rows(from_store.train) == original_rows(from_text.train)
    with pytest.raises(FasthugsError, match="another tokenizer"):
        MLMDataLoaders.from_files("elsewhere", tokenizers["bpe"])

    Path("elsewhere/notes.txt").write_text("mine")
    with pytest.raises(FasthugsError, match="notes.txt"):
        prepare(corpus, tok, "elsewhere")
    os.truncate("elsewhere/tokens.bin", 10)
    with pytest.raises(FasthugsError, match="damaged"):
        TokenStore("elsewhere")
    Path("elsewhere/fasthugs-store.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(FasthugsError, match="upgrade"):
        TokenStore("elsewhere")


@pytest.mark.parametrize("size", [0, 1, 1 << 16, 1_000_001])
def test_a_document_is_hashed_as_a_whole_without_a_copy(size):
    text, ids = "aé你\N{GRINNING FACE}" * size, [7] * size
    for document, content in (
        (text, text.encode()),
        (Pair(text, text[1:]), text.encode() + b"\xff" + text[1:].encode()),
        (ids, b"\xfe" + repr(ids).encode()),
    ):
        tracemalloc.start()
        hashed, (_, peak) = document_hash(document), tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert hashed == hashlib.sha256(content).digest()[:8] and peak < 2_000_000
