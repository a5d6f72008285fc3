"""What the web pages share. Each page's own tests open it in Chromium."""

import json
import re

import pytest

from tape import pages

HOSTILE = "</script><!--<script>$js {css} \u2028 \ud800 שלום"


def test_the_title_and_the_data_stay_text():
    page = pages.build("tape.charrnn.page", "</title>&", [], {HOSTILE: [HOSTILE]})
    data = re.search(r'application/json">(.*?)</script>', page)[1]
    assert json.loads(data) == {HOSTILE: [HOSTILE]} and data.isascii() and "<" not in data
    assert "<title>&lt;/title&gt;&amp;</title>" in page


def test_a_number_that_no_browser_could_read_is_refused():
    with pytest.raises(ValueError, match="JSON"):
        pages.build("tape.charrnn.page", "", [], [float("nan")])
