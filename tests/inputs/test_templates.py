"""Chat templates, held to what transformers makes of them."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from lorgnette.core.errors import InputError
from lorgnette.inputs.templates import render, writes_content

MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "Well, "}]
LOOP_WITH_WHITESPACE = """\
{% for m in messages %}
  {% if tools %}{% break %}{% endif %}
{{ m.content }}|
{% endfor %}
"""
FILTERS = (
    "{{ messages[0] | tojson }}{{ messages[0] | tojson(indent=1) }}"
    "{{ messages[1].content | trim }}|"
)
EXTENSIONS = (
    "{{ strftime_now('%%') }}"
    "{% generation %}{{ messages[1].content }}{% endgeneration %}{{ eos_token }}"
)


@pytest.mark.parametrize("continuing", [False, True])
@pytest.mark.parametrize("template", [LOOP_WITH_WHITESPACE, FILTERS, EXTENSIONS])
def test_rendering_equals_transformers(template, continuing):
    (expected,), _ = render_jinja_template(
        [MESSAGES], chat_template=template, continue_final_message=continuing, eos_token="$"
    )
    text = render(template, MESSAGES, {"eos_token": "$"}, continue_final_message=continuing)
    assert text == expected


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "template failed"),
    ],
)
def test_a_failing_template_is_an_input_error(template, words):
    with pytest.raises(InputError, match=words):
        render(template, MESSAGES, {})


def repeated(start, step, then=""):
    """A template that replaces `n.x` with `step` a hundred times."""
    loop = "{% for _ in range(100) %}{% set n.x = " + step + " %}{% endfor %}"
    return "{% set n = namespace(x=" + start + ") %}" + loop + then


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in range(999) %}{% for b in range(999) if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{% set _ = f(n-1), f(n-1) %}{% endif %}{% endmacro %}{{f(50)}}",
        "{% set x %}{% for a in range(999) %}" + "a" * 9999 + "{% endfor %}{% endset %}",
        "{{ 9 ** 99999999 > 1 }}",
        "{% set x = 'a' * 99999999 %}",
        "{% set x = 99999999 * [1] %}",
        "{% set x = '%99999999d' % 1 %}",
        "{% set x = '%*d' % (99999999, 1) %}",
        "{% set x = '{:>99999999}'.format(1) %}",
        "{% set x = '{:>{}}'.format(1, 99999999) %}",
        "{% set x = 'a'.ljust(99999999) %}",
        "{{ 'a' | center(99999999) | length }}",
        "{% set x = ['a'] | map('center', 99999999) | list %}",
        "{% set x = [1] | tojson(indent=99999999) %}",
        "{% set x = ('a' * 999).replace('a', 'b' * 999) %}",
        "{% set x = ('a' * 999) | replace(new='b' * 999, old='') %}",
        "{% set x = range(999) | join('b' * 999) %}",
        "{% set x = ('b' * 999).join('a' * 999) %}",
        repeated("3", "n.x * n.x"),
        repeated("'a'", "n.x + n.x"),
        repeated("'a'", "n.x ~ n.x"),
        repeated("1", "[n.x, n.x]", "{{ n }}"),
        repeated("1", "(n.x, n.x)", "{% set _ = {n.x: 1} %}"),
    ],
    ids=lambda template: template[-50:],
)
def test_a_templates_work_is_bounded(template):
    with pytest.raises(InputError, match=r"template (takes over 4,000 steps|builds a)"):
        render(template, MESSAGES, {}, max_characters=1000)


def test_the_longest_conversation_is_within_the_bound():
    template = (
        "{% for m in messages %}{% if m.role == 'user' and loop.index0 < messages | length %}"
        "{{ '<' + m['role'] | capitalize + '>' + m.content.split('</think>')[-1] | trim }}"
        "{% endif %}{% if 'tool_calls' in m %}{{ m | tojson }}{% endif %}{% endfor %}"
    )
    limit = 20_000  # The bound grows with this, and the shortest message counts as 19 characters.
    messages = [{"role": "user", "content": "a"}] * (limit // 19)
    assert render(template, messages, {}, max_characters=limit) == "<User>a" * len(messages)
    long = [{"role": "user", "content": "a" * (limit - 6)}]
    assert len(render(template, long, {}, max_characters=limit)) == limit


@pytest.mark.parametrize(
    ("template", "parts"),
    [
        ("{{ messages[0].content }}", False),
        ("{{ 'User: ' + messages[0].content }}", False),
        ("{% for part in messages[0].content %}{{ part.text }}{% endfor %}", True),
    ],
)
def test_the_content_format_is_found_by_trying(template, parts):
    assert writes_content(template, {}, as_parts=parts)
    assert not writes_content(template, {}, as_parts=not parts)
