"""Teaches SmolLM2-135M-Instruct to call tools, serves it, and scores its calls on requests that it has not seen.

    python benchmarks/tool_tuning.py FOLDER

The requests are composed from the patterns below, and written in OpenAI's fine-tuning format. Each offers its tool and
one other. No held-out request has a name, a place, a thing or a number that is in training.
"""

import json
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import servers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_TRAINING, NUM_HELD_OUT = 400, 100
WORDS = {
    "city": "Oslo Lima Cairo Perth Quito Hanoi Dakar Porto Turin Osaka Denver Lagos Riga Tunis Leeds Austin Bergen "
    "Kyoto Malmo Nairobi Seville Dublin Geneva Havana Manila Naples Ottawa Prague Zagreb Boston Krakow Mumbai",
    "to": "Ana Ben Chloe Dev Elena Farid Grace Hugo Ines Jamal Kira Liam Mei Noor Omar Priya Quinn Rosa Sam Tara Umar "
    "Vera Will Ximena Yuki Zoe Arjun Bella Carlos Dina Emil Fatima",
    "item": "apples rope candles soap rice pencils lemons towels nails batteries eggs socks onions stamps plates tea "
    "carrots gloves bread mugs honey paper beans forks yoghurt pears salt brushes milk boxes olives tape",
    "text": "hello|running late|call me|see you soon|good night|dinner is ready|on my way|well done|bring the keys|"
    "happy birthday|the door is open|meet at noon|thank you|I am home|train is delayed|lunch tomorrow|good luck|"
    "send the file|all is well|wait for me|it is raining|come over|sleep well|the cat is fed",
}
VALUES = {name: words.split("|" if "|" in words else " ") for name, words in WORDS.items()}
VALUES |= {"minutes": list(range(2, 90)), "count": list(range(2, 50)), "unit": ["celsius", "fahrenheit"]}
# The last pattern of each is never trained on.
PATTERNS = {
    "get_weather": [
        "What is the weather in {city}, in {unit}?",
        "How warm is {city} today? Use {unit}.",
        "In {unit}, give me the temperature for {city}.",
        "I am flying to {city}. Is it cold there, in {unit}?",
        "Tell me the forecast for {city} in {unit}, please.",
    ],
    "set_timer": [
        "Set a timer for {minutes} minutes.",
        "Wake me in {minutes} minutes.",
        "I need a {minutes} minute countdown.",
        "Let me know when {minutes} minutes have passed.",
        "Could you ring after {minutes} minutes?",
    ],
    "send_message": [
        'Send {to} the message "{text}".',
        'Text "{text}" to {to}.',
        'Tell {to}: "{text}"',
        'Please let {to} know "{text}".',
        'Write "{text}" to {to} for me.',
    ],
    "add_to_cart": [
        "Add {count} packs of {item} to my cart.",
        "Buy {item}, {count} of them.",
        "I want to order {count} {item}.",
        "We are out of {item}. Get {count}.",
        "Put {count} {item} in the basket.",
    ],
}


def arguments_of(name: str) -> list[str]:
    return [key for key in VALUES if f"{{{key}}}" in PATTERNS[name][0]]


def tool(name: str) -> dict:
    def schema(key: str) -> dict:
        return {"enum": VALUES[key]} if key == "unit" else {"type": "string" if key in WORDS else "integer"}

    properties = {key: schema(key) for key in arguments_of(name)}
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


def example(chance: random.Random, held_out: bool, new_wording: bool = False) -> dict:
    def value(key: str) -> object:
        own = [each for index, each in enumerate(VALUES[key]) if key == "unit" or (index % 4 == 3) == held_out]
        return chance.choice(own)

    name, other = chance.sample(sorted(PATTERNS), 2)
    arguments = {key: value(key) for key in arguments_of(name)}
    request = chance.choice(PATTERNS[name][-1:] if new_wording else PATTERNS[name][:-1]).format(**arguments)
    call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    messages = [{"role": "user", "content": request}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    return {"messages": messages, "tools": [tool(each) for each in chance.sample([name, other], 2)]}


def is_right(port: int, case: dict) -> bool:
    question, expected = case["messages"]
    body = {"messages": [question], "tools": case["tools"], "temperature": 0, "max_tokens": 64}
    message = servers.post(port, "/v1/chat/completions", body)[1]["choices"][0]["message"]

    def calls(reply: dict) -> list:
        return [
            (each["function"]["name"], json.loads(each["function"]["arguments"]))
            for each in reply.get("tool_calls", ())
        ]

    return calls(message) == calls(expected)


def main(folder: Path) -> None:
    chance = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    data = folder / "calls.jsonl"
    data.write_text("".join(json.dumps(example(chance, False)) + "\n" for _ in range(NUM_TRAINING)))
    options = ["--lora=16", "--epochs=1", "--batch-size=2", "--lr=1e-3", "--set=data.chat_template=chatml"]
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "meshwright", "finetune", MODEL, data, "--out", folder / "run", *options], check=True
    )
    print(f"Trained in {(time.perf_counter() - started) / 60:.1f} minutes")

    cases = {new: [example(chance, True, new) for _ in range(NUM_HELD_OUT)] for new in (False, True)}
    for model in (folder / "run", MODEL):
        with servers.meshwright(model) as server, ThreadPoolExecutor(16) as pool:
            for new_wording, own in cases.items():
                num_right = sum(pool.map(lambda case, port=server.port: is_right(port, case), own))
                print(f"{model}: {num_right} of {len(own)} with new values{' and new wording' * new_wording}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
