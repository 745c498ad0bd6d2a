"""Lists the outcomes in a file of Bazel's build events, one a line, as `STATUS [LOG]`.

STATUS is 0 for a test that passed, and 1 for one that failed or a target that did not build. A
target that Bazel left out, because this machine lacks what it needs, is listed as `skipped LABEL`.
"""

import json
import sys
from urllib.parse import unquote, urlparse


def main(events_path: str) -> None:
    with open(events_path) as events:
        for event in map(json.loads, events):
            if "testResult" in event:
                result = event["testResult"]
                outputs = {file["name"]: file["uri"] for file in result.get("testActionOutput", [])}
                log = unquote(urlparse(outputs.get("test.log", "")).path)
                print(int(result.get("status") != "PASSED"), log)
            elif event.get("aborted", {}).get("reason") == "SKIPPED":
                if target := event["id"].get("targetCompleted"):
                    print("skipped", target["label"])
            elif "completed" in event and not event["completed"].get("success"):
                print(1)


if __name__ == "__main__":
    main(sys.argv[1])
