"""Imported by a script: print the loops that `port` would choose, in every phase, and let the script go on."""

from resumer.porting import choose, stacks
from resumer.porting.watch import Watch

settled = set()
roles = {}


def on_step(stack, is_second):
    is_in_a_step = any(roles.get(loop, "epochs") != "epochs" for loop in stacks.loops_in(stack))
    if stack in settled or is_in_a_step:
        return
    if not is_second:
        watch.begin()
        return
    settled.add(stack)
    for statement, role in choose.choose(stack, watch.seen, ()).items():
        print("role", statement.node.lineno, roles.setdefault(statement, role), flush=True)
    watch.end()


watch = Watch(lambda: True, on_step)
watch.begin()
