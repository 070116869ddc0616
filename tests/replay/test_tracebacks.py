"""A traceback through a hit names the lines that the source has now."""

import textwrap

HELPERS = """
    def make_check(limit):
        # more
        def check(x):
            # more
            return 1 / (limit - 1)

        return check
"""

MAIN = """
    import traceback, torch, magicache, helpers
    from tests.support.inside import report

    @torch.compiler.disable
    def fail_at(place, wanted):
        assert place != wanted

    # more
    def step(x, wanted):
        x = x + 1
        # more
        fail_at(1, wanted)
        x = x * 2
        # more
        fail_at(
            # more
            2, wanted
        )
        # more
        return x.index_select(0, torch.tensor([5 * (wanted == 3)])), helpers.make_check(1), lambda: 1 / 0

    def places(function, *args):
        try:
            function(*args)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            return [frame.line for frame in frames if frame.filename in (__file__, helpers.__file__)]

    step, x = magicache.compile(step, backend="eager", dynamic=False), torch.ones(2)
    _, check, inner = step(x, 0)
    report(lines=[*(places(step, x, wanted) for wanted in (1, 2, 3)), places(check, x), places(inner)])
"""


def test_comments_that_were_added_inside_a_function_move_its_lines(project):
    reports = []
    for more in ("", "# one\n# two\n# three"):
        for name, text in (("helpers.py", HELPERS), ("main.py", MAIN)):
            project.write(name, textwrap.dedent(text).replace("# more", more))
        reports.append(project.run("main.py").report)
    cold, warm = reports
    assert not warm["traced"]
    assert "fail_at(1, wanted)" in cold["lines"][0] and cold["lines"][3][-1] == "return 1 / (limit - 1)"
    assert warm["lines"] == cold["lines"]
