"""SmolVLM-256M's caption of each image from `transformers serve`, directly and through the proxy.

python benchmarks/serving_captions.py IMAGE...
"""

import argparse
import base64
import sys
from pathlib import Path

import openai
from serving_rig import free_port, pixelwall, running

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def caption(port: int, image: Path) -> str:
    url = f"data:image/{image.suffix[1:]};base64,{base64.b64encode(image.read_bytes()).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "Describe this image."},
    ]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
    try:
        answer = client.chat.completions.create(
            model=MODEL, messages=[{"role": "user", "content": content}], max_tokens=24, temperature=0
        )
    except openai.BadRequestError as error:
        return f"400 {error.code}"
    return repr(answer.choices[0].message.content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", type=Path, nargs="+")
    images, direct = parser.parse_args().images, free_port()
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", MODEL, "--host", "127.0.0.1"]
    with running([*command, "--port", direct], direct, "/health"), pixelwall(proxy := free_port(), direct):
        for image in images:
            print(
                f"{image}\n  direct: {caption(direct, image)}\n  proxy:  {caption(proxy, image)}", flush=True
            )


if __name__ == "__main__":
    main()
