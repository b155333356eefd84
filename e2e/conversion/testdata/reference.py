"""Prints the token ids and top logits that transformers gives for one model.

Run by: go test ./e2e/conversion -python PYTHON
"""

import json
import sys

import torch
import transformers

TEXTS: list[str] = [
    "Hello, world!",
    "  two spaces,\ta tab, and three at the end   ",
    "lines\n\n\nand\r\nreturns \n !\n\n.\n",
    "It's Tess's; they'RE 'sea' can'T",
    "12312312 and 3.123, a1e2 1,231",
    "naïve Ωμέγα Привет مرحبا 漢字かな 한글",
    "👩‍👩‍👧 🇳🇴 \u00a0\u200b\ufeff",
    "a\x00s\x7f",
    " <|im_start|>user\nset<|im_end|> <|im_end",
    "if (a!=e) {...}!!!as",
]
PROMPT = (
    "The ferry leaves at seven, and the crossing takes two hours. "
    "Anyone who misses it has to wait until the next"
)


def main(source: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    prompt: list[int] = tokenizer.encode(PROMPT)
    with torch.no_grad():
        top = model(torch.tensor([prompt])).logits[0, -1].topk(10)
    texts = ",\n  ".join(json.dumps({"text": t, "ids": tokenizer.encode(t)}) for t in TEXTS)
    print(f'{{"transformers": "{transformers.__version__}",\n "texts": [\n  {texts}],')
    print(f' "prompt": {prompt},\n "top_ids": {top.indices.tolist()},')
    print(f' "top_logits": {[round(v, 4) for v in top.values.tolist()]}}}')


if __name__ == "__main__":
    main(sys.argv[1])
