"""Ctrl-C at any line of a load or a store reaches the program, and leaves later calls right."""

import pytest

WATCHING = '''
    import dis, functools, os, sys
    import magicache

    PACKAGE = os.path.dirname(magicache.__file__) + os.sep

    def watch(cls, name, on_place):
        """Tell `on_place` of each line of magicache that runs under this method."""
        method = getattr(cls, name)

        def on_line(frame, event, _):
            # Python comes back to the line of a `with` to call __exit__, and handles no signal there.
            if event == "line" and frame.f_lasti <= with_offsets(frame.f_code).get(frame.f_lineno, frame.f_lasti):
                on_place((frame.f_code.co_filename, frame.f_lineno))
            return on_line

        def on_call(frame, *_):
            if frame.f_code.co_filename.startswith(PACKAGE) and frame.f_code.co_name != "<module>":
                return on_line

        def watched(*args):
            sys.settrace(on_call)
            try:
                return method(*args)
            finally:
                sys.settrace(None)

        setattr(cls, name, watched)

    @functools.cache
    def with_offsets(code):
        steps = (step for step in dis.get_instructions(code) if step.opname in ("BEFORE_WITH", "LOAD_SPECIAL"))
        return {step.positions.lineno: step.offset for step in steps}
'''

# A kernel is loaded once in a process. So the process forks at each line, and the child is interrupted.
LOAD = """
    import os, sys, torch, magicache
    from watching import watch
    from tests.support.inside import report

    x = torch.ones(4)
    first, second = magicache.compile(lambda x: x + 1), magicache.compile(lambda x: x + 100)
    if sys.argv[1] == "cold":
        first(x), second(x)
        sys.exit()
    failed, parent = {}, os.getpid()

    def on_place(place):
        if os.getpid() == parent and place not in failed:
            failed[place] = False
            offsets = {n: os.lseek(n, 0, os.SEEK_CUR) for n in range(3, 30) if os.path.isfile(f"/proc/self/fd/{n}")}
            if not (child := os.fork()):
                raise KeyboardInterrupt
            failed[place] = bool(os.waitpid(child, 0)[1])
            for descriptor, offset in offsets.items():
                os.lseek(descriptor, offset, os.SEEK_SET)

    watch(sys.modules["magicache.runtime.call"].Dispatcher, "_load", on_place)
    try:
        first(x)
    except KeyboardInterrupt:
        assert (second(x).tolist(), first(x).tolist()) == ([101] * 4, [2] * 4)
        assert not magicache.stats()["errors"] and "torch._dynamo" not in sys.modules
        os._exit(0)
    assert os.getpid() == parent, "the interrupt was swallowed"
    report(lines=len(failed), failed=[place for place in failed if failed[place]])
"""

STORE = """
    import itertools, sys, torch, magicache
    from magicache.store import Store
    from watching import watch
    from tests.support.inside import report

    x, done = torch.ones(2), []

    def compiled(number):
        return magicache.compile(eval(f"lambda x: x + {number}", globals()), backend="eager")

    def on_place(place):
        if is_armed and place not in done:
            done.append(place)
            raise KeyboardInterrupt

    if sys.argv[1] == "cold":
        watch(Store, "publish", on_place)
        for number in itertools.count():
            function, is_armed = compiled(number), True
            try:
                function(x)
                break
            except KeyboardInterrupt:
                is_armed = False
                assert function(x).tolist() == [number + 1] * 2, done[-1]
        assert len(done) == number, "an interrupt was swallowed"
        report(lines=number)
    else:
        report(results=[compiled(number)(x)[0].item() for number in range(int(sys.argv[1]))])
"""


@pytest.mark.slow
def test_a_load_that_is_interrupted_at_any_line_mixes_up_no_kernels(project):
    project.write("watching.py", WATCHING)
    project.write("main.py", LOAD)
    project.run("main.py", "cold")
    warm = project.run("main.py", "warm", new_machine=True, MAGICACHE_ON_MISS="strict")
    assert warm.report["lines"] > 100 and warm.report["failed"] == [], warm.stderr


@pytest.mark.long
def test_a_store_that_is_interrupted_at_any_line_stays_whole(project):
    project.write("watching.py", WATCHING)
    project.write("main.py", STORE)
    cold = project.run("main.py", "cold").report
    assert cold["lines"] > 50 and cold["stats"]["errors"] == cold["stats"]["timeouts"] == 0
    warm = project.run("main.py", cold["lines"]).report
    assert warm["results"] == list(range(1, cold["lines"] + 1))
    assert not warm["traced"] and warm["stats"]["errors"] == 0
    project.run("-m", "magicache", "verify")
