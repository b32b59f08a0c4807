"""`sgl-eagle serve --dry-run`: print what would run and why, as a shell script or as JSON."""

import dataclasses
import json
import shlex
import sys
import textwrap

from sgl_eagle.common.keys import KEY_FLAGS
from sgl_eagle.common.masking import HIDDEN, hide_in_addresses, hide_secrets
from sgl_eagle.launch.nodes import hardware_for
from sgl_eagle.launch.options import Options
from sgl_eagle.launch.plan import QUIET_IMPORTS, make_plan
from sgl_eagle.launch.prepare import resolve
from sgl_eagle.launch.server import tree_environment, try_flags


def _assignment(name: str, value: str) -> str:
    if name in KEY_FLAGS:  # Without its key the shell stops, where the server would start open.
        return f'{name}="${{{name}:?set it to the key}}"'
    return f"{name}={shlex.quote(value)}"


def _script(remarks: list[tuple[str, str]], environment: dict[str, str], command: list[str]) -> str:
    comments = [
        textwrap.fill(
            sentence,
            100,
            initial_indent=f"# {topic + ':':<13}",
            subsequent_indent=f"#{'':14}",
            break_long_words=False,
            break_on_hyphens=False,
        )
        for topic, sentence in remarks
    ]
    lines = [_assignment(name, value) for name, value in environment.items()]
    lines.append(shlex.join(command[:3]))
    for word in command[3:]:
        if word.startswith("--"):
            lines.append("   ")
        lines[-1] += f" {shlex.quote(word)}"
    return "\n".join([*comments, " \\\n".join(lines)])


def dry_run(options: Options) -> int:
    hardware = hardware_for(options.hardware, dry_run=True)
    plan = make_plan(options, hardware)
    launch = resolve(plan, hardware)
    # This machine need not have the GPUs that the plan is for.
    try_flags(
        launch.tree, launch.arguments, QUIET_IMPORTS | launch.environment, plan.hidden_notices
    )

    whole = tree_environment(launch.tree, launch.environment)
    environment = {
        name: whole[name] for name in ("PYTHONPATH", "PYTHONSAFEPATH", *launch.environment)
    }
    environment |= dict.fromkeys(options.key_variables, HIDDEN)
    command = [sys.executable, "-m", "sglang.launch_server", *hide_secrets(launch.arguments)]
    # A model's address can hold a password.
    remarks = [(topic, hide_in_addresses(text)) for topic, text in launch.remarks]
    if options.key_variables:
        names = " and ".join(options.key_variables)
        remarks.append(("keys", f"not shown. Set {names} where this command runs."))
    if options.json:
        report = {
            "command": command,
            "environment": environment,
            "profile": launch.profile.name,
            "settings": [dataclasses.asdict(setting) for setting in launch.profile.settings],
            "memory": launch.fit.as_json(),
            "remarks": [{"topic": topic, "text": text} for topic, text in remarks],
        }
        print(json.dumps(report, indent=2))
    else:
        print(_script(remarks, environment, command))
    return 0
