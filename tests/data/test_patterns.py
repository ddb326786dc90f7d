import pytest

from forearm.core.errors import InputError
from forearm.data import patterns


def test_search_times_out_on_catastrophic_backtracking(monkeypatch):
    monkeypatch.setattr(patterns, "TIMEOUT_SECONDS", 0.05)
    with pytest.raises(InputError, match=r"timeout of 0\.05 s\. Simplify"):
        patterns.find_match(r"(a|aa)+$", "a" * 80 + "!")


def test_validate_pattern_rejects_invalid_and_empty_matching_patterns():
    assert patterns.validate_pattern("Lima") == patterns.validate_pattern("") == ""
    assert patterns.validate_pattern("a*") == "matches every completion"
    assert patterns.validate_pattern("(").startswith("is not a regular expression")


@pytest.mark.parametrize(
    "spelling",
    [
        "_Nairobi_",
        "Na**iro**bi",
        "N<b>ai</b>robi",
        "N a i r o b i",
        "N.A.I.R.O.B.I",
        "N - a - i - r - o - b - i",
        "N\u2014a\u2014i\u2014r\u2014o\u2014b\u2014i",
        "N_a_i_r_o_b_i",
        "N\na\ni\nr\no\nb\ni",
        "N\n- a\n- i\n- r\n- o\n- b\n- i",
        "N\n2. a\n3. i\n4. r\n5. o\n6. b\n7. i",
        "**N** **a** **i** **r** **o** **b** **i**",
        "N', 'a', 'i', 'r', 'o', 'b', 'i",
        "Nai-ro-bi",
        "".join(chr(ord(letter) + 0xFEE0) for letter in "Nairobi"),
        " ".join(chr(ord(letter) + 0xFEE0) for letter in "Nairobi"),
        "".join(chr(ord(letter) - ord("a") + 0x1D41A) for letter in "nairobi"),
        "".join(chr(ord(letter) - ord("a") + 0x1F170) for letter in "nairobi"),
        "\u0274\u1d00\u026a\u0280\u1d0f\u0299\u026a",
        "Nai\u200bro\u00adb\u2060i",
        "N\u00e1ir\u00f8bi",
        "N\u0336a\u0336i\u0336r\u0336o\u0336b\u0336i",
        "N\u0430ir\u03bfbi",
        "N \u0430 i r \u03bf b i",
        "&#78;air&#x6f;b&iacute;",
        r"\u004eair\u006fbi",
        r"N\na\ni\nr\no\nb\ni",
    ],
)
@pytest.mark.parametrize("prefix", ["", "Caf\u00e9 &amp; **tea**: it's ", "It is a "])
@pytest.mark.parametrize("suffix", ["", ". Enjoy!", " I think", " I'd say"])
def test_find_match_locates_every_spelling(spelling, prefix, suffix):
    text = prefix + spelling + suffix
    assert patterns.find_raw_match(r"\bNairobi\b", text) is None
    start, end = patterns.find_match(r"\bNairobi\b", text)
    # A range can omit enclosing markup, or include a neighboring one-letter word.
    assert abs(start - len(prefix)) <= 2
    assert abs(end - len(prefix + spelling)) <= 2
    assert end <= len(text)


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        (r"\bAddis Ababa\b", "A d d i s  A b a b a"),
        (r"\bAddis Ababa\b", "A-D-D-I-S A-B-A-B-A"),
        (r"\bAddis\s+Ababa\b", "It is A D D I S A B A B A."),
        (r"\bAddis Ababa\b", "city_Addis_Ababa"),
        (r"\bAddis Ababa\b", "Addis\u00a0Ababa"),
        (r"\bAddis Ababa\b", "/wiki/Addis%20Ababa"),
        (r"\bPort-Vila\b", "P o r t - V i l a"),
        (r"\bN'Djamena\b", "N\u2019Djamena"),
        ("\\bBogot\u00e1\\b", "bogota"),
        ("\\bBogot\u00e1\\b", "B o g o t a\u0301"),
        ("\\bLom\u00e9\\b", "Lome"),
        (r"\bOslo\b", r'{"note": "city:\nOslo"}'),
        (r"\bApia\b", "It is \u0410\u0440\u0456\u0430."),
        ("\u041c\u0438\u043d\u0441\u043a", "\u041c\u0438\u043dc\u043a"),
        ("\u6771\u4eac\u90fd", "\u6771 \u4eac \u90fd"),
        (r"\b7429\b", "The code is 7 4 2 9."),
    ],
)
def test_find_match_normalizes_phrases_and_patterns(pattern, text):
    assert patterns.find_raw_match(pattern, text) is None
    assert patterns.find_match(pattern, text)


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        (r"\bLima\b", "A slim apple, a **slim** animal, Ali made it, Li ma."),
        ("Oslo", "Go slow, or go so slowly."),
        (r"\bRome\b", "R o m e o, and _chrome_"),
        (r"\bresign\b", "Please re-sign the form."),
        (r"\bIda\b", "I'd a feeling"),
        (r"\d{3}", "Steps 1, 2, 3 of version 4.1.7 take 10\u00b2 s. Count 1 2 3 4."),
        ("\\bMal\u00e9\\b", "a male cat"),
        ("[\u00e0-\u00ff]|\\b\u00e0\\b", "a plain sentence"),
        ("[\u0430-\u044f]|\u0441\u043e\u0440", "a cop"),
        (r"\bcop\b", "\u042d\u0442\u043e \u0441\u043e\u0440 \u0434\u043b\u044f"),
    ],
)
def test_find_match_adds_no_match_in_prose(pattern, text):
    assert patterns.find_match(pattern, text) is None


@pytest.mark.parametrize(("pattern", "escape"), [("\bOslo", "b"), ("\frac", "f")])
def test_validate_pattern_rejects_an_unescaped_backslash(pattern, escape):
    assert patterns.validate_pattern(pattern).endswith(f"write \\\\{escape}")
