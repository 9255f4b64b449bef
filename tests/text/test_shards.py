import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import TEXTS, original_rows

from fasthugs.cli.main import main
from fasthugs.lm import FasthugsError, MLMDataLoaders, prepare
from fasthugs.text.split import Keyed
from fasthugs.text.storage import store as stores

pytestmark = pytest.mark.slow


def write(parts, folder="corpus"):
    Path(folder).mkdir(exist_ok=True)
    for number, texts in enumerate(parts):
        Path(folder, f"{number:02d}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return folder


def in_files(count=6):
    return write(TEXTS[start : start + 120 // count] for start in range(0, 120, 120 // count))


def content(store):
    return [np.asarray(one).tolist() for one in (store.tokens[:], store.offsets, store.hashes, store.keys)]


def written(store="store"):
    return {file.parent.name: file.stat().st_mtime_ns for file in Path(store).glob("shards/[!.]*/tokens.bin")}


@pytest.mark.parametrize("join", [False, True])
def test_shards_train_as_the_one_store_of_their_files(tok, join):
    Path(in_files(), "03b.jsonl").write_text("")
    whole, one, three = (prepare("corpus", tok, f"store-{n}", workers=n) for n in (None, 1, 3))
    assert content(whole) == content(one) == content(three) and one.content_hash == three.content_hash
    first, second = (
        MLMDataLoaders.from_files([store.path, "corpus/00.jsonl"], tok, max_seq_len=32, join=join, weights=[3, 1])
        for store in (whole, three)
    )
    assert all(original_rows(a) == original_rows(b) for a, b in zip(first.loaders, second.loaders))


def test_a_worker_imports_neither_torch_nor_transformers(tok):
    def imported(text):
        return " ".join([text, *sorted({"torch", "transformers"} & sys.modules.keys())])

    plain, watched = (
        prepare(in_files(), tok, f"store-{bool(rules)}", workers=1, rules=rules) for rules in ((), imported)
    )
    assert content(plain) == content(watched) != content(prepare("corpus", tok, "here", rules=imported))


def test_the_commands_take_it_as_one_corpus(checkpoint, capsys):
    in_files()
    for name, flags in ("whole", []), ("sharded", ["--workers", "2"]):
        assert main(["prepare", "corpus", "--model", checkpoint, "--out", name, *flags]) == 0
    outputs = []
    for store in ("whole", "sharded"):
        capsys.readouterr()
        assert main(["inspect", store, "--model", checkpoint]) == main(["evaluate", checkpoint, store, "--json"]) == 0
        outputs.append(capsys.readouterr().out)
        assert main(["shrink", checkpoint, store, "--out", f"small-{store}"]) == 0
        outputs[-1] += Path(f"small-{store}/tokenizer.json").read_text()
        train = [
            "pretrain",
            store,
            "--model",
            checkpoint,
            "--steps",
            "3",
            "--num-workers",
            "1",
            "--out",
            f"run-{store}",
        ]
        assert main([*train, "--dry-run"]) == main(train) == 0
        outputs[-1] += str(Path(f"run-{store}/model/model.safetensors").read_bytes())
    assert outputs[0] == outputs[1]


def test_pairs_and_counts_add_up(tok):
    for name in "ab":
        Path(f"{name}.jsonl").write_text(json.dumps({"q": f"what is {name}", "a": "a class"}) + "\n{not json\n")
    options = {"text_col": "q", "pair_col": "a", "skip_broken": True}
    with pytest.warns(UserWarning, match="Skipped 2 broken record.*a.jsonl, line 2") as caught:
        whole, sharded = (
            prepare("*.jsonl", tok, "whole", **options),
            prepare("*.jsonl", tok, "store", workers=1, **options),
        )
    assert len(caught) == 2 and content(whole) == content(sharded) and whole.splits.tolist() == sharded.splits.tolist()


def test_a_bad_record_is_named_and_the_finished_shards_are_kept(tok):
    good = (bad := Path(in_files(), "04.jsonl")).read_text()
    bad.write_text(good + "{not json\n")
    with pytest.raises(FasthugsError, match=r"04.jsonl, line 21: it is not valid JSON"):
        prepare("corpus", tok, "store", workers=1)
    with pytest.raises(FasthugsError, match="not finished"):
        MLMDataLoaders.from_files("store", tok)
    before = written()
    bad.write_text(good)
    assert content(prepare("corpus", tok, "store", workers=2)) == content(prepare("corpus", tok, "whole"))
    assert len(before) == 4 and before.items() < written().items()
    assert sorted(os.listdir("store")) == ["fasthugs-store.json", "shards"]


def test_either_kind_of_store_replaces_the_other_and_nothing_of_the_users(tok):
    in_files()
    for options, count in ({}, 120), ({"workers": 1}, 20), ({"workers": 1}, 40), ({}, 60):
        assert len(prepare(f"corpus/0[0-{count // 20 - 1}].jsonl", tok, "store", **options)) == count
        assert len(list(Path("store").rglob("tokens.bin"))) == (count // 20 if options else 1)
    Path("store/work").mkdir(), Path("store/work/notes.txt").write_text("mine")
    with pytest.raises(FasthugsError, match="holds work"):
        prepare("corpus", tok, "store", workers=1)


def largest_child(pid):
    return max(psutil.Process(pid).children(), key=lambda child: child.memory_info().rss)


KILLS = {
    "a worker": (lambda pid: largest_child(pid).kill(), 0),
    "the parent": (lambda pid: os.kill(pid, signal.SIGKILL), -signal.SIGKILL),
    "all": (lambda pid: os.killpg(pid, signal.SIGKILL), -signal.SIGKILL),
    "Ctrl-C": (lambda pid: os.killpg(pid, signal.SIGINT), 130),
}


@pytest.mark.parametrize("kill, code", KILLS.values(), ids=KILLS)
def test_a_kill_loses_and_doubles_nothing_and_leaves_no_worker(tok, checkpoint, kill, code):
    write([f"{text} {number} {turn}" for turn in range(12) for text in TEXTS] for number in range(16))
    argv = ["prepare", "corpus", "--model", str(checkpoint), "--workers", "2", "--out", "store"]
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on ignoring it
    process = subprocess.Popen([sys.executable, "-m", "fasthugs", *argv], stderr=subprocess.PIPE, process_group=0)
    signal.signal(signal.SIGINT, previous)
    while len(written()) < 2 and process.poll() is None:
        time.sleep(0.01)
    kill(process.pid)
    before, (_, said) = written(), process.communicate(timeout=120)  # which ends with the last of its processes
    assert 2 <= len(before) < 16 and process.returncode == code and b"Traceback" not in said
    assert main(argv) == 0 and before.items() < written().items()
    sharded = MLMDataLoaders.from_files("store", checkpoint).train.plan.parts[0][0]
    assert content(sharded) == content(prepare("corpus", checkpoint, "whole"))


def test_a_start_reads_no_tokens_but_notices_damage(tok, monkeypatch):
    prepare(in_files(), tok, "store", workers=1)
    with monkeypatch.context() as patch:
        patch.setattr(stores, "_hashed", None)
        MLMDataLoaders.from_files("store", tok)
    file = next(Path("store").rglob("tokens.bin"))
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(FasthugsError, match="damaged"):
        MLMDataLoaders.from_files("store", tok)
    assert content(prepare("corpus", tok, "store", workers=1)) == content(prepare("corpus", tok, "whole"))
    shutil.rmtree(file.parent)
    with pytest.raises(FasthugsError, match="missing or damaged"):
        MLMDataLoaders.from_files("store", tok)


def test_large_inputs_are_hashed_once_for_as_long_as_they_are_untouched(tok, monkeypatch):
    monkeypatch.setattr(stores, "_WORTH_REMEMBERING", 0), monkeypatch.setattr(stores, "_SETTLED_SECONDS", 0)
    in_files()
    for _ in range(2):
        first = MLMDataLoaders.from_files("corpus", tok).train.plan.parts[0][0]
    with monkeypatch.context() as patch:
        patch.setattr(stores, "_hashed", None)
        MLMDataLoaders.from_files("corpus", tok)
    stat = (file := Path("corpus/00.jsonl")).stat()
    file.write_text(file.read_text().replace("the", "thy")), os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert MLMDataLoaders.from_files("corpus", tok).train.plan.parts[0][0].content_hash != first.content_hash


@pytest.mark.parametrize("letters, space", [("abcdefghijklmnop", " "), ([chr(0x4E00 + n) for n in range(900)], "")])
def test_near_copies_are_found_across_shards_and_no_distinct_document_is_lost(checkpoint, letters, space, capsys):
    draw = random.Random(0)
    words = ["".join(draw.choices(letters, k=6 if space else 2)) for _ in range(5000)]
    originals, template = [draw.choices(words, k=500) for _ in range(100)], draw.choices(words, k=250)
    distinct = [space.join(one) for one in originals + [template + draw.choices(words, k=250) for _ in range(50)]]
    distinct += [" ".join(str(draw.randrange(1000)) for _ in range(50)) for _ in range(20)] + ["yes", "no"]
    for one in originals:
        for at in draw.sample(range(500), 5):
            one[at] = draw.choice(words)
    write([distinct[:60], distinct[60:], map(space.join, originals)])
    assert main(["prepare", "corpus", "--model", str(checkpoint), "--near-dedupe", "--out", "store"]) == 0
    store = MLMDataLoaders.from_files("store", checkpoint).train.plan.parts[0][0]
    assert store.hashes[: len(distinct)].tolist() == prepare(distinct, checkpoint, "distinct").hashes.tolist()
    assert len(store) <= len(distinct) + 5
    assert f"Dropped {len(distinct) + 100 - len(store)} near-copies, such as" in capsys.readouterr().out


def prose(draw, words):
    return [f"w{draw.randrange(5000)}" for _ in range(words)]


def test_documents_that_only_look_alike_to_minhash_are_kept(tok):
    draw = random.Random(0)
    genes = [" ".join(draw.choices("ACGT", k=3000)) for _ in range(10)]
    book = prose(draw, 2500)
    excerpts = [" ".join(book[start : start + 500]) for start in range(0, 2001, 10)]
    protein = "".join(draw.choices("ACDEFGHIKLMNPQRSTVWY", k=600))
    logo = draw.randbytes(3000).hex()
    posts = [" ".join([*prose(draw, 20), logo]) for _ in range(10)]
    write([genes + posts, excerpts, [protein, protein[:-1] + "X"]])
    store = prepare("corpus", tok, "store[1]", near_dedupe=True, workers=1)
    of_genes, of_book, of_protein = (set(shard.hashes.tolist()) for shard in store.shards)
    kept = [at for at, text in enumerate(excerpts) if Keyed.of([text]).hashes[0] in of_book]
    assert (len(of_genes), len(of_protein)) == (20, 1) and len(kept) < 100
    assert np.diff([*kept, len(excerpts)]).max() < 50  # so every word of the book is still there


def test_pairs_are_near_copies_only_if_both_texts_are(tok):
    context = prose(random.Random(0), 400)
    pairs = [{"q": question, "c": " ".join(context)} for question in ("Who?", "Why?", "When did it come to be so?")]
    pairs.append({"q": "Why?", "c": " ".join(context[:-1])})
    Path("a.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    assert len(prepare("a.jsonl", tok, "store", text_col="q", pair_col="c", near_dedupe=True)) == 3


def test_near_dedupe_refuses_rules_that_draw_at_random(tok):
    with pytest.raises(FasthugsError, match="other documents the second time"):
        prepare(write([TEXTS]), tok, "store", near_dedupe=True, rules=lambda text: text * (os.urandom(1)[0] % 2))


def test_signatures_outlast_a_bad_record(tok, capsys):
    good = (bad := Path(in_files(4), "03.jsonl")).read_text()
    bad.write_text(good + "{not json\n")
    with pytest.raises(FasthugsError, match="03.jsonl, line"):
        prepare("corpus", tok, "store", near_dedupe=True, workers=1)
    bad.write_text(good), capsys.readouterr()
    store = prepare("corpus", tok, "store", near_dedupe=True, workers=1)
    assert "Signing for near-copies: 1 of 1\n" in capsys.readouterr().err
    assert content(store) == content(prepare("corpus", tok, "anew", near_dedupe=True, workers=1))


def test_an_edit_that_keeps_size_and_date_is_noticed(tok):
    for text in "the cat sat", "the dog sat":
        os.utime(Path(write([[text]]), "00.jsonl"), (1e9, 1e9))
        assert content(prepare("corpus", tok, "store", workers=1)) == content(prepare([text], tok, "whole"))


@pytest.mark.parametrize("name, damage", [("keys.bin", lambda own: own[:-8]), ("tokens.bin", lambda own: own[::-1])])
def test_damage_in_a_copy_that_kept_its_dates_is_noticed(tok, name, damage):
    prepare(in_files(2), tok, "store", workers=1)
    stat = (file := next(Path(shutil.copytree("store", "copy")).rglob(name))).stat()
    file.write_bytes(damage(file.read_bytes())), os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(FasthugsError, match="damaged"):
        MLMDataLoaders.from_files("copy", tok)


def test_a_store_among_the_data_is_refused_before_any_work(tok):
    with pytest.raises(FasthugsError, match="lies among the data"):
        prepare(in_files(), tok, "corpus/store", workers=1)
    assert not Path("corpus/store").exists()


RAY_ON_LOOPBACK = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@pytest.fixture
def on_ray(monkeypatch):
    import ray

    for name, value in RAY_ON_LOOPBACK.items():
        monkeypatch.setenv(name, value)
    ray.init("local", num_cpus=2, include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1")
    yield {"executor": "ray", "workers": 3}  # more than the cluster has room for
    ray.shutdown()


def test_ray_gives_the_same_store_and_names_a_bad_record(tok, on_ray):
    store = prepare(in_files(4), tok, "store", **on_ray)
    assert store.content_hash == prepare("corpus", tok, "local", workers=1).content_hash
    Path("corpus/01.jsonl").write_text('{"text": "fine"}\n{not json\n')
    with pytest.raises(FasthugsError, match="01.jsonl, line 2"):
        prepare("corpus", tok, "store", **on_ray)


def test_a_kill_on_ray_loses_and_doubles_nothing(tok, on_ray):
    killed = Path("killed").absolute()

    def dying_once(text):
        if not killed.exists():
            killed.touch(), os.kill(os.getpid(), signal.SIGKILL)
        return text

    store = prepare(in_files(4), tok, "store", rules=[dying_once], **on_ray)
    assert killed.exists() and content(store) == content(prepare("corpus", tok, "whole"))


def test_a_ray_that_the_command_starts_lasts_for_all_its_steps(checkpoint):
    argv = ["prepare", in_files(2), "--model", str(checkpoint), "--executor", "ray", "--near-dedupe", "--out", "store"]
    env = os.environ | {"RAY_ADDRESS": "local", **RAY_ON_LOOPBACK}
    subprocess.run([sys.executable, "-m", "fasthugs", *argv], env=env, check=True, timeout=300)
    assert len(written()) == 2


@pytest.mark.parametrize("options", [{}, {"workers": 1}])
def test_held_out_parts_stay_out_of_a_store(tok, options):
    for number, part in enumerate(["train", "dev", "test"]):
        write([TEXTS[10 * number :][:10]], part)
    with pytest.warns(UserWarning, match="train part alone"):
        store = prepare("*/*.jsonl", tok, ".store", **options)
    assert content(store) == content(prepare("train", tok, ".train"))
    assert len(prepare("*/*.jsonl", tok, ".store", parts=False, **options)) == 30


SBATCH = r"""#!/bin/bash
# Runs the tasks of a job array one after another, as Slurm would.
job="${@: -1}" && cp "$job" job.sh
for task in $(seq 0 $(sed -n 's/^#SBATCH --array=0-\([0-9]*\).*/\1/p' job.sh)); do
    SLURM_ARRAY_TASK_ID=$task SLURM_NODELIST=here bash job.sh >> job.log 2>&1 || exit 1
done
echo Submitted batch job 1
"""


def test_the_job_for_slurm_gives_the_same_store(tok, monkeypatch):
    Path("bin").mkdir()
    for name, script in {"sbatch": SBATCH, "scontrol": "#!/bin/sh\necho here\n"}.items():
        Path("bin", name).write_text(script), Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")
    store = prepare(in_files(2), tok, "store", workers=5, executor="slurm")
    assert content(store) == content(prepare("corpus", tok, "whole"))
    assert "--array=0-1%5" in (job := Path("job.sh").read_text()) and "--wait" in job and "partition" not in job
