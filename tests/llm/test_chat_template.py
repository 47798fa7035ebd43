"""Tests that chat templates render as in transformers, and are stopped at their time and memory limits."""

import concurrent.futures
import dataclasses
import tracemalloc

import pytest
import transformers
from tiny_language_models import make_tokenizer

import shoal as sh
from shoal.llm.chat import resource_limits
from shoal.llm.chat.template import render

HELLO = [{"role": "user", "content": "hi"}]
SPIN = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@dataclasses.dataclass
class Message:
    role: str
    content: str


CONVERSATION = [
    Message("system", " Be <brief>.\n"),
    {"role": "user", "content": [{"type": "text", "text": "café?"}], "name": None},
    {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [{"f": {2: (1.5, None, True)}}]},
    {"role": "tool", "content": "a,b\tc"},
]


def repeated(first, step, times=99999):
    """A template that sets `n.x` to the expression `first`, and then repeatedly to the expression `step`."""
    loop = f"{{% for _ in range({times}) %}}{{% set n.x = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(x={first}) %}}{loop}"


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(resource_limits, "MAX_SIZE", 1 << 16)


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages }} {{ tools }} {{ documents }} {{ add_generation_prompt }} {{ other is defined }}",
        "{{ messages | tojson }}{{ messages[1] | tojson(true, 2) }}"
        "{{ messages[0] | tojson(sort_keys=true) }}",
        "{{ messages[2] | tojson(separators=(',', ':'), indent=none) }}{{ strftime_now('%%') }}",
        "  {% for m in messages %}\n  {% if loop.first %}{% continue %}{% endif %}\n{{ m.role }}\n"
        "{% if loop.revindex == 2 %}{% break %}{% endif %}{% endfor %}\n",
        "{% set x = 1 %}{%- generation -%} {% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}",
        "{{ '{% generation %}' }}{% raw %}{% generation %}{% endraw %}",
        "{% for m in messages if m.content is string %}"
        "{{ loop.length ~ m.role ~ nothing ~ none }}{% endfor %}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% else %}-{% endfor %}",
        "{% macro f(a, b=2) %}{{ a + b }}{{ varargs }}{{ kwargs }}{{ caller() }}{% endmacro %}"
        "{% call f(*[1, 2, 3], **{'budget': 4}) %}!{% endcall %}",
        "{% set n = namespace(a=[], self=1) %}{% set n.a = n.a + [1] %}"
        "{% set a, b = 1, 2 %}{{ n.a, a < b < 3 }}",
        "{{ dict(a=1) }}{{ dict([(1, 2)]) }}{{ dict.fromkeys('ab', 0) }}{{ {'a': 1}.items() | list }}",
        "{{ messages | selectattr('role', 'equalto', 'tool') | map(attribute='content') | join('|') }}",
        "{{ none | select | list }}{{ nothing | join }}{{ messages | reverse | first }}{{ messages[::-2] }}",
        "{{ messages | sort(attribute='role') | groupby('role')"
        " | map('first') | unique | batch(3, 0) | list }}",
        "{% set c = messages[3].content %}{{ c.split(',') }}{{ c.rsplit(None, 1) }}{{ c.expandtabs(4) }}"
        "{{ '-'.join(c | reject('eq', 'a')) }}{{ c.replace('a', 'bb').strip('b').rjust(9) }}{{ c.encode() }}",
        "{{ '%5s %.2f' % ('a', 1) }}{{ '%(a)s' | format(a=1) }}"
        "{{ '{0:>{1}}{k.role}'.format(1, 3, k=messages[0]) }}",
        "{{ '{a}'.format_map({'a': 1}) }}{{ 2 ** 70 // 3 - 1 }}"
        "{{ 2.567 | round(1) }}{{ 6 is divisibleby 3 }}",
        "{% set c = messages[0].content %}{{ c | trim | title | center(20) | indent(2, true) | wordwrap(5) }}"
        "{{ c | striptags | urlize }}{{ c | replace('B', 'b', 1) | pprint }}{{ [1, 2] | sum }}",
        "{% filter upper %}a{% set x | trim %} b {% endset %}{{ x }}{% endfilter %}",
        "{% autoescape true %}<{{ messages[0].content ~ ('<' | safe) }}{{ ['<'] }}{% endautoescape %}",
    ],
)
def test_a_template_renders_as_in_transformers(template):
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=make_tokenizer(), chat_template=template)
    expected = theirs.apply_chat_template(CONVERSATION, tokenize=False, add_generation_prompt=True)
    assert render(template, CONVERSATION, {}) == expected


@pytest.mark.parametrize(
    "template",
    [
        *(
            f"{{{{ {expression} }}}}"
            for expression in [
                "'a' * 10**12",
                "10**12 * [0]",
                "9 ** (9 ** 9)",
                "5 | round(-(10**9))",
                "'a' | center(10**9)",
                "'a'.ljust(10**9)",
                "('a' | attr('zfill'))(10**9)",
                "'a'.encode().center(10**9)",
                "(1).to_bytes(10**9, 'big')",
                "('\t' * 9999).expandtabs(9999)",
                "('\n' * 9999) | indent(9999)",
                "('a' * 9999) | replace('a', 'b' * 9999)",
                "('a' * 9999).replace('', 'b' * 9999)",
                "('a' * 9999).translate({97: 'b' * 9999})",
                "('a' * 9999).join('b' * 9999)",
                "range(2000) | join('b' * 50000)",
                "range(2000) | map('center', 50000) | list",
                "range(2000) | map(attribute='x', default='b' * 50000) | join",
                "range(2000) | groupby('x', 'b' * 50000)",
                "[['a' * 50000]] | sort(attribute='0,' * 2000)",
                "[1] | batch(10**9, 0) | list",
                "[1] | slice(10**9) | list",
                "[[1]] | tojson(indent=10**9)",
                "([0] * 2000) | tojson(separators=('a' * 50000, ''))",
                "('a ' * 2000) | wordwrap(1, wrapstring='b' * 50000)",
                "'%999999999s' % 1",
                "'%.999999999f' | format(1)",
                "'%*s' % (10**9, 1)",
                "('%(a)s' * 2000) % {'a': 'b' * 50000}",
                "'%999999999s' is odd",
                "'{:999999999}'.format(1)",
                "'{:{}{}}'.format(1, '99999', '9999')",
                "('{a}' * 2000).format_map({'a': 'b' * 50000})",
                "lipsum(10**9)",
                "strftime_now('%9999Y' * 9999)",
            ]
        ),
        *(repeated("'ab'", step) for step in ["n.x + n.x", "n.x ~ n.x", "[n.x, n.x]", "{1: n.x, 2: n.x}"]),
        *(repeated("'\"&'", step) for step in ["n.x | tojson", "[n.x] | string", "dict(a=n.x, b=n.x)"]),
        repeated("3", "n.x * n.x"),
        repeated("[0]", "n.x + n.x"),
        repeated("0", "namespace(before=n.x, text='a' * (50000 + _))", 2000),
        repeated("0", "namespace(a=n.x, b=n.x)", 40) + "{{ n.x }}",
        "{% set x = 'a' * 50000 %}{{ " + " ~ ".join("x" * 2000) + " }}",
        "{% set x %}{% for _ in range(99999) %}" + "a" * 999 + "{% endfor %}{% endset %}",
        "{% macro f(x) %}{{ f(x + x) }}{% endmacro %}{{ f('a') }}",
        "{% autoescape 'a' | center(999999999) %}{% endautoescape %}",
    ],
    ids=lambda template: template[:70],
)
def test_a_template_that_grows_is_stopped_before_it_allocates(template, small_limits):
    tracemalloc.start()
    try:
        with pytest.raises(sh.ShoalError, match="memory limit"):
            render(template, HELLO, {})
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "template",
    [
        SPIN,
        "{% set x = 'a' * 99999 %}{% for a in x %}{% for b in x if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for x in [0, 0] recursive %}{{ loop([0, 0]) if loop.depth < 60 }}{% endfor %}",
        "{{ range(99999) | select('in', range(-99999, 0) | list) | list }}",
        "{{ ([[0]] * 400000) | sum(start=[]) }}",
        "{{ ('a' * 4000000).rfind('a' * 999999 + 'b' + 'a' * 999999) }}",
        "{{ ('a' * 4000000).strip('b' * 999999 + 'a') }}",
        "{{ (')' * 99999 ~ 'a)') | urlize }}",
        "{{ ('é' * 99999).encode('punycode') }}",
        "{{ dict.fromkeys(range(0, 99999 * (2**61 - 1), 2**61 - 1)) }}",
    ],
    ids=lambda template: template[:70],
)
def test_a_template_that_spins_is_stopped(template, monkeypatch):
    monkeypatch.setattr(resource_limits, "MAX_SECONDS", 0.05)
    with pytest.raises(sh.ShoalError, match="time limit"):
        render(template, HELLO, {})


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ " + "9" * 5000 + " }}", "is malformed: Exceeds the limit"),
        ("{{ " + "(" * 5000 + " }}", "is malformed: maximum recursion depth"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "failed: maximum recursion depth"),
        (repeated("()", "(n.x,)") + "{{ {n.x: 1} }}", "deeper than its limit of 100"),
        ("a" * 300_000, "has 300000 characters, and the limit is 262144"),
        ("{{ dict.clear(messages[0]) }}", "failed"),
    ],
    ids=lambda text: text[:40],
)
def test_a_template_past_another_limit_is_refused(template, message):
    with pytest.raises(sh.ShoalError, match=message):
        render(template, HELLO, {})


def test_the_limits_grow_with_the_messages_and_leave_out_dropped_values(small_limits):
    messages = [{"role": "user", "content": f"{index:999}"} for index in range(500)]
    template = (
        "{% set n = namespace(text='') %}"
        "{% for m in messages %}{% set n.text = n.text + m.content %}{% endfor %}{{ n.text }}"
    )
    assert render(template, messages, {}) == "".join(message["content"] for message in messages)


def test_each_thread_has_its_own_limits(monkeypatch):
    monkeypatch.setattr(resource_limits, "MAX_SECONDS", 0.3)
    counting = "{% for i in range(2000) %}{{ i % 2 }}{% endfor %}"
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        stopped, *others = [threads.submit(render, each, HELLO, {}) for each in [SPIN, *[counting] * 9]]
    assert "time limit" in str(stopped.exception())
    assert [each.result() for each in others] == ["01" * 1000] * 9
