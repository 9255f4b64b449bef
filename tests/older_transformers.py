"""Run by `test_exports` under transformers 4: what it makes of some texts with each export in a folder."""

import json
import sys
from pathlib import Path

import torch
import transformers


def outcome(folder, inputs):
    tok = transformers.AutoTokenizer.from_pretrained(folder)
    [architecture] = transformers.AutoConfig.from_pretrained(folder).architectures
    model = getattr(transformers, architecture).from_pretrained(folder)
    batch = tok(*inputs, padding=True, return_tensors="pt")
    with torch.no_grad():
        return {**batch, "logits": model(**batch).logits, "special": sorted(tok.all_special_ids)}


if __name__ == "__main__":
    root, results = Path(sys.argv[1]), {"version": transformers.__version__}
    for name, inputs in json.loads((root / "inputs.json").read_text()).items():
        try:
            results[name] = outcome(root / name, inputs)
        except Exception as error:
            results[name] = repr(error)
    torch.save(results, root / "results.pt")
