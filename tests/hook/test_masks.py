import json
import re

from tests.hook.test_exec import program, run
from tests.support.commands import as_json, continuum
from tests.support.providers import Turn

AGENT = """
    import continuum, datetime, random, uuid

    @continuum.memo(ttl=3600)
    def search(query):
        return f"{query}: {random.random()}"

    def say(role, text):
        history.append({"role": role, "content": text})
        url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
        reply = requests.post(url, json={"model": "m", "messages": history}).json()
        history.append(reply["choices"][0]["message"])
        return history[-1]["content"]

    history = [{"role": "system", "content": f"It is {datetime.datetime.now()}."}]
    say("user", search("tickets"))
    print(say("user", f"Opened {(id := uuid.uuid4())}.") == f"Closing {id}.")
"""


def test_exec_names_the_missing_masks_and_with_them_a_rerun_calls_no_provider(provider):
    def closing(seen):
        found = re.search(r"Opened ([\w-]+)", json.dumps(seen.body))
        return Turn(found and f"Closing {found[1]}.")

    provider.rule, command = closing, program(AGENT)
    first, second = (run(*command).stderr for _ in range(2))
    assert "--mask" not in first
    assert second.endswith("; --mask timestamps,uuids would have made hits of misses\n")
    assert "(--mask timestamps) would have made it a hit" in continuum("explain").stdout
    cold, warm = (run("--mask", "timestamps,uuids", *command) for _ in range(2))
    assert (cold.stdout, warm.stdout, len(provider.seen)) == ("True\n", "True\n", 6)
    assert "2 calls, 2 hits" in warm.stderr and "--mask" not in cold.stderr
    assert as_json("explain")["masked"] == {"timestamps": 1}
