"""Downloads a checkpoint and runs it in PEFT: python export.py FOLDER [tinker://PATH]

Without a path, it downloads your latest checkpoint. This example needs torch and peft.
"""

from __future__ import annotations

import sys
import urllib.request
from pathlib import Path

import peft
import tinker
import torch
import transformers

from chat import prompt_tokens, require_server

MESSAGE = "A table for three on Friday at 8pm, please. The name is Lena."


def download(rest: tinker.RestClient, folder: Path, path: str | None = None) -> None:
    if path is None:
        checkpoints = rest.list_user_checkpoints(limit=1).result().checkpoints
        path = (
            checkpoints[0].tinker_path if checkpoints else sys.exit("There is no checkpoint: run supervised.py first.")
        )
    folder.mkdir(parents=True, exist_ok=True)
    for name, url in rest.get_external_weights_urls(path).result().urls.items():
        urllib.request.urlretrieve(url, folder / name)
    print(f"{path} is in {folder}")


def reply_in_peft(folder: Path, message: str) -> str:
    name = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), folder
    )
    prompt = torch.tensor([prompt_tokens(tokenizer, message)])
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=24, do_sample=False)
    return str(tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    require_server()
    download(tinker.RestClient(), Path(sys.argv[1]), *sys.argv[2:])
    print(MESSAGE, "->", reply_in_peft(Path(sys.argv[1]), MESSAGE))
