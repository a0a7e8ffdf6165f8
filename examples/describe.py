"""Asks a model of any family about one or several images."""

import argparse

from lorgnette import LLM, LoRARequest, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a hub id or a folder")
parser.add_argument("images", nargs="+", metavar="IMAGE", help="a path or a URL")
parser.add_argument(
    "--question", default="Describe what you see.", help="leave it empty for LightOnOCR"
)
parser.add_argument("--lora", help="an adapter's folder or hub id")
parser.add_argument("--max-tokens", type=int, default=256)
args = parser.parse_args()

content = [{"type": "image_url", "image_url": {"url": image}} for image in args.images]
if args.question:
    content.append({"type": "text", "text": args.question})
messages = [{"role": "user", "content": content}]
lora_request = None
if args.lora:
    lora_request = LoRARequest("adapter", 1, args.lora)

llm = LLM(args.model)
params = SamplingParams(temperature=0, max_tokens=args.max_tokens)
(output,) = llm.chat(messages, params, use_tqdm=False, lora_request=lora_request)
print(output.outputs[0].text)
