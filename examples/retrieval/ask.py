"""Answer a question from a folder of texts and pictures, with three models on one server.

bulkhead serve examples/retrieval/models --openai-port 9000
python examples/retrieval/ask.py examples/retrieval/notes "When does the office open?"
"""

import argparse
import base64
import json
import mimetypes
import re
import sys
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np

CANDIDATES = 5


def post(url, **body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=300) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        sys.exit(json.load(error)["error"]["message"])
    except urllib.error.URLError as error:
        sys.exit(f"{url}: {error.reason}")


def chat(api, text, picture=None):
    content = [{"type": "text", "text": text}]
    if picture:
        data = base64.b64encode(picture.read_bytes()).decode()
        url = f"data:{mimetypes.guess_type(picture)[0]};base64,{data}"
        content.insert(0, {"type": "image_url", "image_url": {"url": url}})
    messages = [{"role": "user", "content": content}]
    reply = post(f"{api}/chat/completions", model="vision", messages=messages, temperature=0, max_tokens=40)
    return reply["choices"][0]["message"]["content"].strip()


def is_picture(file):
    return file.suffix.lower() in (".jpg", ".jpeg", ".png", ".webp")


def read_passages(api, folder):
    """Each paragraph of a text, and a caption for each picture, with its file."""
    for file in sorted(folder.iterdir()):
        if is_picture(file):
            yield file, chat(api, "Describe this picture briefly.", file)
        elif file.suffix.lower() in (".txt", ".md"):
            paragraphs = re.split(r"\n\s*\n", file.read_text("utf-8-sig", errors="replace"))
            yield from ((file, each.strip()) for each in paragraphs if each.strip())


def embed(api, texts):
    reply = post(f"{api}/embeddings", model="embedder", input=texts)
    return np.array([each["embedding"] for each in reply["data"]])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    parser.add_argument("--api", default="http://127.0.0.1:9000/v1")
    options = parser.parse_args()
    api, question = options.api, options.question

    passages = list(read_passages(api, options.folder)) if options.folder.is_dir() else []
    if not passages:
        sys.exit(f"{options.folder} is not a folder with texts or pictures")
    # A real service would keep these vectors in an index.
    similarities = embed(api, [text for _, text in passages]) @ embed(api, [question])[0]
    nearest = [passages[index] for index in np.argsort(-similarities)[:CANDIDATES]]

    ranked = post(f"{api}/rerank", model="reranker", query=question, documents=[text for _, text in nearest])
    file, text = nearest[ranked["results"][0]["index"]]
    print(f"From {file.name}: {text}")
    print(chat(api, question, file) if is_picture(file) else chat(api, f"{text}\n\n{question}"))


if __name__ == "__main__":
    main()
