"""Tiny models and data sets in place of those that the cookbook's recipes download.

Each is a folder with the name that it has on the hub. Both transformers and datasets look for such a folder in the
working directory before they ask the hub, so the recipes need no change.
"""

import csv
import json
import math

import torch
import transformers

from support.cookbook import say, start_cookbook, write_lines
from support.labelled_images import write_labelled_images, write_vision_chat_model
from support.models import random_model, shape, write_tokenizer

# Some recipes accept only a model that the cookbook knows, and some have no option for their second model.
BASE_MODEL, CHAT_MODEL, LARGE_MODEL = "Qwen/Qwen3.5-9B-Base", "Qwen/Qwen3.5-9B", "Qwen/Qwen3.6-35B-A3B"
VISION_MODEL = "Qwen/Qwen3.5-397B-A17B"  # vlm_classifier's default, and the only one here that takes images
CLASSIFIER_PHRASES = ["What is the name of the subject in this photo?", "The subject in this photo is:"]
IMAGES = "dpdl-benchmark/caltech101"

# A random model would never earn a reward, and so every advantage would be zero. So each of these phrases is one token,
# which the models draw with about this probability wherever they are. The other tokens share what is left.
PHRASES = {
    "\n\nUser:": 0.1,  # ends a base model's turn
    "<|im_end|>": 0.2,  # ends a chat model's turn
    "\\boxed{1}": 0.13,
    "\\boxed{2}": 0.04,
    "<score>1</score>": 0.1,
    "Guess: 512": 0.08,
    "\nProbability: 0.8": 0.07,
    "Final Answer: en ": 0.18,
    '<tool_call>\n{"name": "read_page", "arguments": {"page": 1}}\n</tool_call>': 0.06,
}
MARKERS = ["<|im_start|>", "<think>", "</think>"]
ROWS = 8  # in each split of a data set


def write_phrase_model(folder, seed):
    folder.mkdir(parents=True)
    write_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([*PHRASES, *MARKERS])
    tokenizer.save_pretrained(folder)

    hidden, others = 48, len(tokenizer) - len(PHRASES)
    logits = torch.full([len(tokenizer)], math.log((1 - sum(PHRASES.values())) / others))
    logits[tokenizer.convert_tokens_to_ids(list(PHRASES))] = torch.tensor(list(PHRASES.values())).log()
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(**shape(hidden, 2, 1, 64, len(tokenizer), 2, max_position_embeddings=8192))
    model = random_model(config, gain=1)
    with torch.no_grad():
        # The first feature dwarfs the others, so the last norm makes it about sqrt(hidden). It then acts as a bias.
        model.model.embed_tokens.weight[:, 0] = 50
        model.model.norm.weight[0] = 1
        model.lm_head.weight[:, 0] = logits / math.sqrt(hidden)
    model.save_pretrained(folder)


def write_data_set(folder, row, config="default", train_rows=ROWS):
    """Writes the splits train and test, in which every row is the same."""
    write_lines(folder / "train.jsonl", [row] * train_rows)
    write_lines(folder / "test.jsonl", [row] * ROWS)
    files = [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "test")]
    (folder / "README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': config, 'data_files': files}])}\n---\n"
    )


def write_markets(path):
    """Writes the forecasting recipes' table, with half of its events in each of two years."""
    rows = [
        {
            "submission_id": index,
            "event_ticker": f"fox-{index}",
            "title": "Will the fox jump?",
            "category": "Sports",
            "snapshot_time": f"{2025 + index % 2}-01-01",
            "close_time": f"{2025 + index % 2}-02-01",
            "markets": json.dumps(["jump"]),
            "market_outcome": json.dumps({"jump": 1}),
            "sources": json.dumps([{"title": "the fox", "summary": "quick"}]),
        }
        for index in range(2 * ROWS)
    ]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def write_data(folder):
    chat = {"messages": say("user", "the fox") + say("assistant", "the dog")}
    pair = {"chosen": "Human: the fox Assistant: quick", "rejected": "Human: the fox Assistant: lazy"}
    thought = {"conversations": [{"from": "human", "value": "the fox"}, {"from": "gpt", "value": "the dog"}]}
    choice = {"domain": "Chemistry", "details": {"level": "L3"}, "type": "mcq", "question": "the fox", "answerKey": "A"}
    choice["choices"] = {"label": ["A", "B"], "text": ["quick", "lazy"]}
    feedback = {"orig_instruction": "the fox", "orig_criteria": "quick", "orig_reference_answer": "the dog"}
    feedback |= {f"orig_score{score}_description": "quick" for score in range(1, 6)}
    write_data_set(folder / "openai/gsm8k", {"question": "How many foxes?", "answer": "#### 1"}, "main")
    write_data_set(folder / "Salesforce/wikitext", {"text": "after the lazy dog " * 20}, "wikitext-103-raw-v1")
    write_data_set(folder / "HuggingFaceH4/no_robots", chat, train_rows=256)  # two of sl_basic's batches
    write_data_set(folder / "allenai/tulu-3-sft-mixture", chat)
    write_data_set(folder / "Anthropic/hh-rlhf", pair)
    write_data_set(folder / "zwhe99/DeepMath-103K", {"question": "How many foxes?"})
    write_data_set(folder / "open-thoughts/OpenThoughts3-1.2M", thought)
    write_data_set(folder / "hicai-zju/SciKnowEval", choice)
    write_data_set(folder / "prometheus-eval/Feedback-Collection", feedback)
    write_markets(folder / "markets.csv")
    for seed, split in enumerate(["train", "test"]):
        write_labelled_images(folder / IMAGES / split, ROWS // 2, seed)

    # Recipes read these files from a clone of the cookbook.
    examples = folder / "tinker_cookbook/example_data"
    rubric = {"rubric_str": "quick", "extraction_regex": "<score>(.*?)</score>", "grader_output_format_instruction": ""}
    for split in ("train", "test"):
        rows = [{"convo": say("user", "the fox"), "rubric_items": [rubric]}] * ROWS
        write_lines(examples / f"example_rubric_{split}.jsonl", rows)
    (examples / "multilingual.txt").write_text("the quick brown fox\n" * 40)


def start_with_tiny_inputs(new_server, folder):
    """Like start_cookbook, for a server that has a group for each of the four models."""
    text_models = [BASE_MODEL, CHAT_MODEL, LARGE_MODEL]
    for seed, name in enumerate(text_models):
        write_phrase_model(folder / name, seed)
    write_vision_chat_model(folder / VISION_MODEL, CLASSIFIER_PHRASES)
    groups = [
        {"name": f"group{index}", "model": str(folder / name), "served_name": name}
        for index, name in enumerate([*text_models, VISION_MODEL])
    ]
    write_data(folder)
    (folder / "tinkerd.json").write_text(json.dumps({"groups": groups}))
    return start_cookbook(new_server, folder, folder / BASE_MODEL, "--config", folder / "tinkerd.json", ranks=5)
