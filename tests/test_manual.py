"""Every sh and python block of the README and docs/, run in order, a page at a time, offline, on small stand-ins.

A page can keep a block from being run here in two ways, both of which give the reason:

- The block's first line is a comment such as `# Needs a GPU.`, which the reader sees too. Its flags are still checked.
- `<!-- run by: make test, tests/test_x.py::test_y -->` stands just above it, and names what runs it instead.

Of a `python benchmarks/...` line only the flags are checked. Any other block or command that cannot be run fails.
"""

import re
import shutil
import sys
from pathlib import Path
from types import ModuleType

import matplotlib.pyplot as plt
import pandas as pd
import pytest
from helpers import LABELLED, TAGGED, TEXTS, tiny_config
from manual import ROOT, Reader, blocks
from tokenizers import Tokenizer
from transformers import AutoModelForMaskedLM, PreTrainedTokenizerFast

from fasthugs.cli.main import main
from fasthugs.errors import FasthugsError

# The stand-ins have random weights and little text, which fasthugs rightly warns of.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::fasthugs.errors.FasthugsWarning")]

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# The only changes to what a page says. They make runs short and models small.
SMALLER = {
    r"(--steps |\bsteps=|\bsteps: |--seeds |\bseeds=|--members |\bmembers=|--hogwild )[\d_]+": r"\g<1>2",
    r"(--epochs |\bepochs=|fit_one_cycle\()\d+": r"\g<1>1",
    r'(--time-limit |time_limit=")\w+': r"\g<1>4s",
    r'(--model |")(mini|small|base)(?![\w./-])': r"\g<1>tiny",
    r"--unlabelled \S+": r"\g<0> --steps 2 --adapt-steps 2 --folds 2",
    r'unlabelled="\S+"': r"\g<0>, steps=2, adapt_steps=2, folds=2",
    r"fasthugs demo\b": "fasthugs demo --steps 2",
}

# A relative folder with the name of a model on the Hub is loaded in its place: its family, tokenizer and mask token.
MODELS = {
    "distilbert/distilroberta-base": ("roberta", "bpe", "<mask>"),
    "distilbert/distilbert-base-multilingual-cased": ("distilbert", "wordpiece", "[MASK]"),
    "google/bert_uncased_L-2_H-128_A-2": ("bert", "wordpiece", "[MASK]"),
    "sentence-transformers/all-MiniLM-L6-v2": ("bert", "wordpiece", "[MASK]"),
    # And these are left by a benchmark that takes hours.
    "race/peer-3600-0.002-42": ("bert", "wordpiece", "[MASK]"),
    "race/ours-3600-42": ("bert", "wordpiece", "[MASK]"),
}
# The README trains this run, and the other pages start with it.
ADAPT = "pretrain abstracts.csv --model distilbert/distilroberta-base --steps 2 --out runs/med"


def files():
    "The content of each file that the manual names."
    texts = [text[:160] for text in TEXTS]
    domain, held_out, general = (pd.DataFrame({"text": part}) for part in (texts[:60], texts[60:72], texts[72:110]))
    held_out["topic"] = ["drugs", "surgery"] * 6
    pairs = held_out.assign(sentence_good=held_out.text.str[:30], sentence_bad=held_out.text.str[29::-1])
    terms = held_out.assign(text=held_out.text.str[:60] + " ___.", answer="class")
    conll = ["".join(f"{word} {tag}\n" for word, tag in zip(*sentence)) for sentence in TAGGED]
    tables = {
        "abstracts.csv": domain,
        "held-out.csv": held_out,
        "labelled.csv": LABELLED[["text", "label"]],
        "medical.csv": LABELLED[["text", "label"]],
        "terms.csv": terms,
        "pairs.jsonl": pairs.drop(columns="text"),
        "blimp.jsonl": pairs.drop(columns="text"),
        "questions.jsonl": held_out.assign(question=held_out.text.str[20:60]),
        "pubmedqa.jsonl": held_out.assign(question=held_out.text.str[20:60]).rename(columns={"text": "abstract"}),
        "wikipedia.jsonl": general,
        "wikimedia/wikipedia/pt.jsonl": general,  # with the card below, a dataset on the Hub
    }
    return {
        **{
            name: table.to_csv(index=False) if name.endswith(".csv") else table.to_json(orient="records", lines=True)
            for name, table in tables.items()
        },
        "wikimedia/wikipedia/README.md": "---\nconfigs:\n- {config_name: 20231101.pt, data_files: pt.jsonl}\n---\n",
        "general.txt": "\n".join(general.text),
        "general-held-out.txt": "\n".join(texts[110:]),
        "corpus/a.txt": "\n".join(domain.text),
        "corpus/b.txt": "\n".join(general.text),
        "train.conll": "\n".join(conll[:60]),
        "dev.conll": "\n".join(conll[60:75]),
        "test.conll": "\n".join(conll[75:]),
    }


def save_model(folder, family, kind, mask_token):
    definition = (ROOT / f"tests/vocabularies/{kind}.json").read_text(encoding="utf-8").replace("[MASK]", mask_token)
    specials = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep")}
    tok = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(definition), mask_token=mask_token, **specials)
    config = tiny_config(family, vocab_size=len(tok), pad_token_id=tok.pad_token_id, max_position_embeddings=514)
    config.num_hidden_layers = 4
    AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    tok.save_pretrained(folder)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    for name, content in files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content, encoding="utf-8")
    for name, model in MODELS.items():
        save_model(folder / name, *model)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(ADAPT.split()) == 0
    return folder


@pytest.fixture
def reader(monkeypatch, tmp_path):
    "Offline, with caches of its own, and with a `__main__` like a notebook's, in which nothing has been imported."
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("FASTHUGS_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))
    yield Reader(vars(notebook))
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_block_works(page, stand_ins, reader, monkeypatch):
    left_out = shutil.ignore_patterns("runs") if page.name == "README.md" else None
    shutil.copytree(stand_ins, ".", ignore=left_out, dirs_exist_ok=True)
    text = page.read_text(encoding="utf-8")
    if "--dataset " in text:
        monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path(".cache/datasets").resolve())
    for pattern, smaller in SMALLER.items():
        text = re.sub(pattern, smaller, text)
    for block in blocks(text):
        print(f"{page.name}, line {block.line}")
        reader.follow(block, str(page))


@pytest.mark.parametrize(
    "page, complaint",
    [
        ("```sh\nwget corpus.txt\n```", "cannot be run here"),
        ("```sh\n# Needs patience.\nwget corpus.txt\n```", "cannot be run here"),
        ("- In a list:\n  ```sh\n  fasthugs fil\n  ```", "failed"),
        ("```bash\nls\n```", "would not be run"),
        ("```\nfasthugs doctor\n```", "would not be run"),
        ("```python\nmlm_learner\n```", "not defined"),
        ("```sh\n# Needs a GPU.\ntorchrun -m fasthugs pretrain a.txt --stepz 1\n```", "no flag --stepz"),
        ("<!-- run by: make believe -->\n```sh\nls\n```", "no `make believe`"),
        ("<!-- run by: tests/test_cli.py::test_nothing -->\n```sh\nls\n```", "no test"),
        ("```sh\npython benchmarks/windows.py --nothing\n```", "^2$"),
    ],
    ids=range(10),
)
def test_a_bad_block_is_noticed(reader, page, complaint):
    [block] = blocks(page)
    with pytest.raises((AssertionError, NameError, FasthugsError, SystemExit), match=complaint):
        reader.follow(block)


@pytest.mark.parametrize("contents", ["README.md", "nbs/_quarto.yml"], ids=["table", "sidebar"])
def test_the_contents_name_every_page(contents):
    named = set(re.findall(r"docs/([\w-]+\.md)", (ROOT / contents).read_text(encoding="utf-8")))
    assert named == {page.name for page in PAGES[1:]}


def test_the_sidebar_names_every_notebook_once():
    named = re.findall(r"[\w/]+\.ipynb", (ROOT / "nbs/_quarto.yml").read_text(encoding="utf-8"))
    notebooks = [path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts]
    assert sorted(named) == sorted(path.relative_to(ROOT / "nbs").as_posix() for path in notebooks)
