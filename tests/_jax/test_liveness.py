import jax

from purejaxrl._jax.liveness import find_live_inputs


def test_find_live_inputs_follows_calls_loops_and_branches():
    @jax.jit
    def double_both(first, second):
        return first * 2, second * 2

    def compute_total(used, discarded, in_scan, in_while, in_branch, condition, only_passed):
        def double(value):
            doubled, _ = double_both(value, only_passed)
            return doubled

        total, _ = double_both(used, discarded)
        total, _ = jax.lax.scan(lambda total, _: (total + double(in_scan), None), total, length=2)
        total = jax.lax.while_loop(
            lambda total: total < 9, lambda total: double(in_while) + total, total
        )
        return jax.lax.cond(condition > 0, lambda: double(in_branch), lambda: total)

    is_live = find_live_inputs(jax.make_jaxpr(compute_total)(*[1.0] * 7).jaxpr)
    assert is_live == (True, False, True, True, True, True, False)
